"""Mamba layers, which keep one state for each sequence in a pool of their own."""

from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool
from sglang.srt.mem_cache.unified_cache.components.mamba import MambaComponent

from kvguard.sglang.features.states.drafts import DraftScrubber
from kvguard.sglang.features.states.pool import StatePool
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import Node, Req
from kvguard.sglang.runtime import Runtime
from kvguard.sglang.scopes import FREER, passing
from kvguard.sglang.tree.components import FreesBySerial
from kvguard_kernels.untag import ANY_SERIAL


class GuardedStates(FreesBySerial, MambaComponent):
    guarded_pool: StatePool

    def serial_of(self, node: Node) -> int:
        return self.guarded_pool.savers[node.id]

    # A checkpoint gets its slot from the first of these in SGLang 0.5, and from the second in 1.0.
    def _alloc_mamba_slot(self, req: Req) -> torch.Tensor | None:
        return self._for_saving(req, super()._alloc_mamba_slot(req))

    def _try_alloc_mamba_slot(self, req: Req) -> torch.Tensor | None:
        return self._for_saving(req, super()._try_alloc_mamba_slot(req))

    def _for_saving(self, req: Req, slot: torch.Tensor | None) -> torch.Tensor | None:
        if slot is not None:
            self.guarded_pool.bind_for_saving(req, slot)
        return slot

    def commit_insert_component_data(self, node: Node, is_new_leaf: bool, params: Any, **kwargs: Any) -> None:
        if not self.has(node):
            serial = self.tree_core.inserter().serial
            self.guarded_pool.make_checkpoint(node.id, params.mamba_value, serial, len(params.key))
        super().commit_insert_component_data(node=node, is_new_leaf=is_new_leaf, params=params, **kwargs)

    def cleanup_after_caching_req(self, req: Req, *args: Any, **kwargs: Any) -> None:
        claim = req.kvguard.claim
        with passing(FREER, ANY_SERIAL if claim is None else claim.serial):
            super().cleanup_after_caching_req(req, *args, **kwargs)

    def evict_component(self, node: Node, *args: Any, **kwargs: Any) -> Any:
        freed = super().evict_component(node, *args, **kwargs)
        if not self.has(node):
            self.guarded_pool.savers.pop(node.id, None)
        return freed


COMPONENTS = {StatePool.component: GuardedStates}


def install(runtime: Runtime) -> None:
    cache = runtime.cache
    has_states = type(cache.token_to_kv_pool_allocator.get_kvcache()) is HybridLinearKVPool
    if has_states and (runtime.guard or runtime.scrubber):
        runtime.add_pool(pool := StatePool(runtime))
        if pool.checked:
            cache.components[pool.component].guarded_pool = pool
        drafts = layouts.draft_state_buffers(cache.token_to_kv_pool_allocator.get_kvcache().mamba_pool)
        if drafts and runtime.scrubber:
            runtime.add_feature(DraftScrubber(cache, runtime.scrubber.beside(drafts)))
