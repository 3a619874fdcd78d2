"""The one protocol for every move of KV: check the source, tag the destination, copy, confirm.

Copied bytes get the tag of wherever they land, so no later check could tell that they were the wrong ones. A
copy may therefore be used only once it is confirmed. No tag is given out twice, so a source that still has
the right tags after the copy had them throughout. The engine moves the bytes, and calls the other steps
before and after that.

A check is launched first and finished later, so that the engine need not wait for the device in between.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch

from kvguard.pages.engine import Entry, Request, Step
from kvguard.pages.guard import PageGuard
from kvguard.pages.pool import Pool
from kvguard.pages.recovery import Healer
from kvguard.pages.streams import Readback

T = TypeVar("T", contravariant=True)


class End(Protocol[T]):
    """Where a copy reads or writes. `what` names the KV that is moved."""

    def take(self, what: T, slots: torch.Tensor) -> None:
        """Mark `slots`, which the copy is about to fill, as `what`'s."""

    def launch(self, what: T) -> Callable[[T], Sequence[int]]:
        """Queue the device's part of a check, without waiting, and return the function that finishes it.

        That takes `what` as it is by then, and returns the faults that this rank has found, with 0 for none.
        Their number is the same on every rank.
        """

    def contain(self, what: T, faults: Sequence[int]) -> bool:
        """Act on the faults that the ranks have agreed on, and return whether `what` may still be used."""


class Check(Generic[T]):
    """A launched check of some of a copy's ends."""

    def __init__(self, guard: PageGuard | None, what: T, *ends: End[T] | None) -> None:
        self._guard = guard
        self._launched = [(end, end.launch(what)) for end in ends if end is not None]
        self._number = 0 if guard is None else guard.last_step + 1

    def is_due(self) -> bool:
        """Say whether `finish` would not wait for the newest forward. All ranks say the same."""
        return self._guard is None or self._guard.is_due(self._number)

    def is_clean(self, what: T) -> bool:
        """Wait for this rank's findings, and act on none of them."""
        return not any(any(faults(what)) for _, faults in self._launched)

    def finish(self, what: T) -> bool:
        """Agree on the faults, contain them, and return whether `what` may be used."""
        if self._guard is None:
            return True
        found = [(end, faults(what)) for end, faults in self._launched]
        agreed = iter(self._guard.ranks.highest([fault for _, faults in found for fault in faults]))
        self._guard.settle_through(self._number)
        usable = [end.contain(what, list(itertools.islice(agreed, len(faults)))) for end, faults in found]
        return all(usable)


class Copy(Generic[T]):
    """One way in which KV moves. An end is None where it has no tags, or where pages are not checked."""

    def __init__(self, guard: PageGuard | None, source: End[T] | None, destination: End[T] | None) -> None:
        self._guard = guard
        self._source = source
        self._destination = destination

    def check_source(self, what: T) -> Check[T]:
        return Check(self._guard, what, self._source)

    def take(self, what: T, slots: torch.Tensor) -> None:
        if self._destination is not None:
            self._destination.take(what, slots)

    def confirm(self, what: T) -> Check[T]:
        """Call when the copy is complete. Finish the check before anything reads it or frees its source."""
        return Check(self._guard, what, self._destination, self._source)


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
        self._guard.check(self._step(what, slots, (0, what.length)))

    def launch(self, what: Row) -> Callable[[Row], Sequence[int]]:
        """The guard fails the request even if the check is never finished. Any thread may read its faults."""
        no_slots = self._guard.ledger.tags.new_zeros(1)
        found_fault = self._guard.check_for_copy(self._step(what, no_slots, (what.length, 0)))
        return lambda _: [found_fault()]

    def contain(self, what: Row, faults: Sequence[int]) -> bool:
        return what.request.incident is None

    def _step(self, what: Row, slots: torch.Tensor, write: tuple[int, int]) -> Step:
        rows, lengths = self._guard.ledger.upload([[what.request.row], [what.length]])
        return Step(self._guard.last_step + 1, [what.request], rows, lengths, slots, [write], what, True)


class DeviceNodes:
    """Tree nodes on the device, as an end. Requests may be reading them, so a fault means quarantine.

    It checks every pool, and takes pages in the one at place `into`.
    """

    def __init__(self, healer: Healer, into: int = 0) -> None:
        self._healer = healer
        self._into = into

    def take(self, what: Sequence[Entry], slots: torch.Tensor) -> None:
        """Tag the nodes' new pages. If one is already in use, the copy goes to page 0 instead.

        The node still names the page that is in use, so the gate fails any request that reads it.
        """
        _take(self._healer.guard.pools[self._into], what, slots)

    def launch(self, what: Sequence[Entry]) -> Callable[[Sequence[Entry]], Sequence[int]]:
        guard = self._healer.guard
        wrong = [Readback(pool.wrong_slots(what)) for pool in guard.pools]
        if guard.byte_check is not None:
            slots = [slots for entry in what if (slots := guard.pools[0].slots_of(entry.node)) is not None]
            wrong += [guard.byte_check.differences(torch.cat(slots))] if slots else []
        return lambda _: [any(words.read().any() for words in wrong)]

    def contain(self, what: Sequence[Entry], faults: Sequence[int]) -> bool:
        if any(faults):
            self._healer.guard.suspect().changed_above.update(entry.node for entry in what)
        self._healer.quarantine()
        return not any(self._healer.tree.is_condemned(entry.node) for entry in what)


class HostNodes:
    """Tree nodes on the host, as an end. No forward reads there, so a fault condemns only the nodes.

    It checks all of `pools`, and takes pages in the one at place `into`.
    """

    def __init__(self, healer: Healer, pools: Sequence[Pool], into: int = 0) -> None:
        self._tree = healer.tree
        self._incidents = healer.guard.incidents
        self._pools = pools
        self._into = into

    def take(self, what: Sequence[Entry], slots: torch.Tensor) -> None:
        _take(self._pools[self._into], what, slots)

    def launch(self, what: Sequence[Entry]) -> Callable[[Sequence[Entry]], Sequence[int]]:
        """The host's tags can be read at once, so all is left for later, when a node may have been split."""
        return self._faults

    def _faults(self, what: Sequence[Entry]) -> list[int]:
        stray = max(pool.take_stray() for pool in self._pools)
        return [stray, *(not all(held) for held in zip(*(p.holds(what) for p in self._pools), strict=True))]

    def contain(self, what: Sequence[Entry], faults: Sequence[int]) -> bool:
        stray, *lost = faults
        for entry, is_lost in zip(what, lost, strict=True):
            if is_lost and not self._tree.is_condemned(entry.node):
                self._tree.condemn(entry.node)
                self._incidents.report("stale_entry", self._tree.tenant_of(entry.node))
        if stray:
            self._incidents.report("stray_free")
        return not any(self._tree.is_condemned(entry.node) for entry in what)


def _take(pool: Pool, entries: Sequence[Entry], slots: torch.Tensor) -> None:
    runs = [pool.run_of(entry) for entry in entries]
    for run, part in zip(runs, torch.split(slots, [run.length for run in runs]), strict=True):
        pool.take(part, run)
