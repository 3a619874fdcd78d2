"""Sliding-window layers, which keep their KV in a pool of their own."""

import functools
from typing import Any

from sglang.srt.mem_cache.unified_cache.cache_action import RecoverSWAWithLockedFull
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.components.swa import SWAComponent

from kvguard.sglang import versions
from kvguard.sglang.features.windows.pool import WindowPool
from kvguard.sglang.features.windows.sliding import slide
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import Node
from kvguard.sglang.runtime import Runtime
from kvguard.sglang.tree.components import FreesBySerial


class GuardedWindows(FreesBySerial, SWAComponent):
    guarded_pool: WindowPool

    def serial_of(self, node: Node) -> int:
        return int(self.tree_core.origins[node.id].serial)

    def _recover_from_incoming(self, *, node: Node, incoming_full: Any, cache_actions: Any, **_: Any) -> None:
        """Give a node new window pages, but always keep its full pages, so that its origin stays right."""
        cache_actions.append(
            RecoverSWAWithLockedFull(node.id, node.component_data[FULL].value, incoming_full)
        )

    def apply_component_action(self, action: Any) -> None:
        if isinstance(action, RecoverSWAWithLockedFull):
            giver, taker = self.tree_core.inserter(), self.tree_core.origins[action.node_id]
            self.guarded_pool.hand_over(action.incoming_full, giver.serial, taker.serial)
        super().apply_component_action(action)


COMPONENTS = {WindowPool.component: GuardedWindows}


def install(runtime: Runtime) -> None:
    cache = runtime.cache
    if layouts.has_windows(cache.token_to_kv_pool_allocator) and (runtime.guard or runtime.scrubber):
        runtime.add_pool(pool := WindowPool(runtime))
        if runtime.guard is not None:
            cache.components[pool.component].guarded_pool = pool
            versions.wrap_sliding(cache, functools.partial(slide, runtime.guard.claims))
