"""The guarded radix cache with a host tier: which copies may be made, kept and loaded back.

A copy to the host is confirmed before its node can leave the device or reach storage.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.cache.public import PublicPrefixes
from kvguard.cache.shares import Plans, Share
from kvguard.errors import UnguardedError
from kvguard.pages.copies import Check
from kvguard.pages.engine import Entry
from kvguard.pages.guard import PageGuard
from kvguard.policy import CacheSettings
from kvguard.sglang.features.hicache.tree_core import TieredTreeCore
from kvguard.sglang.protocols import Node, Req
from kvguard.sglang.scopes import INSERTER, Inserter, passing
from kvguard.sglang.tree.radix_cache import GuardedRadixCache
from kvguard_kernels.untag import ANY_SERIAL


class TieredRadixCache(GuardedRadixCache):
    tree_core: TieredTreeCore
    CORE: ClassVar[tuple[str, type[TieredTreeCore]]] = "kvguard_hicache", TieredTreeCore

    def __init__(self, params: Any, public: PublicPrefixes, guard: PageGuard | None) -> None:
        self.asking: dict[object, Req] = {}
        """The requests that the scheduler is looking in storage for, by the handle that SGLang passes on."""
        self._queued_after: dict[int, int] = {}
        self._acks: list[int] = []
        self._copied: list[Node] = []
        self._unconfirmed: deque[tuple[list[int], Check[Sequence[Entry]]]] = deque()
        """Finished copies to the host, by their acks, with the checks that have been launched for them."""
        self._evicting = False
        self.is_built = False
        """Whether the tree core has its tiers."""
        super().__init__(params, public, guard)

    def reset(self) -> None:
        self._unconfirmed.clear()
        super().reset()

    def configure(
        self, listed: Mapping[str, CacheSettings], unlisted: CacheSettings | None, plans: Plans | None = None
    ) -> None:
        super().configure(listed, unlisted, plans)
        if (storage := self.tree_core.tiers.storage) is not None:
            storage.eraser.configure(listed, unlisted)

    def purge(self, names: Collection[str]) -> None:
        super().purge(names)
        if (storage := self.tree_core.tiers.storage) is not None:
            storage.eraser.purge(names)

    def register_sidecar_pool(self, spec: Any, *args: Any, **kwargs: Any) -> None:
        """SGLang adds an indexer's host pool while it builds the cache, and a draft model's afterwards."""
        super().register_sidecar_pool(spec, *args, **kwargs)
        if self.is_built:
            self.tree_core.tiers.add_sidecar(spec)

    def attach_storage_backend(self, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        return False, "kvguard encrypts only a storage backend that is given at the start"

    def _track_write_through_node(self, node_id: int, *args: Any, **kwargs: Any) -> None:
        super()._track_write_through_node(node_id, *args, **kwargs)
        if self._guard is not None:
            self._queued_after[node_id] = self._guard.last_flagged

    def _finish_write_through_ack(self, ack_id: int) -> None:
        """SGLang reports a finished copy. Its nodes stay locked until the report is passed on."""
        if self._evicting:  # SGLang's loop ends only when it has been
            self._pass_on(ack_id)
        else:
            self._acks.append(ack_id)

    def _pass_on(self, ack_id: int) -> None:
        self._copied += self._nodes_of([ack_id])
        if self._guard is not None:
            # The copy waited for these forwards, so their flags are ready.
            self._guard.settle_result(self._queued_after.pop(ack_id))
        super()._finish_write_through_ack(ack_id)

    def _nodes_of(self, acks: list[int]) -> list[Node]:
        ids = [node for ack_id in acks for node in self.ongoing_write_through[ack_id].publish_node_ids]
        return list(map(self.tree_core.node, ids))

    # These two methods turn off shortcuts of SGLang 1.0. The first would let a node leave the device before
    # its copy is confirmed. The second would choose the next node to evict while the last one still counts
    # towards its share.
    def _can_fence_write_back_on_streams(self) -> bool:
        return False

    def _write_back_batch_tokens(self, *args: Any) -> int:
        return 0

    def write_backup_storage(self, node_id: int) -> None:
        """Do nothing.

        SGLang calls this once a node is on the host, but `writing_check` stores it once confirmed.
        """

    def writing_check(self, write_back: bool = False, finish_count: int | None = None) -> None:
        """With `write_back`, an eviction is waiting for its copies. Otherwise this is a step's poll."""
        if write_back:
            self._confirm_unconfirmed(due_only=False)
        self._evicting = write_back
        super().writing_check(write_back, finish_count)
        if self._copied:
            self._confirm(self._launch_check(self._copied))
        if write_back:
            return
        if self._acks:
            acks, self._acks = self._acks, []
            self._unconfirmed.append((acks, self._launch_check(self._nodes_of(acks))))
        # These nodes were locked during the copy, so their share's cap could not evict them.
        for share in dict.fromkeys(self._confirm_unconfirmed(due_only=True)):
            self._enforce_cap(share)
        for component, host in self.tree_core.tiers.hosts.items():
            if shortfall := host.shortfall():
                self.evict_host(shortfall, component)

    def _launch_check(self, nodes: list[Node]) -> Check[Sequence[Entry]]:
        tiers = self.tree_core.tiers
        if tiers.checksums is not None:
            for data in (node.component_data[FULL] for node in nodes):
                tiers.checksums.save(data.value, data.host_value)
        return tiers.backup.confirm([self.tree_core.entry(node) for node in nodes])

    def _confirm_unconfirmed(self, due_only: bool) -> list[Share]:
        """Return the shares of the nodes."""
        shares = []
        while self._unconfirmed and (self._unconfirmed[0][1].is_due() or not due_only):
            acks, check = self._unconfirmed.popleft()
            for ack_id in acks:
                self._pass_on(ack_id)
            shares += [self.tree_core.origins[node.id].share for node in self._copied]
            self._confirm(check)
        return shares

    def _confirm(self, check: Check[Sequence[Entry]]) -> None:
        """Finish the check of the nodes whose reports were just passed on, and store those that are sound."""
        nodes, self._copied = self._copied, []
        check.finish([self.tree_core.entry(node) for node in nodes])
        for node in nodes:
            if node not in self.tree_core.condemned:
                self._store(node)

    def _store(self, node: Node) -> None:
        storage, origin = self.tree_core.tiers.storage, self.tree_core.origins[node.id]
        # Public prefixes have no settings, and are never loaded from storage.
        settings = self.shares.settings(origin.share.name, origin.share.plan)
        if storage is not None and settings is not None:
            with storage.serving(origin.share.name, settings.idle_ttl, origin.since):
                super().write_backup_storage(node.id)

    def load_back(self, node_id: int, *args: Any, **kwargs: Any) -> bool:
        """Load nodes from the host if their pages are sound.

        False is a miss: the request computes the tokens.
        """
        core, last = self.tree_core, self.tree_core.node(node_id)
        entries = [core.entry(node) for node in self._nodes_to_load(last)]
        sound = core.tiers.load_back.check_source(entries).finish(entries) and last not in core.condemned
        return sound and bool(super().load_back(node_id, *args, **kwargs))

    def _nodes_to_load(self, last: Node) -> list[Node]:
        """Return the nodes whose host pages a load may read, from the top down."""
        return list(itertools.takewhile(lambda node: node.evicted, self.tree_core.path(last.id)))[::-1]

    def prefetch_from_storage(
        self,
        request: object,
        anchor: int,
        tokens: "array[int]",
        *args: Any,
        matched_prefix_tokens: "array[int]",
        **kwargs: Any,
    ) -> Any:
        if (req := self.asking.get(request)) is None:
            raise UnguardedError("a storage prefetch did not come from a request that is being queued")
        public_len, matched = req.kvguard.public_len, len(matched_prefix_tokens)
        storage, share = self.tree_core.tiers.storage, req.kvguard.namespace.share
        settings = self.shares.settings(share, req.kvguard.namespace.plan)
        # Only the warm-up makes public nodes.
        if storage is None or settings is None or matched < public_len or not self._may_keep(req):
            return None
        if public_len:
            key = RadixKey(matched_prefix_tokens + tokens, None, cache_salt=kwargs["cache_salt"])
            key = self.pins.key(key, public_len)
            matched_prefix_tokens, tokens = key.token_ids[:matched], key.token_ids[matched:]
            kwargs["cache_salt"] = key.cache_salt
        with storage.serving(share, settings.idle_ttl):
            decision = super().prefetch_from_storage(
                request, anchor, tokens, *args, matched_prefix_tokens=matched_prefix_tokens, **kwargs
            )
        if request in self.ongoing_prefetch:
            self.ongoing_prefetch[request].operation.kvguard_req = req
        return decision

    def _handle_prefetch_result(self, operation: Any) -> None:
        req = vars(operation).pop("kvguard_req")
        with passing(INSERTER, Inserter(req.kvguard.namespace, ANY_SERIAL, may_stay=self._may_keep(req))):
            super()._handle_prefetch_result(operation)

    def _may_keep(self, req: Req) -> bool:
        namespace = req.kvguard.namespace
        # Public prefixes are always computed: after a weight update, stored ones would be pinned for all.
        known = (
            namespace is not self.pins.public.namespace and self.shares.settings(namespace.share) is not None
        )
        return known and namespace.scope != "request" and not self.was_purged(req)
