"""Which leaf to evict next.

First come the shares above their fair share, the furthest over first. Then the server's own eviction
policy decides among all that is above a reservation. No choice depends on what a node holds.
"""

import heapq
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.evict_policy import LRUStrategy

from kvguard.cache.shares import Share

if TYPE_CHECKING:
    from kvguard.sglang.tree.tree_core import GuardedTreeCore


class _Queue:
    """Evictable leaves, lowest priority first. A priority may rise while its leaf waits, but not fall."""

    def __init__(self, core: "GuardedTreeCore") -> None:
        self.members: set[Any] = set()
        self._core = core
        # By id, so that a deleted node's tokens are not kept here.
        self._heap: list[tuple[Any, int]] = []

    def refill(self, leaves: set[Any]) -> None:
        if len(self._heap) > 2 * len(leaves):
            self._heap, self.members = [], set()
        for leaf in leaves - self.members:
            self.push(leaf)

    def push(self, leaf: Any) -> None:
        self.members.add(leaf)
        heapq.heappush(self._heap, (self._core.eviction_strategy.get_priority(leaf), leaf.id))

    def pop(self) -> Any:
        core = self._core
        while self._heap:
            priority, node_id = heapq.heappop(self._heap)
            if node_id in core.origins:
                node = core.node_by_id(node_id)
                self.members.discard(node)
                if node in core.evictable_device_leaves:
                    if core.eviction_strategy.get_priority(node) == priority:
                        return node
                    self.push(node)
        return None


class Victims:
    def __init__(self, core: "GuardedTreeCore") -> None:
        self.only: Share | None = None
        """Evict from this share alone, and no more than was asked for."""
        self.break_reservations = False
        self._core = core
        self._wanted = 0
        self._of_all = _Queue(core)
        self._queues: dict[Share | None, _Queue] = {}
        self._parent: Any = None

    def start(self, wanted: int) -> None:
        self._wanted = wanted

    def end(self) -> None:
        self._queues.clear()
        self._parent = None

    def forget(self, node: Any) -> None:
        self._of_all.members.discard(node)

    def reset(self) -> None:
        self._of_all = _Queue(self._core)

    def choose(self, evicted: int) -> Any:
        """Return the next leaf, or None. The last one returned must be gone by now."""
        if evicted >= self._wanted:
            return None
        self._offer_parent()
        if self.only is not None:
            leaf = self._pop(self.only)
            return leaf and self._take(leaf, self._wanted - evicted)
        for share in self._core.shares.over_fair_share():
            if leaf := self._pop(share):
                return self._take(leaf, share.excess)
        while leaf := self._pop(None):
            share = self._core.origins[leaf.id].share
            allowed = self._wanted - evicted if self.break_reservations else share.excess
            if allowed > 0:
                return self._take(leaf, allowed)
        return None

    def _pop(self, share: Share | None) -> Any:
        core = self._core
        if share not in self._queues:
            leaves = core.evictable_device_leaves
            # Sorting all leaves for each eviction is most of what SGLang's Python core costs.
            lasts = share is None and type(core.eviction_strategy) is LRUStrategy
            queue = self._queues[share] = self._of_all if lasts else _Queue(core)
            queue.refill(leaves if share is None else leaves & share.nodes)
        return self._queues[share].pop()

    def _offer_parent(self) -> None:
        parent, core = self._parent, self._core
        if parent in core.evictable_device_leaves:
            for share in (None, core.origins[parent.id].share):
                if share in self._queues:
                    self._queues[share].push(parent)

    def _take(self, leaf: Any, tokens: int) -> Any:
        """Cut the leaf down to its last `tokens`, rounded up to pages."""
        kept = len(leaf.key) - tokens - -tokens % self._core.page_size
        if kept > 0:
            # An evictable leaf has no backup under way, so the split leaves nothing to do.
            parent, _ = self._core._split_node(leaf.key, leaf, kept)
            parent.last_access_time = leaf.last_access_time
        self._parent = leaf.parent
        return leaf
