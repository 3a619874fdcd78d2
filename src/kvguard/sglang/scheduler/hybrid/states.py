"""Checks for Mamba states. One slot holds a whole sequence's past, and is tagged like a page.

Where a page has its position, a slot has its role: a request's running state, a slot into which it saves
checkpoints, or a checkpoint in the tree, of that many tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent

from kvguard.pages import Ledger, Verdict
from kvguard.sglang.scheduler.hybrid.second_pool import Run, SecondPool, or_zero, verdict_of
from kvguard.sglang.scheduler.hybrid.state_slots import TAKEN
from kvguard_kernels.tags import NO_PAGE, POSITION_BITS, Kind
from kvguard_kernels.untag import ANY_SERIAL

_RUNNING = 0
_SAVING = (1 << POSITION_BITS) - 1
_FAULT = Kind.STATE.value << 32 | NO_PAGE


class GuardedStates(SecondPool, MambaComponent):
    def attach(self, allocator: Any, guard: Any, ledger: Ledger) -> None:
        super().attach(allocator, guard, ledger)
        self._savers: dict[int, int] = {}
        """For each node with a checkpoint, the serial that saved it. Its KV may be an earlier one's."""
        self._bound: dict[int, int] = {}
        """For each row, the last serial whose slots were tagged."""

    def check(self, batch: Any, writes: Sequence[tuple[int, int]] | None) -> Verdict:
        rows, table = (
            batch.req_pool_indices.long(),
            self.cache.req_to_token_pool.req_index_to_mamba_index_mapping,
        )
        admitted = [] if writes is None else [i for i, req in enumerate(batch.reqs) if self._admit(req)]
        owners, serials = self.cache.pages.ledger.claims[rows, :2].unbind(1)
        running = table[rows]
        sound = self._is(running, owners, serials << POSITION_BITS | _RUNNING)
        table[rows] = running = running * sound
        if (saving := batch.mamba_track_indices) is not None:
            fine = (saving == -1) | self._is(saving, owners, serials << POSITION_BITS | _SAVING)
            saving *= fine
            sound &= fine
        if admitted:
            index = self._upload(admitted)
            stamps = self._upload([self._first_stamp(batch.reqs[i], batch.prefix_lens[i]) for i in admitted])
            sound[index] &= self._begin_rightly(batch, running[index], owners[index], stamps)
        return verdict_of(~sound * _FAULT)

    def _admit(self, req: Any) -> bool:
        """Tag the slots of a request that meets its first gate, and say whether it does."""
        if self._bound.get(req.kv.req_pool_idx) == req.kvguard.claim.serial:
            return False
        self._bound[req.kv.req_pool_idx] = req.kvguard.claim.serial
        self._bind(req, req.kv.mamba_pool_idx.view(1), _RUNNING)
        if req.kv.mamba_ping_pong_track_buffer is not None:
            self._bind(req, req.kv.mamba_ping_pong_track_buffer, _SAVING)
        return True

    def _first_stamp(self, req: Any, prefix_len: int) -> int:
        """Return the stamp of the checkpoint that a request starts from, or 0 if it starts from nothing."""
        return prefix_len and self._savers.get(req.last_node, 0) << POSITION_BITS | prefix_len

    def _begin_rightly(
        self, batch: Any, running: torch.Tensor, owners: torch.Tensor, stamps: torch.Tensor
    ) -> torch.Tensor:
        """The forward first clears each new request's state, or copies its checkpoint there."""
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

    def _alloc_mamba_slot(self, req: Any = None) -> torch.Tensor:
        """The slot may get a copy of the running state before any gate, so that must still be sound."""
        slot: torch.Tensor = super()._alloc_mamba_slot(req)
        claim = req.kvguard.claim
        sound = self._is(req.kv.mamba_pool_idx.view(1), claim.owner, claim.serial << POSITION_BITS | _RUNNING)
        self._bind(req, slot * sound, _SAVING)
        return slot

    def commit_insert_component_data(self, node: Any, is_new_leaf: bool, params: Any, **kwargs: Any) -> None:
        if not self._has(node):
            serial = self._savers[node.id] = self.tree_core.inserting[1]
            stamps, slot = self.ledger.tags[:, 1], or_zero(params.mamba_value, len(self.ledger.tags))
            own = stamps[slot] >> POSITION_BITS == serial
            stamps[slot] = torch.where(own, serial << POSITION_BITS | len(params.key), stamps[slot])
        super().commit_insert_component_data(node=node, is_new_leaf=is_new_leaf, params=params, **kwargs)

    def cleanup_after_caching_req(self, req: Any, *args: Any, **kwargs: Any) -> None:
        claim = req.kvguard.claim
        with self.cache.allocator.freeing_for(ANY_SERIAL if claim is None else claim.serial):
            super().cleanup_after_caching_req(req, *args, **kwargs)

    def evict_component(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        freed = super().evict_component(node, *args, **kwargs)
        if not self._has(node):
            self._savers.pop(node.id, None)
        return freed

    def release_by_serial(self, serial: int, adopted_len: int) -> None:
        """No state is found through the row: SGLang frees a request's, and only its own are untagged."""

    def _bind(self, req: Any, slots: torch.Tensor, role: int) -> None:
        tags, claim = self.ledger.tags, req.kvguard.claim
        slots = or_zero(slots, len(tags))
        taken = tags[slots, 1] == TAKEN
        tags[slots, 0] = torch.where(taken, claim.owner, tags[slots, 0])
        tags[slots, 1] = torch.where(taken, claim.serial << POSITION_BITS | role, tags[slots, 1])

    def _is(self, slots: torch.Tensor, owner: Any, stamp: Any) -> torch.Tensor:
        tags = self.ledger.tags[or_zero(slots, len(self.ledger.tags))]
        same: torch.Tensor = (tags[..., 0] == owner) & (tags[..., 1] == stamp)
        return same

    def _slots_of(self, node: Any) -> torch.Tensor:
        slots: torch.Tensor = node.component_data[self.component_type].value
        return slots

    def _run_of(self, node: Any, run: Run) -> Run:
        owner, _, start, length = run
        return owner, self._savers[node.id], start + length, 1

    def _serial_of(self, node: Any) -> int:
        return self._savers[node.id]
