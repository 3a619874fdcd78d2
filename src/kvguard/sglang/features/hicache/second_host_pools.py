"""The host's pools for a hybrid model's sliding windows and Mamba states."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.errors import UnguardedError
from kvguard.pages.engine import Entry
from kvguard.pages.ledger import Run
from kvguard.sglang.features.hicache.host_pool import HostPool
from kvguard.sglang.tree.tree_core import GuardedTreeCore


class HostWindows(HostPool):
    """A node has window pages for all its tokens or for none, so they are tagged like its full pages."""

    name = "the host's sliding-window pool"
    component = ComponentType.SWA
    entry_name = PoolName.SWA


class HostStates(HostPool):
    """A page is one checkpoint. As on the device, its position is the number of tokens that it covers."""

    name = "the host's Mamba state pool"
    component = ComponentType.MAMBA
    entry_name = PoolName.MAMBA

    def __init__(self, core: GuardedTreeCore, pool: Any, check: bool, scrub: bool) -> None:
        self._used = torch.zeros(pool.page_num, dtype=torch.bool)  # SGLang keeps no such list for this pool
        super().__init__(core, pool, check, scrub)

    def cover(self, pool: Any) -> None:
        if type(pool) is not MambaPoolHost or any(len(part) != pool.page_num for part in pool.kv_buffer):
            raise UnguardedError(f"kvguard cannot guard Mamba states in a {type(pool).__name__}")
        if self.host_scrubber is not None:
            self.host_scrubber.buffers += [part.view(1, pool.page_num, -1) for part in pool.kv_buffer]

    def run_of(self, entry: Entry) -> Run:
        owner, serial, start, length = super().run_of(entry)
        return Run(owner, serial, start + length, 1)

    def in_use(self) -> torch.Tensor:
        return self._used

    def _alloc(self, alloc: Callable[[int], torch.Tensor | None], need_size: int) -> torch.Tensor | None:
        if (slots := super()._alloc(alloc, need_size)) is not None:
            self._used[slots] = True
        return slots

    def _retire(self, slots: torch.Tensor) -> None:
        super()._retire(slots)
        self._used[slots] = False


SECOND_HOST_POOLS: dict[int, type[HostPool]] = {kind.component: kind for kind in (HostWindows, HostStates)}
"""By the tree's component."""
