"""Stands between SGLang and an allocator, so that every freed page is untagged and scrubbed.

The allocator's methods are replaced on the instance. SGLang builds it before it calls kvguard, which rules
out a subclass, and tests its type, which rules out a proxy.

A free never waits for the device to say whether it was a stray free, so such a page does reach the free list.
It is taken off that list before the first allocation after the device has reported it. If it is handed out
before then, the gate fails the request that gets it.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from torch.nn.functional import pad

from kvguard.pages import Ledger, Scrubber
from kvguard.pages.engine import Step
from kvguard.pages.pool import DevicePool, or_zero, snapshot_of
from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import Batch
from kvguard.sglang.scopes import FREER, passing
from kvguard.sglang.tree.radix_cache import GuardedRadixCache
from kvguard_kernels.warmup import warm_ledger


class AllocatorPool(DevicePool):
    """A pool behind one of SGLang's allocators. The defaults suit its token and page allocators."""

    component: int
    """The tree's component that holds a node's slots in this pool."""

    def __init__(
        self, cache: GuardedRadixCache, allocator: Any, ledger: Ledger | None, scrubber: Scrubber | None
    ) -> None:
        super().__init__(ledger, scrubber)
        self.cache = cache
        self.allocator = allocator
        allocator.clear = self._clearing(allocator.clear)
        self.wrap(allocator)

    def wrap(self, allocator: Any) -> None:
        """Wrap every method that allocates or frees."""
        allocator.alloc = self.allocating(allocator.alloc)
        allocator.alloc_extend = self.allocating(allocator.alloc_extend)
        allocator.alloc_decode = self.allocating(allocator.alloc_decode)
        if self.checked or self.scrubber is not None:
            # Every other way to free ends in one of these two. SGLang can also collect frees into a group,
            # and free them at the group's end. Those pages were released when they were collected.
            allocator.free = self.freeing(allocator.free, allocator.page_size)
            allocator.free_page_ids = self.freeing(allocator.free_page_ids, 1)
            allocator.free_group_end = self.unobserved(allocator.free_group_end)

    def free_pages(self) -> torch.Tensor:
        pages: torch.Tensor = self.allocator.get_all_free_pages()
        return pages

    def available(self) -> int:
        return int(self.allocator.available_size())

    def set_free_pages(self, pages: torch.Tensor) -> None:
        self.allocator.merge_and_sort_free()  # empties the lists of pages that wait to be sorted
        self.allocator.free_pages = pages

    def give_back(self, pages: torch.Tensor) -> None:
        self.allocator.free_page_ids(pages)

    def make_room(self, pages: int) -> None:
        """Evict for an allocation that has failed. By default nothing is evicted, so it fails for good."""

    def free(self, pages: torch.Tensor, serial: int) -> None:
        if pages.numel():
            self.release(pages, serial)
            self.unobserved(self.give_back)(pages)

    def slots_of(self, node: int) -> torch.Tensor | None:
        return self.cache.tree_core.node(node).component_data[self.component].value

    def adds_up(self) -> bool:
        core = self.cache.tree_core
        cached = (
            core.component_evictable_size_[self.component] + core.component_protected_size_[self.component]
        )
        tagged = int(self.ledger.tags[:, 1].count_nonzero()) * self.ledger.page_size
        size = (len(self.ledger.tags) - 1) * self.ledger.page_size
        return bool(tagged == cached == size - self.allocator.available_size())

    def allocating(self, alloc: Hook) -> Hook:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            pages = 1
            while True:
                if self.checked and self.ledger.saw_stray:
                    self._drop_strays()
                if (slots := alloc(*args, **kwargs)) is not None:
                    return slots
                # The allocator does not say how many pages it lacks, so evict twice as many each time.
                available = self.allocator.available_size()
                self.make_room(pages)
                if self.allocator.available_size() == available:
                    return None
                pages *= 2

        return guarded

    def _drop_strays(self) -> None:
        """Take the pages in use off the free list.

        A rank with a shorter list would evict alone. So there page 0 takes their places, at the end of the
        list, and the gate fails a request that gets it.
        """
        listed = self.free_pages()
        pages = torch.unique(or_zero(listed, len(self.ledger.tags)))
        pages = pages[(pages != 0) & (self.ledger.serials()[pages] == 0)]
        self.set_free_pages(pad(pages, (0, len(listed) - len(pages))) if self.has_twins else pages)

    def freeing(self, free: Hook, page_size: int) -> Hook:
        """Wrap `free` to untag and scrub first. It takes slots, of which `page_size` make a page."""
        unobserved = self.unobserved(free)  # it may call another of the wrapped methods

        def guarded(slots: torch.Tensor, **kwargs: Any) -> None:
            if slots.numel() and (serial := FREER.get()) is not None:
                # Always a copy: `slots` may be a view of a row, which is reused before the scrub runs.
                pages = slots.to(torch.int64, copy=True)
                self.release(pages if page_size == 1 else torch.unique(pages // page_size), serial)
            unobserved(slots, **kwargs)

        return guarded

    @staticmethod
    def unobserved(free: Hook) -> Hook:
        """Wrap `free` so that nothing is untagged or scrubbed: its pages have been, or were never written."""

        def call(*args: Any, **kwargs: Any) -> None:
            with passing(FREER, None):
                free(*args, **kwargs)

        return call

    def _clearing(self, clear: Callable[[], None]) -> Callable[[], None]:
        def guarded() -> None:
            clear()
            self.release_all()

        return guarded


class FullPool(AllocatorPool):
    """The pool whose slots the rows name. A draft model's KV and an indexer's cache lie at the same slots."""

    component = FULL
    restorable = True

    def __init__(self, cache: GuardedRadixCache, ledger: Ledger | None, scrubber: Scrubber | None) -> None:
        outer = cache.token_to_kv_pool_allocator
        self.name = type(outer.get_kvcache()).__name__
        self.copyable = layouts.is_transferable(outer)
        super().__init__(cache, layouts.full_allocator(outer), ledger, scrubber)
        if cache.req_to_token_pool.req_to_token.is_cuda and (ledger or scrubber):
            warm_ledger(self.allocator.page_size, cache.req_to_token_pool.req_to_token.device)

    def check(self, step: Step, spans: torch.Tensor | None, out: torch.Tensor) -> None:
        table = self.cache.req_to_token_pool.req_to_token
        self.ledger.check(table, step.rows, step.seq_lens, step.slots, spans, out)

    def snapshot(self, step: Step) -> Callable[[], object]:
        batch = cast(Batch | None, step.batch)
        longest = None if batch is None else max(req.kv.kv_allocated_len for req in batch.reqs)
        table, rows = self.cache.req_to_token_pool.req_to_token[:, :longest], step.rows.long()
        kept, restore_slots = table.index_select(0, rows), snapshot_of(step.slots)
        return lambda: (table.index_copy_(0, rows, kept), restore_slots())

    def carried(self) -> layouts.Buffers:
        return layouts.page_buffers(self.cache.token_to_kv_pool_allocator) or []

    def pages_of(self, row: int, length: int) -> torch.Tensor:
        size = self.ledger.page_size
        pages: torch.Tensor = self.cache.req_to_token_pool.req_to_token[row, :length:size].long() // size
        return pages

    def make_room(self, pages: int) -> None:
        self.cache.make_room(pages * self.allocator.page_size)
