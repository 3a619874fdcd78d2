"""Work on a large request is done in a thread, so that the event loop goes on serving the others."""

import contextvars
import os
import types
from collections.abc import Callable, Coroutine, Generator
from typing import TypeVar, cast

from kvguard.serving.fairness.threads import TenantThreads
from kvguard.serving.identity.context import tenant_context

T = TypeVar("T")

THREADS_PER_TENANT = min(max((os.cpu_count() or 1) // 2, 1), 8)
"""Well below the size of asyncio's default pool, in which SGLang also prepares everybody's small requests."""

_THREADS = TenantThreads(None, THREADS_PER_TENANT)
_IN_THREAD = contextvars.ContextVar("kvguard_in_thread", default=False)
_REJOIN = object()


def is_in_thread() -> bool:
    return _IN_THREAD.get()


def needs_thread() -> bool:
    return (context := tenant_context()) is not None and context.is_large and not is_in_thread()


async def in_thread(work: Callable[[], T]) -> T:
    """A tenant that has used up its threads waits for one of its own."""

    def marked() -> T:
        _IN_THREAD.set(True)
        return work()

    context = tenant_context()
    return await _THREADS.run(context.tenant.identity if context and context.tenant else "", marked)


async def begin_in_thread(coroutine: Coroutine[object, None, T]) -> T:
    """Run a coroutine in a thread until it ends or awaits `rejoin`. Before that it must not use the loop."""

    def advance() -> object:
        try:
            while coroutine.send(None) is not _REJOIN:
                pass
        except StopIteration as stop:
            return stop.value
        return _REJOIN

    result = await in_thread(advance)
    return await _resume(coroutine) if result is _REJOIN else cast(T, result)


@types.coroutine
def rejoin() -> Generator[object, None, None]:
    """Leave the thread of `begin_in_thread`, and continue on the event loop."""
    if is_in_thread():
        yield _REJOIN


@types.coroutine
def _resume(coroutine: Coroutine[object, None, T]) -> Generator[object, None, T]:
    """A plain `await` refuses a coroutine that is suspended in the middle of another `await`."""
    return (yield from coroutine.__await__())
