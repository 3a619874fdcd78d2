"""Which leaf to evict next.

Shares that are over their fair share lose first, beginning with the one that is furthest over. After those,
the server's own eviction policy chooses among all that is not within a reservation. No choice depends on a
node's tokens.
"""

import heapq
from collections.abc import Set, Sized
from typing import Any, Generic, Protocol, Self, TypeVar

from kvguard.cache.shares import Share, Shares


class Leaf(Protocol):
    @property
    def id(self) -> int: ...

    @property
    def key(self) -> Sized: ...

    @property
    def parent(self) -> Any: ...


L = TypeVar("L", bound=Leaf)


class Leaves(Protocol[L]):
    """The tree, as eviction sees it."""

    shares: Shares
    page_size: int

    def evictable(self) -> Set[L]: ...

    def find(self, node_id: int) -> L | None: ...

    def share_of(self, leaf: L) -> Share: ...

    def priority(self, leaf: L) -> Any:
        """The lowest goes first. Any two can be compared."""

    def priorities_only_rise(self) -> bool: ...

    def keep_first(self, leaf: L, tokens: int) -> None:
        """Split a leaf, so that its first `tokens` become its parent."""


class Demand(int):
    """How many tokens to evict, and from whom.

    It is an int because it has to pass through the engine's eviction code, which takes only a count.
    """

    only: Share | None = None
    """Evict from this share alone, and no more than was asked for."""
    break_reservations = False

    @classmethod
    def of(cls, tokens: int, only: Share | None = None, break_reservations: bool = False) -> Self:
        demand = cls(tokens)
        demand.only, demand.break_reservations = only, break_reservations
        return demand


class Queue(Generic[L]):
    """Evictable leaves, lowest priority first. A priority may rise while its leaf waits, but not fall."""

    def __init__(self, tree: Leaves[L]) -> None:
        self.members: set[L] = set()
        self._tree = tree
        # The heap holds ids, so that it does not keep a deleted node and its tokens in memory.
        self._heap: list[tuple[Any, int]] = []

    def refill(self, leaves: Set[L]) -> None:
        if len(self._heap) > 2 * len(leaves):
            self._heap, self.members = [], set()
        for leaf in leaves - self.members:
            self.push(leaf)

    def push(self, leaf: L) -> None:
        self.members.add(leaf)
        heapq.heappush(self._heap, (self._tree.priority(leaf), leaf.id))

    def pop(self) -> L | None:
        tree = self._tree
        while self._heap:
            priority, node_id = heapq.heappop(self._heap)
            if (node := tree.find(node_id)) is not None:
                self.members.discard(node)
                if node in tree.evictable():
                    if tree.priority(node) == priority:
                        return node
                    self.push(node)
        return None


class Eviction(Generic[L]):
    """Chooses, one after another, the leaves to evict for one demand."""

    def __init__(self, tree: Leaves[L], demand: Demand, lasting: Queue[L]) -> None:
        """`lasting` is a queue that outlives this eviction, since sorting all leaves each time is slow."""
        self._tree = tree
        self._demand = demand
        self._lasting = lasting
        self._queues: dict[Share | None, Queue[L]] = {}
        self._parent: L | None = None

    def choose(self, evicted: int) -> L | None:
        """Return the next leaf to evict, or None. The caller must have evicted the previous one."""
        demand = self._demand
        if (missing := demand - evicted) <= 0:
            return None
        self._offer_parent()
        if demand.only is not None:
            leaf = self._pop(demand.only)
            return leaf and self._take(leaf, missing)
        for share in self._tree.shares.over_fair_share():
            if leaf := self._pop(share):
                return self._take(leaf, share.excess)
        while leaf := self._pop(None):
            allowed = missing if demand.break_reservations else self._tree.share_of(leaf).excess
            if allowed > 0:
                return self._take(leaf, allowed)
        return None

    def _pop(self, share: Share | None) -> L | None:
        if share not in self._queues:
            leaves = self._tree.evictable()
            lasts = share is None and self._tree.priorities_only_rise()
            queue = self._queues[share] = self._lasting if lasts else Queue(self._tree)
            queue.refill(leaves if share is None else leaves & share.nodes)
        return self._queues[share].pop()

    def _offer_parent(self) -> None:
        """The last victim's parent may have become a leaf."""
        if (parent := self._parent) is not None and parent in self._tree.evictable():
            for share in (None, self._tree.share_of(parent)):
                if share in self._queues:
                    self._queues[share].push(parent)

    def _take(self, leaf: L, tokens: int) -> L:
        """Cut the leaf down to its last `tokens`, rounded up to pages."""
        if (kept := len(leaf.key) - tokens - -tokens % self._tree.page_size) > 0:
            self._tree.keep_first(leaf, kept)
        self._parent = leaf.parent
        return leaf
