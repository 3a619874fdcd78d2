"""What the prefix cache keeps, for whom and for how long. Needs neither torch nor SGLang."""
