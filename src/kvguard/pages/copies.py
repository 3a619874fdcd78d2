"""The one protocol for every move of KV: check the source, tag the destination, copy, confirm.

Copied bytes get the tag of wherever they land, so no later check could tell that they were the wrong ones. A
copy may therefore be used only once it is confirmed. No tag is given out twice, so a source that still has
the right tags after the copy had them throughout. The engine moves the bytes, and calls the other steps
before and after that.
"""

import itertools
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import torch

from kvguard.pages.engine import Entry, Request, Step
from kvguard.pages.guard import PageGuard
from kvguard.pages.pool import Pool
from kvguard.pages.ranks import Ranks
from kvguard.pages.recovery import Healer

T = TypeVar("T", contravariant=True)


class End(Protocol[T]):
    """Where a copy reads or writes. `what` names the KV that is moved."""

    def take(self, what: T, slots: torch.Tensor) -> None:
        """Mark `slots`, which the copy is about to fill, as `what`'s."""

    def faults(self, what: T) -> Sequence[int]:
        """Return the faults that this rank finds, with 0 for none. The length is the same on every rank."""

    def contain(self, what: T, faults: Sequence[int]) -> bool:
        """Act on the faults that the ranks have agreed on, and return whether `what` may still be used."""


class Copy(Generic[T]):
    """One way in which KV moves. An end is None where it has no tags, or where pages are not checked."""

    def __init__(self, ranks: Ranks, source: End[T] | None, destination: End[T] | None) -> None:
        self._ranks = ranks
        self._source = source
        self._destination = destination

    def check_source(self, what: T) -> bool:
        return self._check(what, self._source)

    def take(self, what: T, slots: torch.Tensor) -> None:
        if self._destination is not None:
            self._destination.take(what, slots)

    def confirm(self, what: T) -> bool:
        """Call when the copy is complete, before anything reads it or frees its source."""
        return self._check(what, self._destination, self._source)

    def _check(self, what: T, *ends: End[T] | None) -> bool:
        found = [(end, end.faults(what)) for end in ends if end is not None]
        agreed = iter(self._ranks.highest([fault for _, faults in found for fault in faults]))
        usable = [end.contain(what, list(itertools.islice(agreed, len(faults)))) for end, faults in found]
        return all(usable)


class Row(Protocol):
    """The first `length` tokens of a request's row, at a time when no forward is writing them."""

    @property
    def request(self) -> Request: ...

    @property
    def length(self) -> int: ...


class Rows:
    """A request's row, as an end. It is checked as it is for a forward, and a fault ends the request."""

    def __init__(self, guard: PageGuard) -> None:
        self._guard = guard

    def take(self, what: Row, slots: torch.Tensor) -> None:
        """Tag the row's new pages. The verdict can be read later.

        The gate points each bad slot at page 0, so the row is safe to hand to the copy's writer at once.
        """
        self._check(what, slots, (0, what.length))

    def faults(self, what: Row) -> Sequence[int]:
        self._check(what, self._guard.ledger.tags.new_zeros(1), (what.length, 0))
        self._guard.settle(what.request)  # in which the ranks agree
        return ()

    def contain(self, what: Row, faults: Sequence[int]) -> bool:
        return what.request.incident is None

    def _check(self, what: Row, slots: torch.Tensor, write: tuple[int, int]) -> None:
        tags = self._guard.ledger.tags
        rows, lengths = tags.new_full((1,), what.request.row), tags.new_full((1,), what.length)
        self._guard.check(Step(self._guard.last_step + 1, [what.request], rows, lengths, slots, [write]))


class DeviceNodes:
    """Tree nodes on the device, as an end. Requests may be reading them, so a fault means quarantine."""

    def __init__(self, healer: Healer) -> None:
        self._healer = healer

    def take(self, what: Sequence[Entry], slots: torch.Tensor) -> None:
        """Tag the nodes' new pages. If one is already in use, the copy goes to page 0 instead.

        The node still names the page that is in use, so the gate fails any request that reads it.
        """
        for entry, part in zip(what, torch.split(slots, [entry.run.length for entry in what]), strict=True):
            for pool in self._healer.guard.pools:
                pool.take(part, entry.run)

    def faults(self, what: Sequence[Entry]) -> Sequence[int]:
        return [any(self._healer.lost_pages(what))]

    def contain(self, what: Sequence[Entry], faults: Sequence[int]) -> bool:
        if any(faults):
            self._healer.guard.suspect()
        self._healer.quarantine()
        return not any(self._healer.tree.is_condemned(entry.node) for entry in what)


class HostNodes:
    """Tree nodes on the host, as an end. No forward reads there, so a fault condemns only the nodes."""

    def __init__(self, healer: Healer, pool: Pool) -> None:
        self._tree = healer.tree
        self._incidents = healer.guard.incidents
        self._pool = pool

    def take(self, what: Sequence[Entry], slots: torch.Tensor) -> None:
        for entry, part in zip(what, torch.split(slots, [entry.run.length for entry in what]), strict=True):
            self._pool.take(part, entry.run)

    def faults(self, what: Sequence[Entry]) -> Sequence[int]:
        return [self._pool.take_stray(), *(not held for held in self._pool.holds(what))]

    def contain(self, what: Sequence[Entry], faults: Sequence[int]) -> bool:
        stray, *lost = faults
        for entry, is_lost in zip(what, lost, strict=True):
            if is_lost and not self._tree.is_condemned(entry.node):
                self._tree.condemn(entry.node)
                self._incidents.report("stale_entry", self._tree.tenant_of(entry.node))
        if stray:
            self._incidents.report("stray_free")
        return not any(self._tree.is_condemned(entry.node) for entry in what)
