"""Page checks for sliding-window layers, whose slots are found through `full_to_swa_index_mapping`.

A window page carries the same tag as the full page that maps to it. The gate has already checked the full
page, so if the two tags are equal, the mapping is right.
"""

import torch
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.pages import Verdict
from kvguard.pages.engine import Step
from kvguard.pages.pool import or_zero
from kvguard.sglang.pools import layouts
from kvguard.sglang.pools.allocator import AllocatorPool
from kvguard.sglang.runtime import Runtime
from kvguard.sglang.scopes import FREER
from kvguard.sglang.versions import window_demand
from kvguard_kernels.tags import POSITION_BITS, Kind
from kvguard_kernels.untag import ANY_SERIAL


class WindowPool(AllocatorPool):
    name = "the sliding-window pool"
    component = ComponentType.SWA

    def __init__(self, runtime: Runtime) -> None:
        outer = runtime.cache.token_to_kv_pool_allocator
        inner, size = outer.swa_attn_allocator, outer.page_size
        parts = runtime.tags_and_scrubber(layouts.window_buffers(outer), layouts.num_pages(inner), size)
        super().__init__(runtime.cache, inner, *parts)
        self._full = runtime.pools[0]
        self._mapping: torch.Tensor = outer.full_to_swa_index_mapping[:-1]
        if not self.checked:
            return
        # SGLang's own methods would free whatever the mapping names, and stop the server if a page is freed
        # twice.
        outer.free_swa = lambda slots: self._free_mapped((slots // size).unique())
        outer.free_swa_segment = lambda slots, start_pos: self._free_mapped(slots[::size] // size)
        outer.free_full = outer.full_attn_allocator.free

        def free_group_end() -> None:
            BaseTokenToKVPoolAllocator.free_group_end(outer)
            outer.full_attn_allocator.free_group_end()

        outer.free_group_end = free_group_end

    def check(self, step: Step) -> Verdict:
        window = self.cache.components[self.component].sliding_window_size
        size, tags = self.ledger.page_size, self.ledger.tags
        rows, ends, writes = step.rows.long(), step.seq_lens.long(), step.writes
        if writes is None:
            written, total = torch.ones_like(ends), len(ends)
        else:
            written, total = self.ledger.upload([n for _, n in writes]), sum(n for _, n in writes)

        # One entry for each token that is written, and for each in the window before those.
        counts, total = written + window, total + window * len(ends)
        request = torch.repeat_interleave(counts, output_size=total)
        position = torch.arange(total, device=ends.device) + (ends - counts.cumsum(0))[request]
        table = self.cache.req_to_token_pool.req_to_token
        slot = table[rows[request], position.clamp(min=0)].long() * (position >= 0)
        live = slot >= size  # the gate has reported, and zeroed, a row's bad entries
        due = self._full.ledger.tags[slot // size]
        mapped = self._mapping[slot]
        page = or_zero(mapped // size, len(tags))

        new = position - position % size >= (ends - written)[request]
        takes = live & new & (page != 0) & (tags[page, 1] == 0)
        tags[page * takes] = due * takes[:, None]
        bad = live & ((tags[page] != due).any(1) | ((mapped - slot) % size != 0))
        self._mapping.index_fill_(0, slot * bad, 0)
        fault = (position << 36 | Kind.WINDOW.value << 32 | slot // size) * bad
        return Verdict.of(torch.zeros_like(ends).scatter_reduce_(0, request, fault, "amax"))

    def make_room(self, pages: int) -> None:
        outer = self.cache.token_to_kv_pool_allocator
        self.cache.evict(EvictParams(**window_demand(outer, pages * outer.page_size)))

    def slots_of(self, node: int) -> torch.Tensor | None:
        """Return a node's window slots as the mapping has them, since a forward reads that and not the node's
        copy.
        """
        full = self.cache.tree_core.node(node).component_data[FULL].value
        if full is None or super().slots_of(node) is None:
            return None
        return self._mapping[or_zero(full, len(self._mapping))]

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
