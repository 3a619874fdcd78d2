"""One package for each SGLang feature that keeps KV in a further pool, or copies it."""
