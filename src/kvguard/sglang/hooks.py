"""Attaching to SGLang, and proving that it worked.

SGLang logs and drops a hook that it cannot apply, so nothing may be served until `verify` has passed.
"""

import functools
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvguard.errors import UnguardedError

Hook = Callable[..., Any]
"""Called with the original function, then with the arguments that it was to get."""


class _Chain:
    """Several hooks on one target, of which SGLang would warn at every start. Later ones run further out."""

    def __init__(self, hooks: list[Hook]) -> None:
        self.hooks = hooks

    def __call__(self, original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            original = functools.partial(hook, original)
        return original(*args, **kwargs)


def attach(*tables: Mapping[str, Hook]) -> None:
    """Register each hook around its dotted target. SGLang applies them once all plugins have loaded."""
    by_target = defaultdict(list)
    for table in tables:
        for target, hook in table.items():
            by_target[target].append(hook)
    for target, hooks in by_target.items():
        HookRegistry.register(target, hooks[0] if len(hooks) == 1 else _Chain(hooks), HookType.AROUND)


def verify(hooks: Mapping[str, Hook]) -> None:
    """Raise unless calling each target would run its hook."""
    missing = [target for target, hook in hooks.items() if not _runs(target, hook)]
    if missing:
        raise UnguardedError(f"kvguard's hook did not attach to {', '.join(missing)}")


def _runs(target: str, hook: Hook) -> bool:
    # The registry's own record is no proof: it also lists targets that were patched before our hook came.
    holder, _, name = target.rpartition(".")
    try:
        function = getattr(pkgutil.resolve_name(holder), name)
    except (AttributeError, ImportError):
        return False
    while function is not None:
        for held in (cell.cell_contents for cell in getattr(function, "__closure__", None) or ()):
            if held is hook or (isinstance(held, _Chain) and hook in held.hooks):
                return True
        function = getattr(function, "__wrapped__", None)
    return False
