"""Work on a whole policy, in a thread beside the event loop."""

import asyncio
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

_SWITCH_SECONDS = 0.0002

T = TypeVar("T")


class _QuickSwitches:
    """Has the interpreter pass its lock on sooner, for as long as any such work runs.

    The loop gives the lock up at each system call, and a busy thread would keep it for 5 ms each time.
    """

    def __init__(self) -> None:
        self._lock, self._running, self._usual = threading.Lock(), 0, 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._running:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(_SWITCH_SECONDS)
            self._running += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._running -= 1
            if not self._running:
                # The interpreter cuts the interval to whole microseconds, so it would shrink each time.
                sys.setswitchinterval(self._usual + 1e-7)


_quick_switches = _QuickSwitches()


async def in_background(work: Callable[..., T], *arguments: object) -> T:
    with _quick_switches:
        return await asyncio.to_thread(work, *arguments)
