"""Checks for Mamba states. One slot holds a whole sequence's past, and is tagged like a page.

Where a page's tag has its position, a slot's tag has its role. A slot is a request's running state, or a slot
into which a request saves checkpoints, or a checkpoint in the tree. For the last, the role is the number of
tokens that the checkpoint covers.
"""

import functools
from typing import Any, cast

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.pages import Verdict
from kvguard.pages.claims import claim_of
from kvguard.pages.engine import Entry, Step
from kvguard.pages.ledger import Run
from kvguard.pages.pool import or_zero
from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts
from kvguard.sglang.pools.allocator import AllocatorPool
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.runtime import Runtime
from kvguard_kernels.tags import NO_PAGE, POSITION_BITS, Kind

_RUNNING = 0
_SAVING = (1 << POSITION_BITS) - 1
_FAULT = Kind.STATE.value << 32 | NO_PAGE

# Two stamps that no admission has.
_TAKEN = 1 << 62
"""Marks a slot that has no owner yet. SGLang allocates it before it knows if the request will be admitted."""
_CONTESTED = 1 << 61
"""Marks a slot that was allocated while in use.

SGLang may copy into it before the next gate, so it counts as neither holder's, and both fail.
"""


class StatePool(AllocatorPool):
    name = "the Mamba state pool"
    component = ComponentType.MAMBA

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

    def check(self, step: Step) -> Verdict:
        batch, rows = cast(Batch, step.batch), step.rows.long()
        table = self.cache.req_to_token_pool.req_index_to_mamba_index_mapping
        admitted = [] if step.writes is None else [i for i, req in enumerate(batch.reqs) if self._admit(req)]
        owners, serials = self._full.ledger.claims[rows, :2].unbind(1)
        running = table[rows]
        sound = self._is(running, owners, serials << POSITION_BITS | _RUNNING)
        table[rows] = running = running * sound
        if (saving := batch.mamba_track_indices) is not None:
            fine = (saving == -1) | self._is(saving, owners, serials << POSITION_BITS | _SAVING)
            saving *= fine
            sound &= fine
        if admitted:
            index = self.ledger.upload(admitted)
            first = [self._first_stamp(batch.reqs[i], batch.prefix_lens[i]) for i in admitted]
            sound[index] &= self._begin_rightly(
                batch, running[index], owners[index], self.ledger.upload(first)
            )
        return Verdict.of(~sound * _FAULT)

    def bind_for_saving(self, req: Req, slot: torch.Tensor) -> None:
        """Tag a slot into which a request will save a checkpoint, if its running state is still its own.

        SGLang may copy the running state into the slot before the next gate runs.
        """
        claim = claim_of(req.kvguard)
        sound = self._is(req.kv.mamba_pool_idx.view(1), claim.owner, claim.serial << POSITION_BITS | _RUNNING)
        self._bind(req, slot * sound, _SAVING)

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
            stamps[inside] = torch.where(stamps[inside] == 0, _TAKEN, _CONTESTED) * (inside != 0)
        return slots

    def _admit(self, req: Req) -> bool:
        """If this is the first check of a request's admission, tag its slots and return True."""
        serial = claim_of(req.kvguard).serial
        if self._bound.get(req.kv.req_pool_idx) == serial:
            return False
        self._bound[req.kv.req_pool_idx] = serial
        self._bind(req, req.kv.mamba_pool_idx.view(1), _RUNNING)
        if req.kv.mamba_ping_pong_track_buffer is not None:
            self._bind(req, req.kv.mamba_ping_pong_track_buffer, _SAVING)
        return True

    def _first_stamp(self, req: Req, prefix_len: int) -> int:
        """Return the stamp of the checkpoint that a request starts from, or 0 if it starts from nothing."""
        if not prefix_len or req.last_node is None:
            return prefix_len
        return self.savers.get(req.last_node, 0) << POSITION_BITS | prefix_len

    def _begin_rightly(
        self, batch: Batch, running: torch.Tensor, owners: torch.Tensor, stamps: torch.Tensor
    ) -> torch.Tensor:
        """Say for each new request whether its state will start from zero, or from its own checkpoint.

        The forward first clears each new request's state, or copies a checkpoint into it. A clear or a copy
        that fits no request is redirected to slot 0.
        """
        begun = torch.zeros_like(stamps, dtype=torch.bool)
        if (cleared := batch.mamba_clear_indices) is not None:
            pairs = (cleared[:, None] == running) & (stamps == 0)
            cleared *= pairs.any(1)
            begun |= pairs.any(0)
        if (sources := batch.mamba_cow_src_indices) is not None:
            targets = batch.mamba_cow_dst_indices
            pairs = (targets[:, None] == running) & self._is(sources[:, None], owners, stamps)
            sources *= pairs.any(1)
            targets *= pairs.any(1)
            begun |= pairs.any(0)
        return begun

    def _bind(self, req: Req, slots: torch.Tensor, role: int) -> None:
        tags, claim = self.ledger.tags, claim_of(req.kvguard)
        slots = or_zero(slots, len(tags))
        taken = tags[slots, 1] == _TAKEN
        tags[slots, 0] = torch.where(taken, claim.owner, tags[slots, 0])
        tags[slots, 1] = torch.where(taken, claim.serial << POSITION_BITS | role, tags[slots, 1])

    def _is(self, slots: torch.Tensor, owner: torch.Tensor | int, stamp: torch.Tensor | int) -> torch.Tensor:
        tags = self.ledger.tags[or_zero(slots, len(self.ledger.tags))]
        same: torch.Tensor = (tags[..., 0] == owner) & (tags[..., 1] == stamp)
        return same
