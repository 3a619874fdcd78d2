"""Two arguments that must pass through SGLang, which has no parameter for them.

kvguard calls SGLang's cache, which in turn calls kvguard's tree core and allocator wrappers. A context
variable carries each value across, and is set for exactly one such call. All other state travels in ordinary
arguments.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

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


@contextlib.contextmanager
def passing(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
