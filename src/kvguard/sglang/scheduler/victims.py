"""Which leaf to evict next.

First come the shares above their fair share, the furthest over first. Then the server's own eviction
policy decides among all that is above a reservation. No choice depends on what a node holds.
"""

import heapq
from typing import TYPE_CHECKING, Any

from kvguard.cache.shares import Share

if TYPE_CHECKING:
    from kvguard.sglang.scheduler.tree_core import GuardedTreeCore


class Victims:
    def __init__(self, core: "GuardedTreeCore") -> None:
        self.only: Share | None = None
        """Evict from this share alone, and no more than was asked for."""
        self.break_reservations = False
        self._core = core
        self._wanted = 0
        self._heaps: dict[Share | None, list[tuple[Any, int, Any]]] = {}
        self._parent: Any = None

    def start(self, wanted: int) -> None:
        self._wanted = wanted

    def end(self) -> None:
        self._heaps.clear()
        self._parent = None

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
        leaves = self._core.evictable_device_leaves
        heap = self._heaps.get(share)
        if heap is None:
            priority = self._core.eviction_strategy.get_priority
            candidates = leaves if share is None else leaves & share.nodes
            heap = self._heaps[share] = [(priority(leaf), leaf.id, leaf) for leaf in candidates]
            heapq.heapify(heap)
        while heap:
            leaf = heapq.heappop(heap)[2]
            if leaf in leaves:
                return leaf
        return None

    def _offer_parent(self) -> None:
        parent, core = self._parent, self._core
        if parent in core.evictable_device_leaves:
            entry = (core.eviction_strategy.get_priority(parent), parent.id, parent)
            for share in (None, core.origins[parent.id].share):
                if share in self._heaps:
                    heapq.heappush(self._heaps[share], entry)

    def _take(self, leaf: Any, tokens: int) -> Any:
        """Cut the leaf down to its last `tokens`, rounded up to pages."""
        kept = len(leaf.key) - tokens - -tokens % self._core.page_size
        if kept > 0:
            # An evictable leaf has no backup under way, so the split leaves nothing to do.
            parent, _ = self._core._split_node(leaf.key, leaf, kept)
            parent.last_access_time = leaf.last_access_time
        self._parent = leaf.parent
        return leaf
