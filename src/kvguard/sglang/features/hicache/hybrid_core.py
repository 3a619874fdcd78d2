"""A hybrid model's tree core with a host tier: windows and checkpoints are tagged as they arrive too."""

from typing import Any, cast

import torch
from sglang.srt.mem_cache.unified_cache.cache_action import RebuildFullToSWAMapping

from kvguard.pages.engine import Entry
from kvguard.pages.guard import PageGuard
from kvguard.pages.pool import or_zero
from kvguard.sglang.features.hicache.tree_core import TieredTreeCore
from kvguard.sglang.features.states.pool import StatePool
from kvguard_kernels.tags import POSITION_BITS


class HybridTreeCore(TieredTreeCore):
    """`second` maps the second pool's component to its part of a copy. That is one transfer, if any."""

    def commit_backup(self, node_id: int, host_indices: torch.Tensor, second: dict[int, list[Any]]) -> None:
        super().commit_backup(node_id, host_indices, second)
        for (transfer,) in second.values():
            self.tiers.second_backup.take(self._moved(node_id, transfer), transfer.host_indices)

    def build_load_back_spec(self, node_id: int, req: object = None) -> Any:
        """Given the request, SGLang would also copy a checkpoint into its running state, past any check."""
        return super().build_load_back_spec(node_id)

    def commit_load_back(self, node_id: int, device_indices: torch.Tensor, kv_xfer: Any, *args: Any) -> Any:
        actions = super().commit_load_back(node_id, device_indices, kv_xfer, *args)
        if (guard := self.tiers.guard) is None:
            return actions
        for (transfer,) in cast(dict[int, list[Any]], args[0]).values():
            entries = self._moved(node_id, transfer)
            if isinstance(states := guard.pools[1], StatePool):
                states.savers[node_id] = guard.ledger.next_serial()
            self.tiers.second_load_back.take(entries, transfer.device_indices)
            for action in actions:
                if isinstance(action, RebuildFullToSWAMapping):
                    _spare_foreign_pages(guard, action, entries)
        return actions

    def _moved(self, node_id: int, transfer: Any) -> list[Entry]:
        """A window may reach into the nodes above."""
        return [self.entry(self.node(moved)) for moved in transfer.nodes_to_load or [node_id]]


def _spare_foreign_pages(guard: PageGuard, action: Any, entries: list[Entry]) -> None:
    """Leave the mapping of a full page alone unless it is the node's, or its holder would lose its window."""
    tags, size = guard.ledger.tags, guard.ledger.page_size
    for place, (entry, slots) in enumerate(zip(entries, action.full_indices, strict=True)):
        own = tags[or_zero(slots // size, len(tags)), 1] >> POSITION_BITS == entry.run.serial
        action.full_indices[place], action.swa_indices[place] = slots * own, action.swa_indices[place] * own
