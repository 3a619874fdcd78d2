"""The tree core with a host tier: a node's pages are tagged as they arrive on either tier."""

from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.errors import UnguardedError
from kvguard.pages import Ledger
from kvguard.policy import Namespace
from kvguard.sglang.features.hicache.host_pages import HostPages
from kvguard.sglang.tree.tree_core import GuardedTreeCore
from kvguard_kernels.untag import ANY_SERIAL


class TieredTreeCore(GuardedTreeCore):
    host: HostPages
    ledger: Ledger | None
    """None with `check_pages = false`, and then no page is tagged on the host either."""
    fetching: tuple[Namespace, bool] | None = None
    """While pages from storage are inserted: whose they are, and whether they may stay."""

    def start_of(self, node: Any) -> int:
        """Return the position of a node's first token."""
        start = 0
        while (node := node.parent) is not None:
            start += len(node.key)
        return start

    def holds_host(self, node: Any, slots: torch.Tensor | None = None) -> bool:
        slots = node.component_data[FULL].host_value if slots is None else slots
        owner = self.origins[node.id].namespace.owner
        return len(slots) == len(node.key) and self.host.holds(slots, owner, self.start_of(node))

    def commit_backup(self, node_id: int, host_indices: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        super().commit_backup(node_id, host_indices, *args, **kwargs)
        if self.ledger is not None:
            owner = self.origins[node_id].namespace.owner
            self.host.take(host_indices, owner, self.start_of(self.node_by_id(node_id)))

    def commit_load_back(self, node_id: int, device_indices: torch.Tensor, kv_xfer: Any, *args: Any) -> Any:
        """The copy is queued but not started, and `device_indices` is its destination."""
        actions = super().commit_load_back(node_id, device_indices, kv_xfer, *args)
        nodes = [self.node_by_id(loaded) for loaded in kv_xfer.nodes_to_load]
        start = self.start_of(nodes[0])
        for node, slots in zip(nodes, torch.split(device_indices, [len(n.key) for n in nodes]), strict=True):
            namespace, serial = self.origins[node.id].namespace, ANY_SERIAL
            if self.ledger is not None:
                serial = self.ledger.next_serial()
                # A page in use is spared the copy. The node still names it, so the gate fails its reader.
                slots.copy_(self.ledger.take(slots, namespace.owner, serial, start))
            self.count_on_device(node, namespace, serial)
            start += len(node.key)
        return actions

    def insert_host(self, node_id: int, key: Any, host_value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.fetching is None:
            raise UnguardedError("an insert into the host tier came from outside a request's prefetch")
        namespace, may_stay = self.fetching
        result = super().insert_host(node_id, key, host_value, *args, **kwargs)
        if result.inserted_host_node is None:
            return result
        if self.ledger is not None:
            anchor = self.node_by_id(node_id)
            start = self.start_of(anchor) + len(anchor.key) + result.prefix_len
            self.host.take(host_value[result.prefix_len :], namespace.owner, start)
        node = self.node_by_id(result.inserted_host_node)
        if node.id not in self.origins:
            self.record(node, namespace, ANY_SERIAL)  # it gets a serial when it is loaded back
            if not may_stay or node.parent in self.condemned:
                self.condemn(node)
        return result

    def _evict_component_and_detach_lru(self, node: Any, comp: Any, *args: Any, **kwargs: Any) -> Any:
        freed = super()._evict_component_and_detach_lru(node, comp, *args, **kwargs)
        if freed[1] and self.ledger is not None:
            frees = kwargs["host_frees"][FULL]
            if not self.holds_host(node, frees[-1]):
                # What the node names may be anyone's. Its own pages are those that no other node names.
                others = (other.component_data[FULL].host_value for other, _ in self.walk(self.root_node))
                frees[-1] = self.host.all_but([slots for slots in others if slots is not None])
                self.host.saw_stray |= node not in self.condemned
            self.host.release(frees[-1])
        return freed
