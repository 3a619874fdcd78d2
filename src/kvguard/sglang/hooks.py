"""Attaching to SGLang, and proving that it worked.

SGLang logs and drops a hook that it cannot apply, so nothing may be served until `verify` has passed.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvguard.errors import UnguardedError

Hook = Callable[..., Any]
"""Called with the original function, then with the arguments that it was to get."""


def attach(hooks: Mapping[str, Hook]) -> None:
    """Register each hook around its dotted target. SGLang applies them once all plugins have loaded."""
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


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
        if any(cell.cell_contents is hook for cell in getattr(function, "__closure__", None) or ()):
            return True
        function = getattr(function, "__wrapped__", None)
    return False
