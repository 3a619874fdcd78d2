"""The tree core with a host tier: a node's pages are tagged as they arrive on either tier."""

from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.pages.engine import Entry
from kvguard.pages.ledger import Run
from kvguard.sglang.features.hicache.tiers import Tiers
from kvguard.sglang.protocols import Node
from kvguard.sglang.tree.tree_core import GuardedTreeCore
from kvguard_kernels.untag import ANY_SERIAL


class TieredTreeCore(GuardedTreeCore):
    tiers: Tiers

    def commit_backup(self, node_id: int, host_indices: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        super().commit_backup(node_id, host_indices, *args, **kwargs)
        if len(host_indices):  # or else only a second pool's pages are copied
            self.tiers.backup.take([self.entry(self.node(node_id))], host_indices)

    def commit_load_back(self, node_id: int, device_indices: torch.Tensor, kv_xfer: Any, *args: Any) -> Any:
        """The copy is queued but not started, and `device_indices` is its destination.

        The gate of the request that the nodes are loaded for confirms it.
        """
        actions = super().commit_load_back(node_id, device_indices, kv_xfer, *args)
        nodes, guard = [self.node(loaded) for loaded in kv_xfer.nodes_to_load], self.tiers.guard
        for node in nodes:
            serial = ANY_SERIAL if guard is None else guard.ledger.next_serial()
            self.count_on_device(node, self.origins[node.id].namespace, serial)
        if nodes:
            self.tiers.load_back.take([self.entry(node) for node in nodes], device_indices)
        if self.tiers.checksums is not None:
            # The nodes' own values could still name a page that is in use, and so another's checksum.
            for node, slots in zip(
                nodes, torch.split(device_indices, [len(n.key) for n in nodes]), strict=True
            ):
                self.tiers.checksums.restore(slots, node.component_data[FULL].host_value)
        return actions

    def insert_host(self, node_id: int, key: Any, host_value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        namespace, _, _, may_stay = self.inserter()
        result = super().insert_host(node_id, key, host_value, *args, **kwargs)
        if result.inserted_host_node is None:
            return result
        anchor, node = self.node(node_id), self.node(result.inserted_host_node)
        if len(slots := host_value[result.prefix_len :]):
            start = self.start_of(anchor) + len(anchor.key) + result.prefix_len
            self.tiers.prefetch.take(
                [Entry(node.id, Run(namespace.owner, ANY_SERIAL, start, len(slots)))], slots
            )
            if self.tiers.checksums is not None:
                self.tiers.checksums.forget(slots)
        if node.id not in self.origins:
            self.record(node, namespace, ANY_SERIAL)  # it gets a serial when it is loaded back
            if not may_stay or node.parent in self.condemned:
                self.condemn(node)
        return result

    def _evict_component_and_detach_lru(self, node: Node, comp: Any, *args: Any, **kwargs: Any) -> Any:
        freed = super()._evict_component_and_detach_lru(node, comp, *args, **kwargs)
        if freed[1] and (host := self.tiers.hosts[comp.component_type]).checked:
            frees = kwargs["host_frees"][comp.component_type]
            if not host.give_up(self.entry(node), frees[-1]):
                # The slots that the node names may be anyone's, so none of them is freed. Healing frees its
                # real pages, which are the tagged ones that no other node names.
                frees[-1] = frees[-1][:0]
                host.heal((), [other.id for other, _ in self.walk(self.root_node)])
                host.saw_stray |= node not in self.condemned
        return freed
