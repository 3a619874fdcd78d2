"""Puts the tree and the free list right after a fault, trusting only the ledger.

This is the slow path: it reads the whole pool's tags and waits for the device. It runs in two parts.
`quarantine` takes spoiled nodes out of reach and fails their holders. Once those have ended, `heal` frees
whatever nobody holds, and rebuilds the free list.
"""

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.pages import Ledger
from kvguard.pages.ranks import Ranks
from kvguard.sglang.scheduler import pools
from kvguard_kernels.tags import POSITION_BITS, decode_fault

if TYPE_CHECKING:
    from kvguard.sglang.scheduler.page_guard import PageGuard
    from kvguard.sglang.tree.radix_cache import GuardedRadixCache


class Healer:
    def __init__(self, guard: "PageGuard", cache: "GuardedRadixCache", ranks: Ranks) -> None:
        self.suspects = False
        """Whether a fault was seen, on any rank, that is not healed yet."""
        self.spoiled: set[Any] = set()
        self._guard = guard
        self._ledger = guard.ledger
        self._cache = cache
        self._allocator = pools.full_allocator(cache.token_to_kv_pool_allocator)
        self._second_pool = guard.second_pool
        self._ranks = ranks
        self._tainted: dict[int, int] = {}
        self._incidents_before = 0
        self._found_stale = False

    def suspect(self) -> None:
        if not self.suspects:
            self.suspects = True
            self._incidents_before = self._guard.incidents.counts.total()

    def taint(self, serial: int, start: int) -> None:
        """Note that an admission's KV is wrong from position `start` on, though its tags are right."""
        self._tainted[serial] = min(start, self._tainted.get(serial, start))

    def audit_idle(self) -> None:
        """With nothing running, every page is free or cached. SGLang stops the server if not."""
        cache = self._cache
        known = self._allocator.available_size() + cache.evictable_size() + cache.protected_size()
        tagged = int(self._ledger.tags[:, 1].count_nonzero()) * self._ledger.page_size
        sound = (
            known == cache.shares.pool_tokens and tagged == cache.evictable_size() + cache.protected_size()
        )
        sound = sound and (self._second_pool is None or self._second_pool.adds_up())
        if self._ranks.highest([not sound or self._ledger.saw_stray])[0]:
            self.suspect()

    def release_by_serial(self, serial: int, adopted_len: int) -> None:
        """Free a failed request's own pages. Its row may name anyone's."""
        self._allocator.free_page_ids(self.own_pages(self._ledger, serial, adopted_len))
        if self._second_pool is not None:
            self._second_pool.release_by_serial(serial, adopted_len)

    def own_pages(self, ledger: Ledger, serial: int, adopted_len: int) -> torch.Tensor:
        stamps = ledger.tags[:, 1]
        first = serial << POSITION_BITS | adopted_len // ledger.page_size
        pages = ((stamps >= first) & (stamps < (serial + 1) << POSITION_BITS)).nonzero()[:, 0]
        # Ranks must have equally many pages free. What is left over here is freed by `heal`.
        fewest = -self._ranks.highest([-len(pages)])[0]
        return pages[:fewest]

    def quarantine(self) -> None:
        core = self._cache.tree_core
        placed = [
            (n, start) for n, start in core.walk(core.root_node) if not n.evicted and n not in self.spoiled
        ]
        if placed:
            origins = [core.origins[node.id] for node, _ in placed]
            runs = [
                (o.namespace.owner, o.serial, at, len(n.key))
                for o, (n, at) in zip(origins, placed, strict=True)
            ]
            sound = self._ledger.holds(_slots([node for node, _ in placed]), runs)
            if self._second_pool is not None:
                sound = list(map(min, sound, self._second_pool.holds([node for node, _ in placed], runs)))
            stale = self._ranks.highest([not held for held in sound])
            for (node, _), (_, serial, start, length), is_stale in zip(placed, runs, stale, strict=True):
                if is_stale or start + length > self._tainted.get(serial, start + length):
                    core.condemn(node)
                    self.spoiled.update([node, *(below for below, _ in core.walk(node))])
                    self._found_stale = True
        self._tainted.clear()
        if self._cache.pins.any_in(self.spoiled):
            self._cache.pins.unpin()
        for req in self._guard.holders.values():
            if req.kvguard.incident is None and self._cache.holds_any(req, self.spoiled):
                self._guard.fail_holder(req)

    def heal(self) -> None:
        """Call between steps, when every allocated page has been through the gate."""
        self._guard.settle()
        self.quarantine()
        core = self._cache.tree_core
        self._cache.sweep()
        core.recount()
        self.spoiled &= core.condemned
        if self.spoiled or self._guard.failing:
            return

        serials = self._ledger.serials()
        held = [req.kvguard.claim.serial for req in self._guard.holders.values()]
        orphan = (serials != 0) & ~torch.isin(serials, serials.new_tensor(held))
        if cached := [node for node, _ in core.walk(core.root_node) if not node.evicted]:
            orphan[_slots(cached) // self._ledger.page_size] = False
        allocator = self._cache.allocator
        if orphan.any():
            allocator.release(orphan.nonzero()[:, 0])
        allocator.set_free_pages((self._ledger.serials() == 0).nonzero()[1:, 0])
        if allocator.scrubber is not None:
            allocator.scrubber.scrub(serials.new_zeros(1))  # the failed requests wrote to page 0
        if self._second_pool is not None:
            self._second_pool.heal(held, cached)
        self._report(self._ranks.highest([self._ledger.take_stray()])[0])
        self.suspects = self._found_stale = False

    def _report(self, stray: int) -> None:
        """Log a fault that ended no request. Strays that follow from a logged one are not news."""
        incidents = self._guard.incidents
        if incidents.counts.total() == self._incidents_before:
            kind = "stale_entry" if self._found_stale else "stray_free" if stray else "lost_pages"
            incident = incidents.open(kind)
            if self._ranks.rank == 0:
                incidents.log(incident, kind, page=decode_fault(stray)[1] if stray else None)


def _slots(nodes: list[Any]) -> torch.Tensor:
    return torch.cat([node.component_data[FULL].value for node in nodes])
