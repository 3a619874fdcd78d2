"""SGLang's Python tree core, keeping track of whose each node is."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import EvictDeviceNextNodeResult

from kvguard.cache.shares import Share, Shares
from kvguard.errors import UnguardedError
from kvguard.policy import Namespace
from kvguard.sglang.tree.victims import Victims
from kvguard_kernels.tags import seal


class Origin(NamedTuple):
    """Who inserted a node. It is never read back from the ledger, or a stale node would vouch for itself."""

    namespace: Namespace
    serial: int
    share: Share


class GuardedTreeCore(UnifiedTreeCore):
    def __init__(self, params: Any, components: Any) -> None:
        self.shares = Shares(params.token_to_kv_pool_allocator.size_full, params.page_size)
        self.inserting: tuple[Namespace, int] | None = None
        """The namespace and serial of the request whose checkpoint is under way."""
        self.victims = Victims(self)
        self._touched = -1, 0.0
        super().__init__(params, components)

    def reset(self) -> None:
        self.origins: dict[int, Origin] = {}
        self.condemned: set[Any] = set()
        """Nodes that nobody can match any more, to be deleted once nobody holds them."""
        self.evicted_serials: list[int] = []
        """One for each run of slots that was evicted and is yet to be freed."""
        self.shares.clear()
        self.victims.reset()
        super().reset()

    def seal_of(self, node_id: int, length: int) -> int:
        """Return the seal of the path that ends with this node, `length` tokens from the root."""
        total, node = 0, self.node_by_id(node_id)
        while node is not self.root_node:
            start = length - len(node.key)
            total += seal(self.origins[node.id].serial, start, length)
            node, length = node.parent, start
        return total

    def walk(self, top: Any) -> Iterator[tuple[Any, int]]:
        """Yield the nodes below `top` with their distance from its end, in one order on every rank."""
        stack = [(child, 0) for child in top.children.values()]
        while stack:
            node, start = stack.pop()
            yield node, start
            stack.extend((child, start + len(node.key)) for child in node.children.values())

    def condemn(self, top: Any) -> None:
        """Make a subtree unmatchable, by filing it under a salt that no request has."""
        if top in self.condemned:
            return
        del top.parent.children[top.key.child_key(self.page_size)]
        top.key = copy.copy(top.key)
        top.key.cache_salt = f"condemned/{top.id}"
        top.parent.children[top.key.child_key(self.page_size)] = top
        self.condemned.add(top)
        self.condemned.update(node for node, _ in self.walk(top))

    def recount(self) -> None:
        self.shares.recount(
            {
                share: sum(
                    len(n.key) for n in share.nodes if n.component_data[FULL].lock_ref and not n.evicted
                )
                for share in self.shares.resident.values()
                if share.reserved
            }
        )

    def record(self, node: Any, namespace: Namespace, serial: int) -> Share:
        """Set a node's origin."""
        share = self.shares.open(namespace.share)
        share.nodes.add(node)
        self.origins[node.id] = Origin(namespace, serial, share)
        return share

    def count_on_device(self, node: Any, namespace: Namespace, serial: int) -> None:
        """Record that a node has just got device pages."""
        tokens = len(node.key)
        locked = tokens if node.component_data[FULL].lock_ref else 0
        self.shares.count(self.record(node, namespace, serial), tokens, locked)

    def _inserter(self) -> tuple[Namespace, int]:
        if self.inserting is None:
            raise UnguardedError("an insert into the radix cache came from outside a request's checkpoint")
        return self.inserting

    def _add_new_node(self, *args: Any, **kwargs: Any) -> Any:
        inserter = self._inserter()
        node = super()._add_new_node(*args, **kwargs)
        self.count_on_device(node, *inserter)
        return node

    def _unevict_node_on_insert(self, node: Any, *args: Any, **kwargs: Any) -> None:
        super()._unevict_node_on_insert(node, *args, **kwargs)
        self.count_on_device(node, *self._inserter())

    def _touch_node(self, node: Any) -> None:
        self._touched = node.id, node.last_access_time  # an insert touches a node before it splits it
        super()._touch_node(node)

    def _split_node(self, key: Any, child: Any, split_len: int) -> Any:
        just_touched = self.inserting is not None and self._touched[0] == child.id
        last_use = self._touched[1] if just_touched else child.last_access_time
        parent, action = super()._split_node(key, child, split_len)
        child.last_access_time = last_use  # using a prefix must not keep the rest from expiring
        origin = self.origins[parent.id] = self.origins[child.id]
        origin.share.nodes.add(parent)
        if child in self.condemned:
            self.condemned.add(parent)
        return parent, action

    def _unregister_node(self, node: Any) -> None:
        super()._unregister_node(node)
        self.condemned.discard(node)
        self.victims.forget(node)
        share = self.origins.pop(node.id).share
        share.nodes.remove(node)
        if not share.nodes:
            del self.shares.resident[share.name]

    def _evict_component_and_detach_lru(self, node: Any, comp: Any, *args: Any, **kwargs: Any) -> Any:
        freed = super()._evict_component_and_detach_lru(node, comp, *args, **kwargs)
        if freed[0] and comp.component_type == FULL:
            origin = self.origins[node.id]
            self.shares.count(origin.share, -len(node.key))
            self.evicted_serials.append(origin.serial)
        return freed

    def inc_lock_ref(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        before = self.component_protected_size_[FULL]
        result = super().inc_lock_ref(node_id, *args, **kwargs)
        self._count_locked(node_id, before)
        return result

    def dec_lock_ref(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        before = self.component_protected_size_[FULL]
        result = super().dec_lock_ref(node_id, *args, **kwargs)
        self._count_locked(node_id, before)
        return result

    def _count_locked(self, node_id: int, before: int) -> None:
        # A path is one share's, after public nodes whose pins keep them out of this difference.
        origin = self.origins.get(node_id)
        if origin is not None and origin.share.reserved:
            self.shares.count(origin.share, 0, self.component_protected_size_[FULL] - before)

    def evict_device_start(self, component_type: Any, request_cnt: int) -> None:
        if component_type == FULL:
            self.victims.start(request_cnt)
        else:
            super().evict_device_start(component_type, request_cnt)

    def evict_device_next_node(self, component_type: Any, tracker: dict[Any, int]) -> Any:
        if component_type != FULL:
            return super().evict_device_next_node(component_type, tracker)
        node = self.victims.choose(tracker[FULL])
        return EvictDeviceNextNodeResult(node_id=node and node.id, made_progress=node is not None)

    def evict_device_end(self, component_type: Any) -> None:
        if component_type == FULL:
            self.victims.end()
        else:
            super().evict_device_end(component_type)
