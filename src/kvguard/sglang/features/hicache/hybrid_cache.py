"""A hybrid model's radix cache with a host tier: what a load needs of the second pool, and of its request."""

from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.sglang import versions
from kvguard.sglang.features.hicache.hybrid_core import HybridTreeCore
from kvguard.sglang.features.hicache.radix_cache import TieredRadixCache
from kvguard.sglang.protocols import Node, Req
from kvguard.sglang.scopes import FREER, passing
from kvguard_kernels.untag import ANY_SERIAL


class HybridRadixCache(TieredRadixCache):
    CORE = "kvguard_hybrid_hicache", HybridTreeCore

    def init_hicache(self, *args: Any, **kwargs: Any) -> None:
        """If the second pool has no room, a load frees its full pages again. They have no tags yet."""
        super().init_hicache(*args, **kwargs)
        load = self.cache_controller.load

        def guarded(*args: Any, **kwargs: Any) -> Any:
            with passing(FREER, None):
                return load(*args, **kwargs)

        self.cache_controller.load = guarded

    def _drain_device_frees(self, device_frees: dict[int, list[torch.Tensor]]) -> None:
        """What is evicted for a load's sake was written, and must be untagged and zeroed."""
        with passing(FREER, ANY_SERIAL):
            super()._drain_device_frees(device_frees)

    def evict_for_alloc(self, demand: Any, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint is locked until its copy is confirmed, and SGLang stops if it finds no free state."""
        if self.supports_mamba() and versions.missing_states(self, demand) > self.mamba_evictable_size():
            self.writing_check(write_back=True)
        return super().evict_for_alloc(demand, *args, **kwargs)

    def _nodes_to_load(self, last: Node) -> list[Node]:
        """A node that has kept its full pages on the device may have lost its window or its checkpoint."""
        nodes, distance = [], 0
        for node in self.tree_core.path(last.id):
            if not node.evicted and distance >= (self.sliding_window_size or 1):
                break
            if any(data.value is None and data.host_value is not None for data in node.component_data):
                nodes.append(node)
            distance += len(node.key)
        return nodes[::-1]

    def load_back(self, node_id: int, *args: Any, **kwargs: Any) -> bool:
        loaded = super().load_back(node_id, *args, **kwargs)
        if self.supports_mamba():
            req = kwargs["req"]
            self._start_from(req, node_id if loaded else req.last_node)
        return loaded

    def _start_from(self, req: Req, node_id: int) -> None:
        """Have the forward copy this node's checkpoint, as after a hit on the device, which the gate checks.

        The forward waits for the load first. The root has no checkpoint, so there the state is zeroed.
        """
        checkpoint = self.tree_core.node(node_id).component_data[ComponentType.MAMBA].value
        req.kv.mamba_cow_src_index = checkpoint
        req.kv.mamba_needs_clear = checkpoint is None and req.kv.mamba_pool_idx is not None
