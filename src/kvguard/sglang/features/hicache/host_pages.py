"""Who owns each page of the host pool, and the zeroing of those that are freed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from kvguard.errors import UnguardedError
from kvguard_kernels.tags import FREE

# How many dimensions of the pool's buffer come before the slots or pages: K and V, and the layers.
_PAGE_AXIS = {
    (MHATokenToKVPoolHost, "layer_first"): 2,
    (MHATokenToKVPoolHost, "page_first"): 1,
    (MHATokenToKVPoolHost, "page_first_direct"): 1,
    (MHATokenToKVPoolHost, "page_head"): 1,
    (MLATokenToKVPoolHost, "layer_first"): 1,
    (MLATokenToKVPoolHost, "page_first"): 0,
    (MLATokenToKVPoolHost, "page_first_direct"): 0,
}


class HostPages:
    """A page is tagged with its owner and position for as long as a tree node has it.

    Unlike on the device, a free can be judged at once, so a stray one is dropped. No page is ever reused
    under a node, and tags need no serial.
    """

    def __init__(self, pool: Any, scrub: bool) -> None:
        axis = _PAGE_AXIS.get((type(pool), pool.layout))
        if axis is None or not isinstance(pool.kv_buffer, torch.Tensor):
            raise UnguardedError(
                f"kvguard cannot guard a {type(pool).__name__} with --hicache-mem-layout {pool.layout}"
            )
        self.pool = pool
        self.saw_stray = False
        self._page_size: int = pool.page_size
        self._tags = torch.zeros((pool.page_num, 2), dtype=torch.int64)
        pages = pool.kv_buffer.view(pool.kv_buffer.shape[:axis].numel(), pool.page_num, -1)
        self._words = pages.view(torch.int64) if scrub else None
        pool.free = functools.partial(self._free, pool.free)
        pool.clear = functools.partial(self._clear, pool.clear)

    def take(self, slots: torch.Tensor, owner: int, start: int) -> None:
        """Tag the pages for the tokens from `start` on. One that has an owner keeps it, and fails `holds`."""
        pages, tags = self._expected(slots, owner, start)
        free = self._tags[pages, 0] == FREE
        self._tags[pages[free]] = tags[free]

    def holds(self, slots: torch.Tensor, owner: int, start: int) -> bool:
        pages, tags = self._expected(slots, owner, start)
        return torch.equal(self._tags[pages], tags) and torch.equal(self._slots_of(pages), slots)

    def release(self, slots: torch.Tensor) -> None:
        """Let these slots be freed."""
        self._tags[slots // self._page_size] = FREE

    def all_but(self, kept: list[torch.Tensor]) -> torch.Tensor:
        """Return the slots of the tagged pages that none of `kept` names."""
        left = self._tags[:, 0] != FREE
        for slots in kept:
            left[self._pages_of(slots)] = False
        return self._slots_of(left.nonzero()[:, 0])

    def _expected(self, slots: torch.Tensor, owner: int, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        pages = self._pages_of(slots)
        positions = torch.arange(len(pages)) + start // self._page_size
        return pages, torch.stack((torch.full_like(positions, owner), positions), 1)

    def _pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        # A slot outside the pool is not among its page's own, so `holds` fails it.
        return (slots[:: self._page_size] // self._page_size).clamp(0, len(self._tags) - 1)

    def _slots_of(self, pages: torch.Tensor) -> torch.Tensor:
        return (pages[:, None] * self._page_size + torch.arange(self._page_size)).flatten()

    def _free(self, free: Callable[[torch.Tensor], int], slots: torch.Tensor) -> int:
        slots = slots.cpu()
        loose = (self._tags[slots // self._page_size, 0] == FREE) & self.pool.slot_used[slots]
        if not loose.all():
            self.saw_stray = True
            slots = slots[loose]
        self._scrub(slots)
        return free(slots)

    def _clear(self, clear: Callable[[], None]) -> None:
        self._scrub(self.pool.slot_used.nonzero()[:, 0])
        self._tags.zero_()
        clear()

    def _scrub(self, slots: torch.Tensor) -> None:
        if self._words is not None:
            self._words.index_fill_(1, torch.unique(slots // self._page_size), 0)
