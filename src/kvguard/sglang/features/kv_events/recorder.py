"""Builds KV events that hold keyed block ids and nothing else.

SGLang's events carry token ids, the salt, the session and the adapter. Its block hashes are unkeyed, so
whoever sees two in a row can test a guess of the tokens between them. Nothing of its events is passed on, and
so a field that a later version adds stays out too.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sglang.srt.disaggregation.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, StorageMedium
from sglang.srt.mem_cache.events import KVCacheEventRecorder

from kvguard.policy import Keyring, Namespace
from kvguard.policy.keyring import utf8
from kvguard.policy.namespace import PUBLIC
from kvguard.sglang.protocols import Node
from kvguard.sglang.tree.tree_core import GuardedTreeCore

_ID_BYTES = 8


class BlindRecorder(KVCacheEventRecorder):
    """Announces the blocks that a request can match, and each only once for a tier.

    Public blocks are left out, and the first private block of a path has no parent. A common parent would
    show that two namespaces' prompts begin alike, and for how many tokens.
    """

    def __init__(self, core: GuardedTreeCore, keyring: Keyring) -> None:
        super().__init__(enabled=True, page_size=core.page_size)
        self._core, self._keyring = core, keyring
        self._events: list[object] = []
        self._announced: defaultdict[str, set[int]] = defaultdict(set)

    def record_store(self, node: Node, medium: str | None = None, **_: Any) -> None:
        ids, medium = self._ids(node), medium or StorageMedium.GPU
        if self._is_shown(node) and not self._announced[medium].issuperset(ids):
            self._announced[medium].update(ids)
            parent = self._ids(node.parent)[-1] if self._is_shown(node.parent) else None
            self._events.append(BlockStored(list(ids), parent, [], self.page_size, None, medium))

    def record_remove(self, node: Node, medium: str | None = None) -> None:
        medium = medium or StorageMedium.GPU
        announced = self._announced[medium]
        if self._is_shown(node) and (ids := [block for block in self._ids(node) if block in announced]):
            announced.difference_update(ids)
            self._events.append(BlockRemoved(ids, medium))

    def withdraw(self, nodes: Iterable[Node]) -> None:
        """Remove nodes from every tier, as they become unmatchable.

        They may be deleted much later, when the same blocks have been stored again in other nodes.
        """
        for node in nodes:
            for medium in self._announced:
                self.record_remove(node, medium)

    def record_all_cleared(self) -> None:
        self._announced.clear()
        self._events.append(AllBlocksCleared())

    def take(self) -> list[object]:
        events, self._events = self._events, []
        return events

    def _is_shown(self, node: Node) -> bool:
        core = self._core
        if node is core.root_node or node in core.condemned or node.parent in core.condemned:
            return False
        return self._namespace(node).share != PUBLIC

    def _namespace(self, node: Node) -> Namespace:
        """SGLang announces a new node before it has an origin."""
        origin = self._core.origins.get(node.id)
        return self._core.inserter().namespace if origin is None else origin.namespace

    def _ids(self, node: Node) -> list[int]:
        """Return an id for each of a node's pages. SGLang divides the list when it splits the node."""
        if node.event_hash_value is None:
            key, size = node.key, self.page_size
            # Adapters and media change a prompt's KV, and show in the key's `extra_key` and salt.
            scope = [utf8(text) for text in (self._namespace(node).salt, key.cache_salt, key.extra_key or "")]
            last = 0 if node.parent is self._core.root_node else self._ids(node.parent)[-1]
            node.event_hash_value = []
            for start in range(0, len(key), size):
                tokens = key.token_ids[start : start + size + key.is_bigram].tobytes()
                digest = self._keyring.mac("block", *scope, last.to_bytes(_ID_BYTES, signed=True), tokens)
                node.event_hash_value.append(last := int.from_bytes(digest[:_ID_BYTES], signed=True))
        return node.event_hash_value
