"""Page checks for sliding-window layers, whose slots are found through `full_to_swa_index_mapping`.

A window page carries the tag of the full page that maps to it. The gate has vouched for that one, so
equal tags prove the mapping.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.base import BaseTokenToKVPoolAllocator
from sglang.srt.mem_cache.unified_cache.cache_action import RecoverSWAWithLockedFull
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.components.swa import SWAComponent

from kvguard.pages import Ledger, Verdict
from kvguard.sglang.scheduler.hybrid.second_pool import Run, SecondPool, or_zero, verdict_of
from kvguard_kernels.tags import POSITION_BITS, Kind
from kvguard_kernels.untag import ANY_SERIAL


class GuardedWindows(SecondPool, SWAComponent):
    def attach(self, allocator: Any, guard: Any, ledger: Ledger) -> None:
        super().attach(allocator, guard, ledger)
        outer, size = self.cache.token_to_kv_pool_allocator, ledger.page_size
        self._mapping: torch.Tensor = outer.full_to_swa_index_mapping[:-1]
        # SGLang's own would free whatever the mapping names, and stop the server at a page freed twice.
        outer.free_swa = lambda slots: self._free((slots // size).unique())
        outer.free_swa_segment = lambda slots, start_pos: self._free(slots[::size] // size)
        outer.free_full = outer.full_attn_allocator.free

        def free_group_end() -> None:
            BaseTokenToKVPoolAllocator.free_group_end(outer)
            outer.full_attn_allocator.free_group_end()

        outer.free_group_end = free_group_end
        self.cache.evict_sliding_windows = functools.partial(self._slide, self.cache.evict_sliding_windows)

    def check(self, batch: Any, writes: Sequence[tuple[int, int]] | None) -> Verdict:
        window, size, tags = self.sliding_window_size, self.ledger.page_size, self.ledger.tags
        rows, ends = batch.req_pool_indices.long(), batch.seq_lens.long()
        if writes is None:
            written, total = torch.ones_like(ends), len(ends)
        else:
            written, total = self._upload([count for _, count in writes]), sum(count for _, count in writes)

        # One entry for each token that is written, and for each in the window before those.
        counts, total = written + window, total + window * len(ends)
        request = torch.repeat_interleave(counts, output_size=total)
        position = torch.arange(total, device=ends.device) + (ends - counts.cumsum(0))[request]
        table = self.cache.req_to_token_pool.req_to_token
        slot = table[rows[request], position.clamp(min=0)].long() * (position >= 0)
        live = slot >= size  # the gate has reported, and zeroed, a row's bad entries
        due = self.cache.pages.ledger.tags[slot // size]
        mapped = self._mapping[slot]
        page = or_zero(mapped // size, len(tags))

        new = position - position % size >= (ends - written)[request]
        takes = live & new & (page != 0) & (tags[page, 1] == 0)
        tags[page * takes] = due * takes[:, None]
        bad = live & ((tags[page] != due).any(1) | ((mapped - slot) % size != 0))
        self._mapping.index_fill_(0, slot * bad, 0)
        fault = (position << 36 | Kind.WINDOW.value << 32 | slot // size) * bad
        return verdict_of(torch.zeros_like(ends).scatter_reduce_(0, request, fault, "amax"))

    def release_by_serial(self, serial: int, adopted_len: int) -> None:
        self._allocator.free_page_ids(self.cache.pages.healer.own_pages(self.ledger, serial, adopted_len))

    def _slide(self, slide: Callable[..., None], req: Any, *args: Any, **kwargs: Any) -> None:
        """Free what has left a running request's window, as that request's."""
        if req.kvguard.claim is not None and req.kvguard.incident is None:
            with self.cache.allocator.freeing_for(req.kvguard.claim.serial):
                slide(req, *args, **kwargs)

    def _recover_from_incoming(self, *, node: Any, incoming_full: Any, cache_actions: Any, **_: Any) -> None:
        """A node that gets its window back keeps its full pages, and with them its origin."""
        cache_actions.append(
            RecoverSWAWithLockedFull(node.id, node.component_data[FULL].value, incoming_full)
        )

    def apply_component_action(self, action: Any) -> None:
        if isinstance(action, RecoverSWAWithLockedFull):
            size, stamps = self.ledger.page_size, self.ledger.tags[:, 1]
            pages = self._window_pages(action.incoming_full[::size] // size)
            giver, taker = self.cache.allocator.freeing, self.tree_core.origins[action.node_id].serial
            stamps[pages] += (stamps[pages] >> POSITION_BITS == giver) * (taker - giver << POSITION_BITS)
        super().apply_component_action(action)

    def _free(self, full_pages: torch.Tensor) -> None:
        """Free these full pages' window pages, if they are the freer's."""
        by_page, serial = self._mapping.view(-1, self.ledger.page_size), self.cache.allocator.freeing
        pages = self._window_pages(full_pages)
        own = (self.ledger.tags[pages, 1] >> POSITION_BITS == serial) | (serial == ANY_SERIAL)
        by_page.index_fill_(0, or_zero(full_pages, len(by_page)) * own, 0)
        with self._guard.freeing_for(serial):
            self._allocator.free_page_ids(pages)

    def _window_pages(self, full_pages: torch.Tensor) -> torch.Tensor:
        size = self.ledger.page_size
        mapped = self._mapping[or_zero(full_pages.long() * size, len(self._mapping))]
        return or_zero(mapped // size, len(self.ledger.tags))

    def _slots_of(self, node: Any) -> torch.Tensor:
        return self._mapping[or_zero(node.component_data[FULL].value, len(self._mapping))]

    def _run_of(self, node: Any, run: Run) -> Run:
        return run

    def _serial_of(self, node: Any) -> int:
        return int(self.tree_core.origins[node.id].serial)
