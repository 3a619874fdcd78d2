"""Page checks for sliding-window layers, whose slots are found through `full_to_swa_index_mapping`.

A window page carries the same tag as the full page that maps to it. The gate has already checked the full
page, so if the two tags are equal, the mapping is right.
"""

from collections.abc import Callable
from typing import cast

import torch
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.pages.engine import Step
from kvguard.pages.pool import or_zero, snapshot_of
from kvguard.sglang.pools import layouts
from kvguard.sglang.pools.allocator import AllocatorPool
from kvguard.sglang.protocols import Batch
from kvguard.sglang.runtime import Runtime
from kvguard.sglang.scopes import FREER
from kvguard.sglang.versions import window_demand
from kvguard_kernels import reference
from kvguard_kernels.tags import POSITION_BITS
from kvguard_kernels.untag import ANY_SERIAL
from kvguard_kernels.warmup import warm_windows
from kvguard_kernels.windows import check_windows


class WindowPool(AllocatorPool):
    name = "the sliding-window pool"
    component = ComponentType.SWA
    restorable = True
    copyable = True
    is_copied_by_node = False
    """Whether a copy reads a node's own list of slots. That must then agree with the mapping."""

    def __init__(self, runtime: Runtime) -> None:
        outer = runtime.cache.token_to_kv_pool_allocator
        inner, size = outer.swa_attn_allocator, outer.page_size
        parts = runtime.tags_and_scrubber(layouts.window_buffers(outer), layouts.num_pages(inner), size)
        super().__init__(runtime.cache, inner, *parts)
        self._full = runtime.pools[0]
        self._mapping: torch.Tensor = outer.full_to_swa_index_mapping[:-1]
        if not self.checked:
            return
        if self._mapping.is_cuda:
            warm_windows(size, self._mapping.device)
        # SGLang's own methods would free whatever the mapping names, and stop the server if a page is freed
        # twice.
        outer.free_swa = lambda slots: self._free_mapped((slots // size).unique())
        outer.free_swa_segment = lambda slots, start_pos: self._free_mapped(slots[::size] // size)
        outer.free_full = outer.full_attn_allocator.free

        def free_group_end() -> None:
            BaseTokenToKVPoolAllocator.free_group_end(outer)
            outer.full_attn_allocator.free_group_end()

        outer.free_group_end = free_group_end

    def check(self, step: Step, spans: torch.Tensor | None, out: torch.Tensor) -> None:
        kernel = check_windows if out.is_cuda else reference.check_windows
        tags, table = (self.ledger.tags, self._full.ledger.tags), self.cache.req_to_token_pool.req_to_token
        window = self.cache.components[self.component].sliding_window_size
        batch, queries = cast(Batch | None, step.batch), None
        if step.is_copy:
            if step.writes and (length := step.writes[0][1]) and self.ledger.page_size > 1:
                # With larger pages, a row that is to be filled gets window pages only for its last window.
                spans, window = self.ledger.spans([(self._window_start(length), 0)]), 0
        elif spans is not None and batch is not None and batch.forward_mode.is_decode():
            # Only the device knows where a speculative step begins: at the last token sent, or later.
            queries = self.ledger.upload([req.seqlen - 1 for req in batch.reqs])
        size = self.ledger.page_size
        kernel(*tags, self._mapping, table, step.rows, step.seq_lens, spans, window, size, out, queries)

    def snapshot(self, step: Step) -> Callable[[], object]:
        return snapshot_of(self._mapping)

    def carried(self) -> layouts.Buffers:
        return layouts.window_buffers(self.cache.token_to_kv_pool_allocator) or []

    def pages_of(self, row: int, length: int) -> torch.Tensor:
        first = self._window_start(length) // self.ledger.page_size
        return self._window_pages(self._full.pages_of(row, length)[first:])

    def _window_start(self, length: int) -> int:
        start = max(0, length - self.cache.components[self.component].sliding_window_size)
        return int(start - start % self.ledger.page_size)

    def make_room(self, pages: int) -> None:
        outer = self.cache.token_to_kv_pool_allocator
        self.cache.evict(EvictParams(**window_demand(outer, pages * outer.page_size)))

    def slots_of(self, node: int) -> torch.Tensor | None:
        """Return a node's window slots as the mapping has them, since a forward reads that and not the node's
        copy.
        """
        full = self.cache.tree_core.node(node).component_data[FULL].value
        if full is None or (own := super().slots_of(node)) is None:
            return None
        mapped = self._mapping[or_zero(full, len(self._mapping))]
        if not self.is_copied_by_node:
            return mapped
        return mapped * (mapped == own) if len(own) == len(mapped) else mapped[:0]

    def hand_over(self, full_slots: torch.Tensor, giver: int, taker: int) -> None:
        """Give the window pages of these slots from one serial to another."""
        size, stamps = self.ledger.page_size, self.ledger.tags[:, 1]
        pages = self._window_pages(full_slots[::size] // size)
        stamps[pages] += (stamps[pages] >> POSITION_BITS == giver) * (taker - giver << POSITION_BITS)

    def _free_mapped(self, full_pages: torch.Tensor) -> None:
        """Free these full pages' window pages, if they are the freer's."""
        by_page, serial = self._mapping.view(-1, self.ledger.page_size), FREER.get() or ANY_SERIAL
        pages = self._window_pages(full_pages)
        own = (self.ledger.tags[pages, 1] >> POSITION_BITS == serial) | (serial == ANY_SERIAL)
        by_page.index_fill_(0, or_zero(full_pages, len(by_page)) * own, 0)
        self.free(pages, serial)

    def _window_pages(self, full_pages: torch.Tensor) -> torch.Tensor:
        size = self.ledger.page_size
        mapped = self._mapping[or_zero(full_pages.long() * size, len(self._mapping))]
        return or_zero(mapped // size, len(self.ledger.tags))
