"""Work on a large request is done in a thread, so that the event loop goes on serving the others."""

import asyncio
import contextvars
import os
import types
import weakref
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from kvguard.sglang.http.identity import tenant_visit

T = TypeVar("T")

THREADS_PER_TENANT = min(max((os.cpu_count() or 1) // 2, 1), 8)
"""Well below asyncio's pool, in which SGLang prepares everybody's small requests."""

_IN_THREAD = contextvars.ContextVar("kvguard_in_thread", default=False)
_REJOIN = object()
_turns: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()


def is_in_thread() -> bool:
    return _IN_THREAD.get()


def needs_thread() -> bool:
    return (visit := tenant_visit()) is not None and visit.is_large and not is_in_thread()


async def in_thread(work: Callable[[], T]) -> T:
    """A tenant's work waits behind its own, and keeps its thread's place even if the client hangs up."""
    visit = tenant_visit()
    identity = visit.tenant.identity if visit and visit.tenant else ""
    turn = _turns.setdefault(identity, asyncio.Semaphore(THREADS_PER_TENANT))
    context = contextvars.copy_context()
    context.run(_IN_THREAD.set, True)
    await turn.acquire()
    done = asyncio.get_running_loop().run_in_executor(None, context.run, work)
    done.add_done_callback(lambda _: turn.release())
    return await asyncio.shield(done)


async def begin_in_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in a thread until it ends or awaits `rejoin`. Before that it must not use the loop."""

    def advance() -> Any:
        try:
            while coroutine.send(None) is not _REJOIN:
                pass
        except StopIteration as stop:
            return stop.value
        return _REJOIN

    result = await in_thread(advance)
    return await _resume(coroutine) if result is _REJOIN else result


@types.coroutine
def rejoin() -> Generator[Any, None, None]:
    """Go on in the event loop."""
    if is_in_thread():
        yield _REJOIN


@types.coroutine
def _resume(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
    return (yield from coroutine.__await__())
