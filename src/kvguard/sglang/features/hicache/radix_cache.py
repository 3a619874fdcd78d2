"""The guarded radix cache with a host tier: which copies may be made, kept and loaded back.

A copy sheds its device tag and gets a new one when it comes back, so nothing later could tell that it was
wrong. Each is therefore checked once it is complete, before its node can leave the device or reach storage.
"""

from typing import Any

import torch
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache import tree_core_registry
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.cache.public import PublicPrefixes
from kvguard.errors import UnguardedError
from kvguard.pages.ranks import Ranks
from kvguard.policy import Policy
from kvguard.sglang.features.hicache.host_pages import HostPages
from kvguard.sglang.features.hicache.storage import SealedStorage, context_of
from kvguard.sglang.features.hicache.tree_core import TieredTreeCore
from kvguard.sglang.flags.features import Settings
from kvguard.sglang.scheduler.page_guard import PageGuard
from kvguard.sglang.tree.radix_cache import GuardedRadixCache

_TREE_CORE = "kvguard_hicache"


class TieredRadixCache(GuardedRadixCache):
    tree_core: TieredTreeCore

    def __init__(self, params: Any, public: PublicPrefixes) -> None:
        if tree_core_registry.get_tree_core_factory(_TREE_CORE) is None:
            tree_core_registry.register_tree_core_backend(_TREE_CORE, TieredTreeCore)
        params.tree_core_backend = _TREE_CORE
        self.storage: SealedStorage | None = None
        self.prefetching: Any = None
        """The request for which the scheduler is about to look in storage."""
        self._ranks = Ranks(params.tp_cache_group)
        self._queued_after: dict[int, int] = {}
        self._copied: list[Any] = []
        super().__init__(params, public)

    def guard_tiers(self, policy: Policy, setting: Settings) -> None:
        """Call once SGLang has built the host pool and the storage backend, and before any request."""
        pools = [entry.host_pool for entry in self.host_pool_group.entries]
        if len(pools) > 1 or len(self.components) > 1:
            names = ", ".join(type(pool).__name__ for pool in pools)
            raise UnguardedError(f"kvguard guards HiCache for one KV pool, and this model has more: {names}")
        self.tree_core.host = HostPages(pools[0], policy.guard.scrub)
        self.tree_core.ledger = None if self.pages is None else self.pages.ledger
        if self.enable_storage:
            controller = self.cache_controller
            self.storage = SealedStorage(controller, policy.keyring, context_of(setting, controller))

    def attach_storage_backend(self, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        return False, "kvguard encrypts only a storage backend that is given at the start"

    def storage_rejects(self) -> int:
        return 0 if self.storage is None else self._ranks.highest([self.storage.rejects])[0]

    def _track_write_through_node(self, node_id: int, *args: Any, **kwargs: Any) -> None:
        super()._track_write_through_node(node_id, *args, **kwargs)
        if self.pages is not None:
            self._queued_after[node_id] = self.pages.last_flagged

    def _finish_write_through_ack(self, ack_id: int) -> None:
        self._copied += map(self.tree_core.node_by_id, self.ongoing_write_through[ack_id].publish_node_ids)
        if self.pages is not None:
            # The copy waited for these forwards, so their flags are ready.
            self.pages.settle_flags(self._queued_after.pop(ack_id))
        super()._finish_write_through_ack(ack_id)

    # SGLang 1.0 asks these two. Its shortcuts would let a node leave the device before its copy is checked,
    # and choose the next victim before the last one is off its share's count.
    def _can_fence_write_back_on_streams(self) -> bool:
        return False

    def _write_back_batch_tokens(self, *args: Any) -> int:
        return 0

    def write_backup_storage(self, node_id: int) -> None:
        """SGLang would store a node as soon as it is on the host. `writing_check` does, after its check."""

    def writing_check(self, write_back: bool = False, finish_count: int | None = None) -> None:
        super().writing_check(write_back, finish_count)
        if not self._copied:
            return
        nodes, self._copied = self._copied, []
        if self.pages is not None:
            self._check_copied(self.pages, nodes)
        for node in nodes:
            if node not in self.tree_core.condemned:
                super().write_backup_storage(node.id)
        if not write_back:  # which is inside an eviction already
            # The copy's lock kept these nodes from their cap.
            for share in dict.fromkeys(self.tree_core.origins[node.id].share for node in nodes):
                self._enforce_cap(share)

    def _check_copied(self, pages: PageGuard, nodes: list[Any]) -> None:
        """No tag is given out twice, so pages that are a node's after the copy were its own throughout."""
        core = self.tree_core
        origins = [core.origins[node.id] for node in nodes]
        runs = [
            (o.namespace.owner, o.serial, core.start_of(n), len(n.key))
            for o, n in zip(origins, nodes, strict=True)
        ]
        sound = all(pages.ledger.holds(torch.cat([n.component_data[FULL].value for n in nodes]), runs))
        if self._check_host(pages, nodes, also=not sound):
            pages.healer.suspect()
        if pages.healer.suspects:
            pages.healer.quarantine()

    def _check_host(self, pages: PageGuard, nodes: list[Any], also: bool = False) -> bool:
        """Condemn the nodes whose host pages are not their own on some rank. Return `also` of any rank."""
        core = self.tree_core
        wrong = [node not in core.condemned and not core.holds_host(node) for node in nodes]
        anywhere, stray, *stale = self._ranks.highest([also, core.host.saw_stray, *wrong])
        core.host.saw_stray = False
        for node, is_stale in zip(nodes, stale, strict=True):
            if is_stale and node not in core.condemned:
                core.condemn(node)
                self._report(pages, "stale_entry", core.origins[node.id].namespace.tenant)
        if stray:
            self._report(pages, "stray_free")
        return bool(anywhere)

    def _report(self, pages: PageGuard, kind: str, tenant: str | None = None) -> None:
        incident = pages.incidents.open(kind)
        if self._ranks.rank == 0:
            pages.incidents.log(incident, kind, tenant)

    def load_back(self, node_id: int, *args: Any, **kwargs: Any) -> bool:
        """False is a miss: the request computes these tokens."""
        node = last = self.tree_core.node_by_id(node_id)
        nodes: list[Any] = []
        while node.evicted:
            nodes.append(node)
            node = node.parent
        if self.pages is not None:
            self._check_host(self.pages, nodes[::-1])
        return last not in self.tree_core.condemned and bool(super().load_back(node_id, *args, **kwargs))

    def prefetch_from_storage(
        self, request: Any, anchor: int, tokens: Any, *args: Any, matched_prefix_tokens: Any, **kwargs: Any
    ) -> Any:
        req = self.prefetching
        if req is None or req.cache_request_handle != request:
            raise UnguardedError("a storage prefetch came from outside a request's admission")
        public_len, matched = req.kvguard.public_len, len(matched_prefix_tokens)
        # Only the warm-up makes public nodes.
        if matched < public_len or not self._may_keep(req):
            return None
        if public_len:
            key = RadixKey(matched_prefix_tokens + tokens, None, cache_salt=kwargs["cache_salt"])
            key = self.pins.key(key, public_len)
            matched_prefix_tokens, tokens = key.token_ids[:matched], key.token_ids[matched:]
            kwargs["cache_salt"] = key.cache_salt
        decision = super().prefetch_from_storage(
            request, anchor, tokens, *args, matched_prefix_tokens=matched_prefix_tokens, **kwargs
        )
        if request in self.ongoing_prefetch:
            self.ongoing_prefetch[request].operation.kvguard_req = req
        return decision

    def _handle_prefetch_result(self, operation: Any) -> None:
        req = vars(operation).pop("kvguard_req")
        self.tree_core.fetching = req.kvguard.namespace, self._may_keep(req)
        try:
            super()._handle_prefetch_result(operation)
        finally:
            self.tree_core.fetching = None

    def _may_keep(self, req: Any) -> bool:
        namespace = req.kvguard.namespace
        # Public prefixes are always computed: after a weight update, stored ones would be pinned for all.
        known = (
            namespace is not self.pins.public.namespace and self.shares.settings(namespace.share) is not None
        )
        return known and namespace.scope != "request" and not self.was_purged(req)
