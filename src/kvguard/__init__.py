"""Makes one unmodified SGLang server safe to share between tenants."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvguard.errors import IdentityError, KvguardError, PolicyError, TicketError, UnguardedError

if TYPE_CHECKING:
    from kvguard.policy import Namespace, Policy
    from kvguard.serving.identity.context import as_tenant

    __version__: str

__all__ = [
    "IdentityError",
    "KvguardError",
    "Namespace",
    "Policy",
    "PolicyError",
    "TicketError",
    "UnguardedError",
    "__version__",
    "as_tenant",
]

# Every SGLang process imports this package, guarded or not, so nothing heavy loads before it is used.
_HOMES = {
    "Namespace": "kvguard.policy",
    "Policy": "kvguard.policy",
    "as_tenant": "kvguard.serving.identity.context",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("kvguard")
        if name in _HOMES:
            return getattr(import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'kvguard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
