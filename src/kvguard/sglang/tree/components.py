"""What the tree's components for a hybrid model's second pool have in common."""

import abc
from collections import deque
from typing import Any

from sglang.srt.mem_cache.unified_cache.cache_action import FreeComponentDeviceSlot
from sglang.srt.mem_cache.unified_cache.components.base import TreeComponent

from kvguard.sglang.protocols import Node
from kvguard.sglang.scopes import FREER, passing


class FreesBySerial(TreeComponent):
    """Frees an evicted node's pages under that node's serial, so a stale node cannot free another's pages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._evicted_serials: deque[int] = deque()

    @abc.abstractmethod
    def serial_of(self, node: Node) -> int: ...

    def has(self, node: Node) -> bool:
        return node.component_data[self.component_type].value is not None

    def evict_component(self, node: Node, *args: Any, **kwargs: Any) -> Any:
        had = self.has(node)
        freed = super().evict_component(node, *args, **kwargs)
        if had and not self.has(node):
            self._evicted_serials.append(self.serial_of(node))
        return freed

    def apply_component_action(self, action: Any) -> None:
        if not isinstance(action, FreeComponentDeviceSlot):
            super().apply_component_action(action)
            return
        for slots in action.indices:
            with passing(FREER, self._evicted_serials.popleft()):
                super().apply_component_action(
                    FreeComponentDeviceSlot([slots], component_type=self.component_type)
                )
