"""SGLang's radix cache under a policy: what may be inserted, under which key, and what has to go."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.components.base import get_and_increase_time_counter
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvguard.cache.expiry import IdleClock
from kvguard.cache.public import PublicPrefixes
from kvguard.cache.shares import Share
from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings
from kvguard.sglang.scheduler.admission import arrivals
from kvguard.sglang.scheduler.allocator import AllocatorGuard
from kvguard.sglang.tree.pins import Pins
from kvguard.sglang.tree.tree_core import GuardedTreeCore
from kvguard_kernels.untag import ANY_SERIAL

if TYPE_CHECKING:
    from kvguard.sglang.features.disaggregation.role import Role
    from kvguard.sglang.scheduler.backend import Setup
    from kvguard.sglang.scheduler.page_guard import PageGuard


class GuardedRadixCache(UnifiedRadixCache):
    tree_core: GuardedTreeCore
    allocator: AllocatorGuard
    setup: "Setup"
    role: "Role | None" = None
    """Set on a prefill or a decode server."""

    def __init__(self, params: Any, public: PublicPrefixes) -> None:
        self.pins = Pins(public, self)
        self.pages: PageGuard | None = None
        """None with `check_pages = false`."""
        self.reservations_broken = 0
        self._clock = IdleClock()
        self._public_len = 0
        self._purged_at: dict[str, int] = {}
        super().__init__(params)
        self.shares = self.tree_core.shares

    def reset(self) -> None:
        super().reset()
        self.pins.forget()

    def match_prefix(self, params: Any) -> Any:
        req = params.req
        if self.pins.declared and req is not None and (public_len := self.pins.public_len_of(req)):
            params = MatchPrefixParams(self.pins.key(params.key, public_len), params.cow_mamba, req)
        return super().match_prefix(params)

    def touch_prefix(self, key: Any) -> None:
        if self.pins.ready and not key.extra_key:
            key = self.pins.key(key, self.pins.public.public_len(key.token_ids))
        super().touch_prefix(key)

    def checkpoint(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        if not self._may_insert(req):
            return
        admission = req.kvguard
        serial = ANY_SERIAL if admission.claim is None else admission.claim.serial
        warms = admission.namespace is self.pins.public.namespace
        if warms:
            up_to = min(up_to, len(req.origin_input_ids))
        self._public_len = admission.public_len
        self.tree_core.inserting = admission.namespace, serial
        self.allocator.freeing = serial  # the request's duplicates
        try:
            super().checkpoint(req, up_to=up_to, **kwargs)
        finally:
            self.tree_core.inserting = None
            self.allocator.freeing = ANY_SERIAL
        if not req.finished():
            if self.pages is not None:
                self.pages.renew(req)
            self._enforce_cap(self.shares.resident.get(admission.namespace.share))
        elif warms:
            self.pins.pin(req)

    def insert(self, params: Any) -> Any:
        if self.tree_core.inserting is not None and self._public_len:
            params = dataclasses.replace(params, key=self.pins.key(params.key, self._public_len))
        return super().insert(params)

    def _may_insert(self, req: Any) -> bool:
        """Settle every pending verdict first: a step's pages reach the tree before its result is read."""
        if self.pages is not None:
            self.pages.settle()
        admission = req.kvguard
        share = admission.namespace.share
        if (
            admission.incident is not None
            or self.was_purged(req)
            or (self.shares.settings(share) is None and admission.namespace is not self.pins.public.namespace)
            # In these two, the path that the request holds is no longer the one that an insert would walk.
            or (admission.public_len and admission.pins_version != self.pins.version)
            or self.holds_any(req, self.tree_core.condemned)
        ):
            req.skip_radix_cache_insert = True
        return not req.skip_radix_cache_insert

    def was_purged(self, req: Any) -> bool:
        return bool(req.kvguard.arrival < self._purged_at.get(req.kvguard.namespace.share, 0))

    def holds_any(self, req: Any, subtrees: Collection[Any]) -> bool:
        return (
            bool(subtrees)
            and req.last_node is not None
            and (self.tree_core.node_by_id(req.last_node) in subtrees)
        )

    def claim_kv_row(self, req: Any) -> bool:
        """Every release begins here, before SGLang looks whether it may insert."""
        self._may_insert(req)
        return bool(super().claim_kv_row(req))

    def free_kv_row(self, kv: Any, *args: Any, **kwargs: Any) -> None:
        if self.pages is None:
            super().free_kv_row(kv, *args, **kwargs)
            return
        admission = self.pages.holders[kv.req_pool_idx].kvguard
        with self.allocator.freeing_for(admission.claim.serial):
            if admission.incident is None:
                super().free_kv_row(kv, *args, **kwargs)
            else:
                self.pages.healer.release_by_serial(admission.claim.serial, kv.cache_protected_len)

    def on_release(self, req: Any, **kwargs: Any) -> None:
        super().on_release(req, **kwargs)
        if self.pages is not None:
            self.pages.drop(req)
        self._enforce_cap(self.shares.resident.get(req.kvguard.namespace.share))

    def _drain_device_frees(self, device_frees: dict[Any, list[Any]]) -> None:
        """Free each evicted node's pages as that node's: a stale node must not free what is now another's."""
        serials = self.tree_core.evicted_serials
        if serials:
            for slots, serial in zip(device_frees.pop(FULL), serials, strict=True):
                with self.allocator.freeing_for(serial):
                    super()._drain_device_frees({FULL: [slots]})
            serials.clear()
        super()._drain_device_frees(device_frees)

    # Reserved entries count as protected, or SGLang would admit requests into memory that it cannot get.
    def evictable_size(self) -> int:
        return int(super().evictable_size() - self.shares.held_back)

    def protected_size(self) -> int:
        return int(super().protected_size() + self.shares.held_back)

    def make_room(self, tokens: int) -> None:
        """Evict for an allocation that would otherwise fail, which SGLang does not survive."""
        missing = tokens - self.evict(EvictParams(num_tokens=tokens)).num_tokens_evicted
        if missing > 0:
            with self._victims(break_reservations=True):
                self.reservations_broken += bool(self.evict(EvictParams(missing)).num_tokens_evicted)

    def _enforce_cap(self, share: Share | None) -> None:
        if share is not None and share.cap is not None and share.cached > share.cap:
            with self._victims(only=share):
                self.evict(EvictParams(num_tokens=share.cached - share.cap))

    @contextlib.contextmanager
    def _victims(self, only: Share | None = None, break_reservations: bool = False) -> Iterator[None]:
        victims = self.tree_core.victims
        victims.only, victims.break_reservations = only, break_reservations
        try:
            yield
        finally:
            victims.only, victims.break_reservations = None, False

    def configure(self, listed: Mapping[str, CacheSettings], unlisted: CacheSettings | None) -> None:
        """Take a policy's cache settings, or raise PolicyError and keep the old ones."""
        if len(self.components) > 1 and any(settings.reserved_tokens for settings in listed.values()):
            raise PolicyError(
                "reserved_tokens cannot be kept on a sliding-window or Mamba hybrid, "
                "whose second pool evicts on its own"
            )
        self.shares.configure(listed, unlisted, self.pins.public.pinned_tokens)
        self.tree_core.recount()
        kept = self.pins.public.namespace.share
        self._erase([n for n in self.shares.resident if n != kept and self.shares.settings(n) is None])
        for share in list(self.shares.resident.values()):
            self._enforce_cap(share)

    def purge(self, names: Collection[str]) -> None:
        """Erase these shares. No request that has arrived so far can put anything back."""
        self._purged_at.update(dict.fromkeys(names, next(arrivals)))
        self._erase(names)

    def _erase(self, names: Collection[str]) -> None:
        for name in names:
            if share := self.shares.resident.get(name):
                for node in _by_id(share.nodes):
                    self.tree_core.condemn(node)
        self.sweep()

    def expire(self, now: float) -> None:
        """Erase what has been idle for its share's `idle_ttl`."""
        self._clock.tick(now, get_and_increase_time_counter(), self.shares.longest_ttl)
        for share in self.shares.resident.values():
            if share.idle_ttl and share.oldest_use < (cutoff := self._clock.idle_below(share.idle_ttl)):
                share.oldest_use = min(node.last_access_time for node in share.nodes)
                for node in _by_id([node for node in share.nodes if node.last_access_time < cutoff]):
                    if not node.component_data[FULL].lock_ref:
                        self.tree_core.condemn(node)
        self.sweep()

    def tidy(self) -> None:
        """Do what had to wait until no page is allocated but untagged."""
        if self.pages is not None and self.pages.healer.suspects:
            self.pages.healer.heal()
        elif self.tree_core.condemned:
            self.sweep()

    def sweep(self) -> None:
        """Delete the condemned nodes that nobody holds, from every tier."""
        core = self.tree_core
        for node in _by_id([node for node in core.condemned if not node.children]):
            while node in core.condemned and not node.children and not _is_held(node):
                gone = BaseEvictionResult()
                core._delete_unbacked_device_leaf(
                    node, gone.tracker, gone.device_frees, gone.host_frees, gone.cache_actions
                )
                self._apply_eviction_result(gone)
                node = node.parent


def _by_id(nodes: Collection[Any]) -> list[Any]:
    """Sets have another order on each rank, and ranks must free alike."""
    return sorted(nodes, key=lambda node: node.id)


def _is_held(node: Any) -> bool:
    return (
        node.write_through_pending_id is not None
        or node.load_back_pending_id is not None
        or any(data.lock_ref or data.host_lock_ref for data in node.component_data)
    )
