"""Two arguments that must pass through SGLang, which has no parameter for them.

kvguard calls SGLang's cache, which in turn calls kvguard's tree core and allocator wrappers. A context
variable carries each value across, and is set for exactly one such call. All other state travels in ordinary
arguments.
"""

from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar

from kvguard.policy import Namespace
from kvguard_kernels.untag import ANY_SERIAL

T = TypeVar("T")


class Inserter(NamedTuple):
    namespace: Namespace
    serial: int
    public_len: int = 0
    may_stay: bool = True
    """False for pages from storage that must not be kept, as when their share was purged during the load."""


INSERTER: ContextVar[Inserter | None] = ContextVar("inserter", default=None)
"""Who owns the nodes that an insert creates. An insert without an inserter raises."""

FREER: ContextVar[int | None] = ContextVar("freer", default=ANY_SERIAL)
"""The serial whose pages are being freed, where that is known. Pages with another serial are left alone.

None means that the pages have been released already, or were never written.
"""


class passing(Generic[T]):
    """Sets a variable for a `with` block. It is a class because a generator costs a decode step 0.3%."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)
