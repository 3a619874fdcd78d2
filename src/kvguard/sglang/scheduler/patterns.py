from kvguard.sglang.hooks import Hook

HOOKS: dict[str, Hook] = {}
