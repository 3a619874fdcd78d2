"""HiCache under guard: the host tier, and encrypted storage behind it."""
