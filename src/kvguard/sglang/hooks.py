"""Attaching to SGLang, and proving that it worked.

SGLang logs and drops a hook that it cannot apply, so nothing may be served until `verify` has passed.
"""

import functools
import pkgutil
import sys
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
        self._around: dict[Hook, Hook] = {}

    def __call__(self, original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if (chain := self._around.get(original)) is None:
            chain = original
            for hook in self.hooks:
                chain = functools.partial(hook, chain)
            self._around[original] = chain
        return chain(*args, **kwargs)


def attach(*tables: Mapping[str, Hook]) -> None:
    """Register each hook around its dotted target. SGLang applies them once all plugins have loaded."""
    by_target = defaultdict(list)
    for table in tables:
        for target, hook in table.items():
            by_target[target].append(hook)
    for target, hooks in by_target.items():
        HookRegistry.register(target, hooks[0] if len(hooks) == 1 else _Chain(hooks), HookType.AROUND)


def verify(*tables: Mapping[str, Hook]) -> None:
    """Raise unless calling each target would run its hook, under whatever name SGLang has imported it."""
    hooked = [(target, _wrapped_by(target, hook)) for table in tables for target, hook in table.items()]
    missing = [target for target, original in hooked if original is None]
    missing += _bare_copies({id(original) for _, original in hooked if original is not None})
    if missing:
        raise UnguardedError(f"kvguard's hook did not attach to {', '.join(dict.fromkeys(missing))}")


def _wrapped_by(target: str, hook: Hook) -> object:
    """Return the function that this hook is around, or None if the target does not run the hook."""
    # The registry's own record is no proof: it also lists targets that were patched before our hook came.
    holder, _, name = target.rpartition(".")
    try:
        function = getattr(pkgutil.resolve_name(holder), name)
    except (AttributeError, ImportError):
        return None
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        for held in (cell.cell_contents for cell in getattr(function, "__closure__", None) or ()):
            if held is hook or (isinstance(held, _Chain) and hook in held.hooks):
                return inner
        function = inner
    return None


def _bare_copies(originals: set[int]) -> list[str]:
    """Name the globals of SGLang's that still hold a function without its hook."""
    return [
        f"{module_name}.{name}"
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("sglang.")
        for name, value in list(getattr(module, "__dict__", {}).items())
        if id(value) in originals
    ]
