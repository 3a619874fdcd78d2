"""Puts the tree and the free lists right after a fault, trusting only the ledgers.

This is the slow path: it reads every tag and waits for the device. `quarantine` takes stale nodes out of
reach and fails their holders. Once those have ended, `heal` frees whatever nobody holds.
"""

from collections.abc import Sequence

from kvguard.pages.claims import claim_of
from kvguard.pages.engine import Entry, Tree
from kvguard.pages.guard import Damage, PageGuard
from kvguard_kernels.tags import decode_fault


class Healer:
    def __init__(self, guard: PageGuard, tree: Tree) -> None:
        self.guard = guard
        self.tree = tree

    def audit_idle(self) -> None:
        """Check that every page of an idle server is free or cached.

        If not, note the damage, so that it is healed before SGLang's own check would stop the server.
        """
        guard = self.guard
        guard.settle(everything=True)
        sound = all(pool.adds_up() for pool in guard.pools) and not guard.ledger.saw_stray
        if guard.ranks.highest([not sound])[0]:
            guard.suspect()

    def level(self) -> None:
        """Give all ranks the same number of free pages, or they would evict and admit differently, and hang.

        A fault on one rank can change its number before any check has seen that fault. So this compares them
        before each batch is planned, at the cost of one all-reduce. Fused attention has already spent the one
        that a step may cost, and goes without.
        """
        guard = self.guard
        if guard.ranks.alone or guard.ledger.fused:
            return
        most = guard.ranks.highest([sign * pool.available() for sign in (1, -1) for pool in guard.pools])
        if sum(most):  # each pool's highest number less its lowest
            guard.suspect()
            self.heal()
            self._list_fewest()

    def _list_fewest(self) -> bool:
        """Let each rank list only as many untagged pages as all have. Say whether none has any left over."""
        ranks, level = self.guard.ranks, True
        for pool in () if ranks.alone else self.guard.pools:
            pages = pool.untagged()
            most, negated_fewest = ranks.highest([len(pages), -len(pages)])
            pool.set_free_pages(pages[:-negated_fewest])
            level &= most == -negated_fewest
        return level

    def lost_pages(self, entries: Sequence[Entry]) -> list[bool]:
        """Say for each node whether any of its pages on this rank, in any pool, is no longer its own."""
        return [not all(held) for held in zip(*(p.holds(entries) for p in self.guard.pools), strict=True)]

    def _changed_bytes(self, damage: Damage) -> set[int]:
        """Return the nodes that have caused a checksum's mismatch on this rank."""
        suspects = {above for node in damage.changed_above for above in self.tree.path(node)}
        damage.changed_above.clear()
        if (check := self.guard.byte_check) is None:
            return set()
        found = {node: self.guard.pools[0].slots_of(node) for node in suspects}
        return {
            n for n, slots in found.items() if slots is not None and check.differences(slots).read().any()
        }

    def quarantine(self) -> None:
        """Condemn the stale nodes and fail the requests that hold them. Does nothing without damage."""
        if (damage := self.guard.damage) is None:
            return
        claims = self.guard.claims
        entries = [entry for entry in self.tree.entries() if entry.node not in claims.stale]
        changed = self._changed_bytes(damage)
        wrong = [lost or e.node in changed for e, lost in zip(entries, self.lost_pages(entries), strict=True)]
        for (node, run), is_wrong in zip(entries, self.guard.ranks.highest(wrong), strict=True):
            end = run.start + run.length
            if is_wrong or end > damage.wrong_from.get(run.serial, end):
                claims.stale.update(self.tree.condemn(node))
                damage.found_stale = True
        damage.wrong_from.clear()
        claims.fail_stale_holders()

    def heal(self) -> None:
        """Free the pages that nobody holds and rebuild the free lists, once the failed requests have ended.

        Call this between steps, when every allocated page has been tagged, and repeat until the damage is
        gone.
        """
        guard, claims = self.guard, self.guard.claims
        if (damage := guard.damage) is None:
            return
        guard.settle(everything=True)
        self.quarantine()
        self.tree.sweep()
        claims.stale = set(filter(self.tree.is_condemned, claims.stale))
        if claims.stale or claims.failing or claims.spared:
            return
        serials = [claim_of(request).serial for request in claims.holders.values()]
        nodes = [entry.node for entry in self.tree.entries()]
        for pool in guard.pools:
            pool.heal(serials, nodes)
        if not self._list_fewest():  # on some rank a request has lost a page, which its next gate will find
            return
        self._report(damage, stray=guard.ranks.highest([guard.ledger.take_stray()])[0])
        guard.damage = None

    def _report(self, damage: Damage, stray: int) -> None:
        """Log the fault if it has no incident yet. If it has one, stray frees are only its consequences."""
        incidents = self.guard.incidents
        if not damage.has_incident and incidents.counts.total() == damage.incidents_before:
            kind = "stale_entry" if damage.found_stale else "stray_free" if stray else "lost_pages"
            incidents.report(kind, page=decode_fault(stray)[1] if stray else None)
