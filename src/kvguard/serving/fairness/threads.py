"""Threads that tenants share, of which no tenant can hold more than a few."""

import asyncio
import contextvars
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class TenantThreads:
    def __init__(self, name: str, total: int, each: int) -> None:
        self._pool = ThreadPoolExecutor(total, name)
        self._each = each
        self._slots: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        slots = self._slots.setdefault(tenant, asyncio.Semaphore(self._each))
        await slots.acquire()
        context = contextvars.copy_context()
        future = asyncio.get_running_loop().run_in_executor(self._pool, context.run, work)
        # A client that hangs up does not stop its thread, so the slot is held until the work ends.
        future.add_done_callback(lambda _: slots.release())
        return await asyncio.shield(future)
