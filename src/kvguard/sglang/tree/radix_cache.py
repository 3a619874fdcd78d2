"""SGLang's radix cache under a policy: what may be inserted, under which key, and what has to go."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache import tree_core_registry
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL
from sglang.srt.mem_cache.unified_cache.components.base import get_and_increase_time_counter
from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import BaseEvictionResult
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvguard.cache.expiry import IdleClock
from kvguard.cache.public import PublicPrefixes
from kvguard.cache.shares import Plans, Share
from kvguard.cache.victims import Demand
from kvguard.errors import PolicyError
from kvguard.pages.byte_check import ByteCheck
from kvguard.pages.claims import claim_of
from kvguard.pages.engine import Prefix
from kvguard.pages.guard import PageGuard
from kvguard.policy import CacheSettings
from kvguard.sglang.names import BACKEND
from kvguard.sglang.protocols import Key, KVRecord, Node, Req
from kvguard.sglang.request_state import arrivals
from kvguard.sglang.scopes import FREER, INSERTER, Inserter, passing
from kvguard.sglang.tree.pins import Pins
from kvguard.sglang.tree.reserved_entries import ReservedEntries
from kvguard.sglang.tree.second_pool import second_pool
from kvguard.sglang.tree.tree_core import GuardedTreeCore
from kvguard_kernels.untag import ANY_SERIAL


class GuardedRadixCache(UnifiedRadixCache):
    tree_core: GuardedTreeCore
    CORE: ClassVar[tuple[str, type[GuardedTreeCore]]] = BACKEND, GuardedTreeCore

    def __init__(self, params: Any, public: PublicPrefixes, guard: PageGuard | None) -> None:
        """`guard` is asked before a request's pages are inserted or freed."""
        params.tree_core_backend, core_class = self.CORE
        if tree_core_registry.get_tree_core_factory(params.tree_core_backend) is None:
            tree_core_registry.register_tree_core_backend(params.tree_core_backend, core_class)
        self.pins = Pins(public, self)
        self.reservations_broken = 0
        self._guard = guard
        self._clock = IdleClock()
        self._purged_at: dict[str, int] = {}
        self._entries: ReservedEntries | None = None
        super().__init__(params)
        self.shares = self.tree_core.shares
        if (pool := second_pool(params, self.components)) is not None:
            self._entries = ReservedEntries(pool, self.tree_core, self)

    def reset(self) -> None:
        super().reset()
        self.pins.forget()
        if self._entries is not None:
            self._entries.forget()

    def match_prefix(self, params: Any) -> Any:
        req = params.req
        if self.pins.declared and req is not None and (public_len := self.pins.public_len_of(req)):
            params = _with_key(params, self.pins.key(params.key, public_len))
        return super().match_prefix(params)

    def touch_prefix(self, key: Key) -> None:
        if self.pins.serving is not None and not key.extra_key:
            key = self.pins.key(key, self.pins.serving.public_len(key.token_ids))
        super().touch_prefix(key)

    def prefix_of(self, req: Req) -> Prefix:
        node, length = req.last_node, req.kv.cache_protected_len
        seal = self.tree_core.seal_of(node, length) if length and node is not None else 0
        return Prefix(node, length, req.kvguard.public_len, seal)

    def checkpoint(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        if not self._may_insert(req):
            return
        state = req.kvguard
        serial = ANY_SERIAL if state.claim is None else state.claim.serial
        warms = state.namespace is self.pins.public.namespace
        if warms:
            up_to = min(up_to, len(req.origin_input_ids))
        held = req.kv.cache_protected_len
        self.shares.follow_plan(state.namespace.share, state.namespace.plan)
        if self._entries is not None:
            self._entries.renew(req.last_node)
        # An insert frees those of the request's pages whose tokens were already cached.
        with passing(INSERTER, Inserter(state.namespace, serial, state.public_len)), passing(FREER, serial):
            super().checkpoint(req, up_to=up_to, **kwargs)
        if self._entries is not None:
            self._entries.renew(req.last_node)
        if self._guard is not None and self._guard.byte_check is not None:
            self._note_bytes(self._guard.byte_check, req, held)
        if not req.finished():
            if self._guard is not None:
                self._guard.claims.adopt(state, self.prefix_of(req))
            self._enforce_cap(self.shares.resident.get(state.namespace.share))
        elif warms:
            self.pins.pin(req)
            self._free_stranded()

    def _note_bytes(self, byte_check: ByteCheck, req: Req, held: int) -> None:
        """After a checkpoint, the path beyond `held` is new, or has replaced the request's duplicates."""
        end, adopted, new = req.kv.cache_protected_len, held, []
        for node in self.tree_core.path(req.last_node) if end > held and req.last_node is not None else ():
            if self.tree_core.origins[node.id].serial != claim_of(req.kvguard).serial:
                adopted = max(adopted, end)
            elif (slots := node.component_data[FULL].value) is not None:
                new.append(slots)
            if (end := end - len(node.key)) <= held:
                break
        if new:
            byte_check.record(torch.cat(new))
        byte_check.expect(req.kvguard, held, adopted)

    def insert(self, params: Any) -> Any:
        if (inserter := INSERTER.get()) is not None and inserter.public_len:
            params = _with_key(params, self.pins.key(params.key, inserter.public_len))
        return super().insert(params)

    def _may_insert(self, req: Req) -> bool:
        """Decide whether a request's KV may be cached, and if not, set its `skip_radix_cache_insert`.

        SGLang caches a step's pages before it reads that step's result, so the verdicts are settled first.
        """
        if self._guard is not None:
            self._guard.settle(req.kvguard)
        state, core = req.kvguard, self.tree_core
        public = state.namespace is self.pins.public.namespace
        if (
            state.incident is not None
            or self.was_purged(req)
            or (self.shares.settings(state.namespace.share) is None and not public)
            # In these two cases the path that the request holds is not the one that an insert would walk: the
            # public prefixes were unpinned, or its node was condemned.
            or (state.public_len and state.pins_version != self.pins.version)
            or (core.condemned and req.last_node is not None and core.node(req.last_node) in core.condemned)
            # It has computed public positions itself, and would give public nodes its windows or states.
            or (self.pins.public.whole_only and req.kv.cache_protected_len < state.public_len)
            # A warm-up was cut off the grid. From that Mamba checkpoint, none would fall on the prefix's end.
            or (public and (req.kv.mamba_last_track_seqlen or 0) % self.pins.public.page_size)
        ):
            req.skip_radix_cache_insert = True
        return not req.skip_radix_cache_insert

    def was_purged(self, req: Req) -> bool:
        return req.kvguard.arrival < self._purged_at.get(req.kvguard.namespace.share, 0)

    def claim_kv_row(self, req: Req) -> bool:
        """SGLang calls this first when it releases a request, before it reads `skip_radix_cache_insert`."""
        self._may_insert(req)
        return bool(super().claim_kv_row(req))

    def free_kv_row(self, kv: KVRecord, *args: Any, **kwargs: Any) -> None:
        if self._guard is None:
            super().free_kv_row(kv, *args, **kwargs)
        elif (holder := self._guard.claims.holders[kv.req_pool_idx]).incident is not None:
            self._guard.free_failed(holder, kv.cache_protected_len)
        else:
            with passing(FREER, claim_of(holder).serial):
                super().free_kv_row(kv, *args, **kwargs)

    def on_release(self, req: Req, **kwargs: Any) -> None:
        super().on_release(req, **kwargs)
        if self._guard is not None:
            self._guard.claims.drop(req.kv.req_pool_idx)
        if req.kvguard.namespace is self.pins.public.namespace:
            self.pins.end_warm_up(req)
        self._enforce_cap(self.shares.resident.get(req.kvguard.namespace.share))

    def _drain_device_frees(self, device_frees: dict[int, list[torch.Tensor]]) -> None:
        """Free each evicted node's pages under that node's serial.

        Otherwise a stale node would free pages that now belong to someone else.
        """
        serials = self.tree_core.evicted_serials
        if serials:
            for slots, serial in zip(device_frees.pop(FULL), serials, strict=True):
                with passing(FREER, serial):
                    super()._drain_device_frees({FULL: [slots]})
            serials.clear()
        super()._drain_device_frees(device_frees)

    # Entries within a reservation count as protected. Otherwise SGLang would admit requests on the strength
    # of memory that eviction will not give it.
    def evictable_size(self) -> int:
        return int(super().evictable_size() - self.shares.held_back)

    def full_evictable_size(self) -> int:
        return self.evictable_size()

    def protected_size(self) -> int:
        return self.full_protected_size()

    def full_protected_size(self) -> int:
        return int(super().full_protected_size() + self.shares.held_back)

    def make_room(self, tokens: int) -> None:
        """Evict for an allocation that has failed. If need be, break reservations, or SGLang would stop."""
        missing = tokens - self.evict(EvictParams(num_tokens=tokens)).num_tokens_evicted
        if missing > 0:
            if self._entries is not None:
                self._entries.release(lambda share, node: True)
            demand = Demand.of(missing, break_reservations=True)
            self.reservations_broken += bool(self.evict(EvictParams(demand)).num_tokens_evicted)

    def _enforce_cap(self, share: Share | None) -> None:
        if share is not None and share.cap is not None and share.cached > share.cap:
            self.evict(EvictParams(num_tokens=Demand.of(share.cached - share.cap, only=share)))

    def check_room(self, listed: Mapping[str, CacheSettings], public: PublicPrefixes) -> float:
        """Raise PolicyError unless all this fits. Returns what a reserved token is worth in a second pool."""
        reservations, prefixes = [s.reserved_tokens for s in listed.values()], len(public.prompts)
        if self._entries is None and len(self.components) > 1 and (prefixes or any(reservations)):
            raise PolicyError("reserved_tokens and public_prefixes cannot be kept in this model's pools")
        rate = 0 if self._entries is None else self._entries.rate_for(reservations, prefixes)
        self.shares.room_beside(listed, public.pinned_tokens)
        return rate

    def change_prefixes(self, public: PublicPrefixes) -> None:
        """Call `check_room` before, and `configure` after."""
        self.pins.change(public)
        self._free_stranded()

    def _free_stranded(self) -> None:
        """Condemn the reserved entries that continue a removed prefix.

        Nobody can match them, yet no eviction would take them, or the unpinned nodes above them. Other
        entries stay until they are evicted, so that a prefix which comes back finds them.
        """
        core, public = self.tree_core, self.shares.resident.get(self.pins.public.namespace.share)
        if public is None or not self.pins.ready:
            return
        pinned = {node for end in self.pins.nodes() for node in core.path(end)}
        for node in _by_id(public.nodes - pinned):
            for child in _by_id(node.children.values()):
                if core.origins[child.id].share.reserved:
                    core.condemn(child)

    def configure(
        self, listed: Mapping[str, CacheSettings], unlisted: CacheSettings | None, plans: Plans | None = None
    ) -> None:
        """Take a policy's cache settings, or raise PolicyError and keep the old ones."""
        rate = self.check_room(listed, self.pins.public)
        gone = self.shares.configure(listed, unlisted, self.pins.public.pinned_tokens, plans)
        self.tree_core.recount()
        if self._entries is not None:
            self._entries.configure(rate)
        self._erase([name for name in gone if name != self.pins.public.namespace.share])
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
        if self._entries is not None:
            self._entries.release(self._is_idle)
        for share in self.shares.resident.values():
            if share.idle_ttl and share.oldest_use < (cutoff := self._clock.idle_below(share.idle_ttl)):
                share.oldest_use = min(node.last_access_time for node in share.nodes)
                for node in _by_id([node for node in share.nodes if node.last_access_time < cutoff]):
                    if not node.component_data[FULL].lock_ref:
                        self.tree_core.condemn(node)
        self.sweep()

    def _is_idle(self, share: Share, node: Node) -> bool:
        return share.idle_ttl is not None and node.last_access_time < self._clock.idle_below(share.idle_ttl)

    def sweep(self) -> None:
        """Delete the condemned nodes that nobody holds, from every tier."""
        core = self.tree_core
        if self._entries is not None and core.condemned:
            self._entries.release(lambda share, node: node in core.condemned)
        for node in _by_id([node for node in core.condemned if not node.children]):
            while node in core.condemned and not node.children and not _is_held(node):
                gone = BaseEvictionResult()
                core._delete_unbacked_device_leaf(
                    node, gone.tracker, gone.device_frees, gone.host_frees, gone.cache_actions
                )
                self._apply_eviction_result(gone)
                node = node.parent


def _with_key(params: Any, key: Key) -> Any:
    """Like `dataclasses.replace`, which would take a fifth of a match's time."""
    changed = object.__new__(type(params))
    changed.__dict__ = {**vars(params), "key": key}
    return changed


def _by_id(nodes: Iterable[Node]) -> list[Node]:
    """Sort nodes. A set's order differs between ranks, and all ranks must free in the same order."""
    return sorted(nodes, key=lambda node: node.id)


def _is_held(node: Node) -> bool:
    return (
        node.write_through_pending_id is not None
        or node.load_back_pending_id is not None
        or any(data.lock_ref or data.host_lock_ref for data in node.component_data)
    )
