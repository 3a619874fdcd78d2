"""Who owns each page of the host pool, and the zeroing of those that are freed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.errors import UnguardedError
from kvguard.pages import Ledger
from kvguard.pages.engine import Entry
from kvguard.pages.host_scrubber import HostScrubber
from kvguard.pages.ledger import Run
from kvguard.pages.pool import Pool
from kvguard.sglang.tree.tree_core import GuardedTreeCore
from kvguard_kernels.untag import ANY_SERIAL

# How many dimensions of the pool's buffer come before the slots or pages: K and V, and the layers.
_PAGE_AXIS = {
    (MHATokenToKVPoolHost, "layer_first"): 2,
    (MHATokenToKVPoolHost, "page_first"): 1,
    (MHATokenToKVPoolHost, "page_first_direct"): 1,
    (MHATokenToKVPoolHost, "page_head"): 1,
    (MLATokenToKVPoolHost, "layer_first"): 1,
    (MLATokenToKVPoolHost, "page_first"): 0,
    (MLATokenToKVPoolHost, "page_first_direct"): 0,
    (DSAIndexerPoolHost, "layer_first"): 1,
    (DSAIndexerPoolHost, "page_first"): 0,
    (DSAIndexerPoolHost, "page_first_direct"): 0,
}

_SERIAL = 1
_HEADROOM_PART = 32


class HostPool(Pool):
    """A page is tagged for as long as a node has it.

    Unlike on the device, the tags can be read at once, so a stray free is simply not carried out. A page is
    therefore never reused while a node has it, and one serial is enough for all tags. A ledger keeps page 0
    for padding, so host page n is the ledger's page n + 1.
    """

    name = "the host pool"
    component: int = FULL
    """The tree's component that holds a node's slots in this pool."""
    entry_name: str = PoolName.KV
    """What SGLang's group of host pools calls it."""

    def __init__(self, core: GuardedTreeCore, pool: Any, check: bool, scrub: bool) -> None:
        super().__init__(Ledger(pool.page_num + 1, 0, pool.page_size, "cpu") if check else None, None)
        self.pool = pool
        self.saw_stray = False
        self._core = core
        self._size: int = pool.page_size
        self.host_scrubber = HostScrubber(pool.page_num) if scrub else None
        self.cover(pool)
        pool.alloc = functools.partial(self._alloc, pool.alloc)
        pool.free = functools.partial(self._free, pool.free)
        pool.clear = functools.partial(self._clear, pool.clear)

    def cover(self, pool: Any) -> None:
        """Zero this pool's pages with the others. An indexer's or a draft's lie at the same slots."""
        axis, indexes = _PAGE_AXIS.get((type(pool), pool.layout)), type(pool) is DSAIndexerPoolHost
        buffer = pool.index_k_with_scale_buffer if indexes else axis is not None and pool.kv_buffer
        if axis is None or not isinstance(buffer, torch.Tensor):
            raise UnguardedError(
                f"kvguard cannot guard a {type(pool).__name__} with --hicache-mem-layout {pool.layout}"
            )
        pages = pool.indexer_page_num if indexes else pool.page_num
        if self.host_scrubber is not None:
            self.host_scrubber.buffers.append(
                buffer.view(buffer.shape[:axis].numel(), pages, -1).view(torch.int64)
            )

    def take(self, slots: torch.Tensor, run: Run) -> None:
        """Tag a copy's destination.

        A page that is in use keeps its old tag, so the copy's `holds` check fails.
        """
        super().take(slots + self._size, run._replace(serial=_SERIAL))

    def run_of(self, entry: Entry) -> Run:
        return entry.run._replace(serial=_SERIAL)

    def slots_of(self, node: int) -> torch.Tensor | None:
        slots = self._core.node(node).component_data[self.component].host_value
        return None if slots is None else slots + self._size

    def give_up(self, entry: Entry, slots: torch.Tensor) -> bool:
        """If an evicted node's `slots` are its own, untag them so that SGLang can free them.

        Return whether so.
        """
        slots, run = slots + self._size, self.run_of(entry)
        own = len(slots) == run.length and not self.ledger.wrong_slots(slots, [run])
        if own:
            self.release(slots[:: self._size] // self._size, ANY_SERIAL)
        return own

    def free(self, pages: torch.Tensor, serial: int) -> None:
        self.release(pages, serial)
        self.pool.free(((pages[:, None] - 1) * self._size + torch.arange(self._size)).flatten())

    def take_stray(self) -> int:
        stray, self.saw_stray = self.saw_stray, False
        return stray

    def in_use(self) -> torch.Tensor:
        """Say for each slot whether it is allocated."""
        used: torch.Tensor = self.pool.slot_used
        return used

    def shortfall(self) -> int:
        """Return how many tokens to evict ahead of need, so that `_alloc` finds pages already zeroed."""
        headroom = self.pool.page_num // _HEADROOM_PART * self._size if self.host_scrubber else 0
        return max(0, headroom - int(self.pool.available_size()))

    def _alloc(self, alloc: Callable[[int], torch.Tensor | None], need_size: int) -> torch.Tensor | None:
        """Freed pages are listed at once, so that all ranks count alike, but handed out only when zeroed."""
        slots = alloc(need_size)
        if slots is not None and self.host_scrubber is not None:
            self.host_scrubber.wait(slots[:: self._size] // self._size)
        return slots

    def _free(self, free: Callable[[torch.Tensor], int], slots: torch.Tensor) -> int:
        slots = slots.cpu()
        loose = self.in_use()[slots]
        if self.checked:
            loose &= self.ledger.tags[slots // self._size + 1, 1] == 0
        if not loose.all():
            self.saw_stray = True
            slots = slots[loose]
        self._retire(slots)
        return free(slots)

    def _clear(self, clear: Callable[[], None]) -> None:
        self._retire(self.in_use().nonzero()[:, 0])
        self.release_all()
        clear()

    def _retire(self, slots: torch.Tensor) -> None:
        """Call for slots that are about to be listed as free."""
        if self.host_scrubber is not None and len(slots):
            self.host_scrubber.scrub(torch.unique(slots // self._size))
