"""The only part of kvguard that imports SGLang."""
