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
        """With nothing running, every page is free or cached. SGLang would stop the server if not."""
        guard = self.guard
        sound = all(pool.adds_up() for pool in guard.pools) and not guard.ledger.saw_stray
        if guard.ranks.highest([not sound])[0]:
            guard.suspect()

    def lost_pages(self, entries: Sequence[Entry]) -> list[bool]:
        """Say of each node whether, on this rank, some pool has given one of its pages away."""
        return [not all(held) for held in zip(*(p.holds(entries) for p in self.guard.pools), strict=True)]

    def quarantine(self) -> None:
        """Does nothing unless there is damage."""
        if (damage := self.guard.damage) is None:
            return
        claims = self.guard.claims
        entries = [entry for entry in self.tree.entries() if entry.node not in claims.stale]
        for (node, run), lost in zip(
            entries, self.guard.ranks.highest(self.lost_pages(entries)), strict=True
        ):
            end = run.start + run.length
            if lost or end > damage.wrong_from.get(run.serial, end):
                claims.stale.update(self.tree.condemn(node))
                damage.found_stale = True
        damage.wrong_from.clear()
        claims.fail_stale_holders()

    def heal(self) -> None:
        """Call between steps, when every allocated page has been checked, until the damage is gone."""
        guard, claims = self.guard, self.guard.claims
        if (damage := guard.damage) is None:
            return
        guard.settle()
        self.quarantine()
        self.tree.sweep()
        claims.stale = set(filter(self.tree.is_condemned, claims.stale))
        if claims.stale or claims.failing:
            return
        serials = [claim_of(request).serial for request in claims.holders.values()]
        nodes = [entry.node for entry in self.tree.entries()]
        for pool in guard.pools:
            pool.heal(serials, nodes)
        self._report(damage, stray=guard.ranks.highest([guard.ledger.take_stray()])[0])
        guard.damage = None

    def _report(self, damage: Damage, stray: int) -> None:
        """Log a fault that ended no request. Stray frees that follow from a logged one are not news."""
        incidents = self.guard.incidents
        if incidents.counts.total() == damage.incidents_before:
            kind = "stale_entry" if damage.found_stale else "stray_free" if stray else "lost_pages"
            incidents.report(kind, page=decode_fault(stray)[1] if stray else None)
