"""SGLang's Python tree core, extended to record who owns each node."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from sglang.srt.mem_cache.evict_policy import LRUStrategy
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import EvictDeviceNextNodeResult

from kvguard.cache.shares import Share, Shares
from kvguard.cache.victims import Demand, Eviction, Queue
from kvguard.errors import UnguardedError
from kvguard.pages.engine import Entry
from kvguard.pages.ledger import Run
from kvguard.policy import Namespace
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Node
from kvguard.sglang.scopes import INSERTER, Inserter
from kvguard_kernels.tags import seal


class Origin(NamedTuple):
    """Who inserted a node. It is never read from the ledger, or a stale node would always match its tags."""

    namespace: Namespace
    serial: int
    share: Share
    since: float
    """Each rank's own clock, so only storage may decide by it."""


class _Leaves:
    """The tree core as eviction's `Leaves`."""

    def __init__(self, core: "GuardedTreeCore", page_size: int) -> None:
        self.shares, self.page_size, self._core = core.shares, page_size, core

    def evictable(self) -> set[Node]:
        leaves: set[Node] = self._core.evictable_device_leaves
        return leaves

    def find(self, node_id: int) -> Node | None:
        return self._core.node(node_id) if node_id in self._core.origins else None

    def share_of(self, leaf: Node) -> Share:
        return self._core.origins[leaf.id].share

    def priority(self, leaf: Node) -> Any:
        return self._core.eviction_strategy.get_priority(leaf)

    def priorities_only_rise(self) -> bool:
        return type(self._core.eviction_strategy) is LRUStrategy

    def keep_first(self, leaf: Node, tokens: int) -> None:
        # An evictable leaf is not being copied to the host, so the split returns no action to carry out.
        parent, _ = self._core._split_node(leaf.key, leaf, tokens)
        parent.last_access_time = leaf.last_access_time


class GuardedTreeCore(UnifiedTreeCore):
    root_node: Node

    def __init__(self, params: Any, components: Any) -> None:
        self.shares = Shares(params.token_to_kv_pool_allocator.size_full, params.page_size)
        self._leaves = _Leaves(self, params.page_size)
        self._touched = -1, 0.0
        self.before_condemning: Callable[[list[Node]], None] = lambda nodes: None
        """Is given a subtree's nodes, each before its parent."""
        super().__init__(params, components)

    def reset(self) -> None:
        self.origins: dict[int, Origin] = {}
        self.condemned: set[Node] = set()
        """Nodes that nobody can match any more, to be deleted once nobody holds them."""
        self.evicted_serials: list[int] = []
        """The serial of each evicted node whose slots have not been freed yet, in the order of eviction."""
        self.shares.clear()
        self._by_last_use: Queue[Node] = Queue(self._leaves)
        super().reset()

    def node(self, node_id: int) -> Node:
        node: Node = self.node_by_id(node_id)
        return node

    def entry(self, node: Node, start: int | None = None) -> Entry:
        """Return the tags that a node's pages must carry. `start` is its first position, if known."""
        origin, start = self.origins[node.id], self.start_of(node) if start is None else start
        return Entry(node.id, Run(origin.namespace.owner, origin.serial, start, len(node.key)))

    def start_of(self, node: Node) -> int:
        start = 0
        while node is not self.root_node:
            node = node.parent
            start += len(node.key)
        return start

    def path(self, node_id: int) -> Iterator[Node]:
        """Yield a node and those above it, without the root."""
        node = self.node(node_id)
        while node is not self.root_node:
            yield node
            node = node.parent

    def namespaces(self) -> list[Namespace]:
        return [origin.namespace for origin in self.origins.values()]

    def seal_of(self, node_id: int, length: int) -> int:
        """Return the seal of the path that ends with this node, `length` tokens from the root."""
        total = 0
        for node in self.path(node_id):
            total += seal(self.origins[node.id].serial, length - len(node.key), length)
            length -= len(node.key)
        return total

    def walk(self, top: Node) -> Iterator[tuple[Node, int]]:
        """Yield the nodes below `top` with their distance from its end, in one order on every rank."""
        stack = [(child, 0) for child in top.children.values()]
        while stack:
            node, start = stack.pop()
            yield node, start
            stack.extend((child, start + len(node.key)) for child in node.children.values())

    def condemn(self, top: Node) -> None:
        """Make a subtree unmatchable, by filing it under a salt that no request has."""
        if top in self.condemned:
            return
        nodes = [top, *(node for node, _ in self.walk(top))]
        self.before_condemning(nodes[::-1])
        del top.parent.children[top.key.child_key(self.page_size)]
        top.key = copy.copy(top.key)
        top.key.cache_salt = f"condemned/{top.id}"
        top.parent.children[top.key.child_key(self.page_size)] = top
        self.condemned.update(nodes)

    def recount(self) -> None:
        reserved = (share for share in self.shares.resident.values() if share.reserved)
        self.shares.recount({share: _locked_tokens(share.nodes) for share in reserved})

    def record(self, node: Node, namespace: Namespace, serial: int) -> Share:
        """Set a node's origin."""
        share = self.shares.open(namespace.share, namespace.plan)
        share.nodes.add(node)
        self.origins[node.id] = Origin(namespace, serial, share, time.time())
        return share

    def count_on_device(self, node: Node, namespace: Namespace, serial: int) -> None:
        """Record that a node has just got device pages."""
        tokens = len(node.key)
        locked = tokens if node.component_data[FULL].lock_ref else 0
        self.shares.count(self.record(node, namespace, serial), tokens, locked)

    @staticmethod
    def inserter() -> Inserter:
        if (inserter := INSERTER.get()) is None:
            raise UnguardedError(
                "an insert into the radix cache came from no request's checkpoint or prefetch"
            )
        return inserter

    def _add_new_node(self, *args: Any, **kwargs: Any) -> Any:
        inserter = self.inserter()
        node = super()._add_new_node(*args, **kwargs)
        self.count_on_device(node, inserter.namespace, inserter.serial)
        return node

    def _unevict_node_on_insert(self, node: Node, *args: Any, **kwargs: Any) -> None:
        inserter = self.inserter()
        super()._unevict_node_on_insert(node, *args, **kwargs)
        self.count_on_device(node, inserter.namespace, inserter.serial)

    def _touch_node(self, node: Node) -> None:
        self._touched = node.id, node.last_access_time  # an insert touches a node before it splits it
        super()._touch_node(node)

    def _split_node(self, key: Any, child: Node, split_len: int) -> Any:
        just_touched = INSERTER.get() is not None and self._touched[0] == child.id
        last_use = self._touched[1] if just_touched else child.last_access_time
        parent, action = super()._split_node(key, child, split_len)
        child.last_access_time = last_use  # using a prefix must not keep the rest from expiring
        origin = self.origins[parent.id] = self.origins[child.id]
        origin.share.nodes.add(parent)
        if child in self.condemned:
            self.condemned.add(parent)
        return parent, action

    def _unregister_node(self, node: Node) -> None:
        super()._unregister_node(node)
        self.condemned.discard(node)
        self._by_last_use.members.discard(node)
        share = self.origins.pop(node.id).share
        share.nodes.remove(node)
        if not share.nodes:
            del self.shares.resident[share.name]

    def _evict_component_and_detach_lru(self, node: Node, comp: Any, *args: Any, **kwargs: Any) -> Any:
        freed = super()._evict_component_and_detach_lru(node, comp, *args, **kwargs)
        if freed[0] and comp.component_type == FULL:
            origin = self.origins[node.id]
            self.shares.count(origin.share, -len(node.key))
            self.evicted_serials.append(origin.serial)
        return freed

    def inc_lock_ref(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        if ComponentType.SWA in self.components_by_type:
            self._cut_at_window(self.node(node_id))
        return self._count_locks(super().inc_lock_ref, node_id, *args, **kwargs)

    def _cut_at_window(self, node: Node) -> None:
        """A lock holds whole nodes. Split the last that it reaches, so that it holds less than two windows.

        The window pool's spare room is counted on that, and a node can be as long as a chunk.
        """
        left = window = self.components_by_type[ComponentType.SWA].sliding_window_size
        window += -window % self.page_size
        while node is not self.root_node and len(node.key) < left:
            left, node = left - len(node.key), node.parent
        has_windows = node.component_data[ComponentType.SWA].value is not None
        # The split of a node that is being copied to the host would return an action to carry out.
        if has_windows and len(node.key) > window and node.write_through_pending_id is None:
            parent, _ = self._split_node(node.key, node, len(node.key) - window)
            parent.last_access_time = node.last_access_time

    def dec_lock_ref(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        return self._count_locks(super().dec_lock_ref, node_id, *args, **kwargs)

    def _count_locks(self, change: Hook, node_id: int, *args: Any, **kwargs: Any) -> Any:
        """A reserved share counts its own locked nodes, and not the public ones that its path begins with."""
        origin = self.origins.get(node_id)
        if origin is None or not origin.share.reserved:
            return change(node_id, *args, **kwargs)
        own = [node for node in self.path(node_id) if node in origin.share.nodes]
        before = _locked_tokens(own)
        result = change(node_id, *args, **kwargs)
        self.shares.count(origin.share, 0, _locked_tokens(own) - before)
        return result

    def evict_device_start(self, component_type: int, request_cnt: int) -> None:
        if component_type == FULL:
            demand = request_cnt if isinstance(request_cnt, Demand) else Demand(request_cnt)
            self._eviction = Eviction(self._leaves, demand, self._by_last_use)
        else:
            super().evict_device_start(component_type, request_cnt)

    def evict_device_next_node(self, component_type: int, tracker: dict[int, int]) -> Any:
        if component_type != FULL:
            return super().evict_device_next_node(component_type, tracker)
        node = self._eviction.choose(tracker[FULL])
        return EvictDeviceNextNodeResult(node_id=node and node.id, made_progress=node is not None)

    def evict_device_end(self, component_type: int) -> None:
        if component_type == FULL:
            del self._eviction
        else:
            super().evict_device_end(component_type)


def _locked_tokens(nodes: Iterable[Node]) -> int:
    return sum(len(node.key) for node in nodes if node.component_data[FULL].lock_ref and not node.evicted)
