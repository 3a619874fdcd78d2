"""Checks for Mamba states. One slot holds a whole sequence's past, and is tagged like a page.

Where a page's tag has its position, a slot's tag has its role. A slot is a request's running state, or a slot
into which a request saves checkpoints, or a checkpoint in the tree. For the last, the role is the number of
tokens that the checkpoint covers.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from torch.nn.utils.rnn import pad_sequence

from kvguard.pages.claims import claim_of
from kvguard.pages.engine import Entry, Step
from kvguard.pages.ledger import Run
from kvguard.pages.pool import or_zero, snapshot_of
from kvguard.sglang.features.states import drafts
from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts
from kvguard.sglang.pools.allocator import AllocatorPool
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.runtime import Runtime
from kvguard_kernels import reference
from kvguard_kernels.states import RUNNING, SAVING, TAKEN, Admissions, Verification, check_states
from kvguard_kernels.tags import POSITION_BITS
from kvguard_kernels.warmup import warm_states

_CONTESTED = 1 << 61
"""Marks a slot that was allocated while in use.

SGLang may copy into it before the next gate, so it counts as neither holder's, and both fail.
"""


class StatePool(AllocatorPool):
    name = "the Mamba state pool"
    component = ComponentType.MAMBA
    restorable = True
    copyable = True

    def __init__(self, runtime: Runtime) -> None:
        cache = runtime.cache
        allocator = cache.req_to_token_pool.mamba_allocator
        buffers = layouts.state_buffers(cache.token_to_kv_pool_allocator.get_kvcache().mamba_pool)
        super().__init__(cache, allocator, *runtime.tags_and_scrubber(buffers, allocator.size + 1, 1))
        self.savers: dict[int, int] = {}
        """For each node with a checkpoint, the serial that saved it.

        The node's KV may have an earlier serial.
        """
        self._bound: dict[int, int] = {}
        """For each row, the last serial whose slots were tagged."""
        self._full = runtime.pools[0]
        if self.checked and self.ledger.tags.is_cuda:
            warm_states(self.ledger.tags.device)
        if runtime.forward_stream is not None and not cache.req_to_token_pool.enable_mamba_extra_buffer:
            allocator.alloc = functools.partial(_alloc_scrubbed, runtime.forward_stream, allocator.alloc)

    def wrap(self, allocator: Any) -> None:
        allocator.free = self.freeing(allocator.free, 1)
        # Each scheduling pass sets a slot aside for every queued request. The unused ones come back through
        # this method. They were never written, so they need no scrub.
        allocator.alloc_group_end = self.unobserved(allocator.alloc_group_end)
        if self.checked:
            allocator._do_alloc = self.allocating(allocator._do_alloc)
            allocator.alloc = functools.partial(self._stamp_taken, allocator.alloc)

    def free_pages(self) -> torch.Tensor:
        slots: torch.Tensor = self.allocator.free_slots
        return slots

    def set_free_pages(self, pages: torch.Tensor) -> None:
        self.allocator.free_slots = pages

    def give_back(self, pages: torch.Tensor) -> None:
        self.allocator.free(pages)

    def own_pages(self, serial: int, adopted_len: int) -> torch.Tensor:
        """Return none.

        SGLang frees a failed request's states itself, and only those with its serial are untagged.
        """
        return self.ledger.tags.new_zeros(0)

    def run_of(self, entry: Entry) -> Run:
        owner, _, start, length = entry.run
        return Run(owner, self.savers[entry.node], start + length, 1)

    def splits(self, batch_size: int) -> int:
        return 1

    def check(self, step: Step, spans: torch.Tensor | None, out: torch.Tensor) -> None:
        batch, kernel = cast(Batch, step.batch), check_states if out.is_cuda else reference.check_states
        table = self.cache.req_to_token_pool.req_index_to_mamba_index_mapping
        shared = self.ledger.tags, self._full.ledger.claims, table, step.rows
        if step.is_copy:
            arrival = self._arrival(cast(Any, step.batch).req)
            kernel(*shared, None, arrival, out)
            return
        if spans is not None and batch.forward_mode.is_decode():
            # The batch's lists are left from its prefill. A speculative step builds its own after the gate.
            kernel(*shared, None, None, out, self._verification())
            return
        admissions = None if spans is None else self._admissions(batch)
        saving = batch.mamba_track_indices
        if saving is not None and batch.forward_mode.is_mixed():  # its decoding requests save nothing
            saving = saving[: len(batch.reqs) - len(batch.decoding_reqs or ())]
        kernel(*shared, saving, admissions, out)

    def snapshot(self, step: Step) -> Callable[[], object]:
        batch, table = cast(Batch, step.batch), self.cache.req_to_token_pool.req_index_to_mamba_index_mapping
        copies = batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices
        lists = batch.mamba_track_indices, batch.mamba_clear_indices, *copies
        return snapshot_of(table, *lists, *self._verification())

    def carried(self) -> layouts.Buffers:
        return layouts.state_buffers(self.cache.token_to_kv_pool_allocator.get_kvcache().mamba_pool) or []

    def pages_of(self, row: int, length: int) -> torch.Tensor:
        table = self.cache.req_to_token_pool.req_index_to_mamba_index_mapping
        return or_zero(table[row : row + 1], len(self.ledger.tags))

    def bind_for_saving(self, req: Req, slot: torch.Tensor) -> None:
        """Tag a slot into which a request will save a checkpoint, if its running state is still its own.

        SGLang may copy the running state into the slot before the next gate runs.
        """
        tags, claim = self.ledger.tags, claim_of(req.kvguard)
        running = tags[or_zero(req.kv.mamba_pool_idx.view(1), len(tags))]
        sound = (running[:, 0] == claim.owner) & (running[:, 1] == claim.serial << POSITION_BITS | RUNNING)
        slot = or_zero(slot * sound, len(tags))
        taken = tags[slot, 1] == TAKEN
        tags[slot, 0] = torch.where(taken, claim.owner, tags[slot, 0])
        tags[slot, 1] = torch.where(taken, claim.serial << POSITION_BITS | SAVING, tags[slot, 1])

    def make_checkpoint(self, node: int, slot: torch.Tensor, serial: int, length: int) -> None:
        """Tag a slot of this serial's as the node's checkpoint, of `length` tokens."""
        self.savers[node] = serial
        stamps, slot = self.ledger.tags[:, 1], or_zero(slot, len(self.ledger.tags))
        own = stamps[slot] >> POSITION_BITS == serial
        stamps[slot] = torch.where(own, serial << POSITION_BITS | length, stamps[slot])

    def _stamp_taken(self, alloc: Hook, count: int) -> Any:
        slots = alloc(count)
        if slots is not None:
            stamps, inside = self.ledger.tags[:, 1], or_zero(slots, len(self.ledger.tags))
            stamps[inside] = torch.where(stamps[inside] == 0, TAKEN, _CONTESTED) * (inside != 0)
        return slots

    def _verification(self) -> Verification:
        rows = self.cache.req_to_token_pool
        saves = rows.enable_mamba_extra_buffer
        row_to_saving = rows.req_index_to_mamba_ping_pong_track_buffer_mapping if saves else None
        return Verification(row_to_saving, drafts.rows_written(rows.size))

    def _admissions(self, batch: Batch) -> Admissions | None:
        """Describe the requests that meet their first check."""
        words, slots = [], []
        for place, req in enumerate(batch.reqs):
            if self._bound.get(req.kv.req_pool_idx) != (serial := claim_of(req.kvguard).serial):
                self._bound[req.kv.req_pool_idx] = serial
                words.append((place, self._first_stamp(req, batch.prefix_lens[place])))
                slots.append(_slots_of(req))
        lists = batch.mamba_clear_indices, batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices
        if not words:  # the forward would still carry out any list, so each entry has to be redirected
            nobody = self.ledger.tags[:0]
            return None if all(slots is None for slots in lists) else Admissions(nobody, nobody, *lists)
        return Admissions(self.ledger.upload(words), pad_sequence(slots, True, -1), *lists)

    def _arrival(self, req: Req) -> Admissions | None:
        """Describe a request that meets its first check ahead of a copy, which will overwrite its state."""
        if self._bound.get(req.kv.req_pool_idx) == (serial := claim_of(req.kvguard).serial):
            return None
        self._bound[req.kv.req_pool_idx], slots = serial, _slots_of(req)
        return Admissions(self.ledger.upload([(0, 0)]), slots[None], cleared=slots[:1].clone())

    def _first_stamp(self, req: Req, prefix_len: int) -> int:
        """Return the stamp of the checkpoint that a request starts from, or 0 if it starts from nothing."""
        if not prefix_len or req.last_node is None:
            return prefix_len
        return self.savers.get(req.last_node, 0) << POSITION_BITS | prefix_len


def _alloc_scrubbed(forward_stream: torch.cuda.Stream, alloc: Hook, count: int) -> Any:
    """Without slots for saving, SGLang fills a new checkpoint at once, on the scheduler's stream.

    That must come after the slot's scrub, which is queued on the forward's. The host does not wait.
    """
    slots = alloc(count)
    torch.cuda.current_stream(forward_stream.device).wait_stream(forward_stream)
    return slots


def _slots_of(req: Req) -> torch.Tensor:
    running, saving = req.kv.mamba_pool_idx.view(1), req.kv.mamba_ping_pong_track_buffer
    return running if saving is None else torch.cat([running, saving])
