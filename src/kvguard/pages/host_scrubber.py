"""Zeroing freed host pages on a thread, since a long prefix takes as long to zero as many decode steps."""

import itertools
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class HostScrubber:
    """Zeroes pages in the order that they are freed."""

    def __init__(self, num_pages: int) -> None:
        self.buffers: list[torch.Tensor] = []
        """The second dimension of each is the pages."""
        self._thread = ThreadPoolExecutor(1, "kvguard-scrub")
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._scrubs: deque[tuple[int, Future[None]]] = deque()
        self._last_scrub = torch.zeros(num_pages, dtype=torch.int64)

    def scrub(self, pages: torch.Tensor) -> None:
        """Never waits."""
        with self._lock:
            self._last_scrub[pages] = number = next(self._numbers)
            self._scrubs.append((number, self._thread.submit(self._zero, pages)))

    def wait(self, pages: torch.Tensor | None = None) -> None:
        """Block until these pages, or all, are zeroed. Call this before a page is used again."""
        with self._lock:
            scrubs = self._last_scrub if pages is None else self._last_scrub[pages]
            needed = int(scrubs.max()) if len(scrubs) else 0
            while self._scrubs and self._scrubs[0][0] <= needed:
                self._scrubs.popleft()[1].result()

    @torch.inference_mode()
    def _zero(self, pages: torch.Tensor) -> None:
        for buffer in self.buffers:
            buffer.index_fill_(1, pages, 0)
