"""Threads that tenants share, of which no tenant can hold more than a few."""

import asyncio
import contextvars
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")


class TenantThreads:
    def __init__(self, pool: Executor | None, each: int) -> None:
        """Without a `pool`, the work runs in the event loop's default one."""
        self._pool, self._each = pool, each
        self._slots: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """The work sees a copy of the caller's context variables."""
        slots = self._slots.setdefault(tenant, asyncio.Semaphore(self._each))
        await slots.acquire()
        variables = contextvars.copy_context()
        future = asyncio.get_running_loop().run_in_executor(self._pool, variables.run, work)
        # A client that hangs up does not stop its thread, so the slot is held until the work ends.
        future.add_done_callback(lambda _: slots.release())
        return await asyncio.shield(future)
