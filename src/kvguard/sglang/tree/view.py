"""The radix cache as the healer's `Tree`."""

from kvguard.pages.engine import Entry
from kvguard.sglang.tree.radix_cache import GuardedRadixCache


class TreeView:
    def __init__(self, cache: GuardedRadixCache) -> None:
        self._cache = cache
        self._core = cache.tree_core

    def entries(self) -> list[Entry]:
        core = self._core
        return [core.entry(node, start) for node, start in core.walk(core.root_node) if not node.evicted]

    def path(self, node: int) -> list[int]:
        return [above.id for above in self._core.path(node)] if node in self._core.origins else []

    def condemn(self, node: int) -> list[int]:
        """If a public prefix is among the nodes, all are unpinned and the warm-up computes them again."""
        top = self._core.node(node)
        self._core.condemn(top)
        nodes = [node, *(below.id for below, _ in self._core.walk(top))]
        if self._cache.pins.any_in(nodes):
            self._cache.pins.unpin()
        return nodes

    def is_condemned(self, node: int) -> bool:
        return node in self._core.origins and self._core.node(node) in self._core.condemned

    def sweep(self) -> None:
        self._cache.sweep()
        self._core.recount()

    def tenant_of(self, node: int) -> str:
        return self._core.origins[node].namespace.tenant
