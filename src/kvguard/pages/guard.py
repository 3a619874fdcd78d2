"""Checks every pool ahead of each forward, and turns the verdicts into failed requests.

The engine settles a step, that is, reads its verdicts, before anything of that step is sent, cached or freed.
Settling only marks the failed requests and records that there is damage. Repairing the tree and the free
lists is left to `recovery`.

The scheduler prepares the next step while a forward runs, so it must never wait for the newest forward.
Whatever is queued on the device after that forward's launch is therefore read one step later: see `is_due`.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kvguard.pages.byte_check import ByteCheck, Comparison
from kvguard.pages.claims import Claims, claim_of
from kvguard.pages.engine import Namespace, Request, Step
from kvguard.pages.incidents import Incidents
from kvguard.pages.ledger import Ledger
from kvguard.pages.pool import DevicePool
from kvguard.pages.ranks import Ranks
from kvguard.pages.streams import Readback
from kvguard.pages.verdict import Faults, Verdict
from kvguard_kernels.tags import FREE, Kind, decode_fault


@dataclass(slots=True)
class Damage:
    """What is known of the faults that have not been healed yet."""

    incidents_before: int
    wrong_from: dict[int, int] = field(default_factory=dict)
    """For each serial, the position from which its KV was computed wrongly, though its tags are right."""
    changed_above: set[int] = field(default_factory=set)
    """Nodes on whose path some page's bytes have changed."""
    found_stale: bool = False
    has_incident: bool = False
    """Whether a failed request explains it. A forward's flags can arrive after their request was healed."""


@dataclass(slots=True)
class _Gated:
    """The checks ahead of a forward."""

    step: int
    requests: list[Request]
    verdict: Verdict | Comparison
    nodes: Sequence[int | None] = ()
    """With a comparison: the node that each request held."""
    holds_back: bool = True
    """Whether the requests' pages may be cached or freed only once this is settled."""
    agreement: "Agreement | None" = None


@dataclass(slots=True)
class _Forward:
    """The checks within and after a forward."""

    step: Step
    comparison: Comparison | None
    nodes: Sequence[int | None]
    flags: Readback | None = None


Agreement = tuple[Faults, Callable[[], list[int]] | None]
"""This rank's faults, and what waits for all ranks'. That is None if no rank can have found anything."""


class PageGuard:
    def __init__(
        self,
        ledger: Ledger,
        incidents: Incidents,
        ranks: Ranks,
        cached: Callable[[], Iterable[Namespace]],
        byte_check: ByteCheck | None = None,
    ) -> None:
        """`ledger` belongs to the pool whose slots the rows hold. `cached` lists the tree's namespaces."""
        self.ledger = ledger
        self.incidents = incidents
        self.ranks = ranks
        self.byte_check = byte_check
        self.claims = Claims(ledger, incidents, byte_check)
        self.pools: list[DevicePool] = []
        """The pools on the device. The first is the one that rows point into. The rest rely on its check."""
        self.damage: Damage | None = None
        self.pages_checked = 0
        self.last_step = 0
        """The newest forward that has been launched."""
        self.last_flagged = 0
        """The newest forward with a verdict that is ready only after it."""
        self._last_result = 0
        self._cached = cached
        self._gated: deque[_Gated] = deque()
        self._forwards: deque[_Forward] = deque()

    def enforce(self, on: bool) -> None:
        """Choose between ending a request that fails a check, and only reporting it. Call between steps."""
        if on != self.incidents.enforced:
            self.settle(everything=True)  # under the rule by which those checks were launched
            self.incidents.enforced = on
            self.claims.failing |= self.claims.spared
            self.claims.spared.clear()

    def check(self, step: Step) -> Verdict:
        """Launch each pool's check, and one copy of their report. The requests must have been admitted.

        A check between forwards takes the number of the next one.
        """
        if self.claims.unwritten:
            self._copy_flags()  # a new claim clears its row's flag
            self.claims.write()
        unflagged = self._unflagged()
        splits = [pool.splits(len(step.requests)) for pool in self.pools]
        report = self.ledger.new_report(len(step.requests), sum(splits))
        spans = None if step.writes is None else self.ledger.spans(step.writes)
        snapshots = () if self.incidents.enforced else [pool.snapshot(step) for pool in self.pools]
        parts = [report] if len(splits) == 1 else report.split_with_sizes(splits, 1)
        for pool, out in zip(self.pools, parts, strict=True):
            pool.check(step, spans, out)
        for restore in snapshots:
            restore()
        if unflagged is None:
            verdict = Verdict(Readback(report))
        else:  # the last forward's flags come back in the same copy
            unflagged.flags, verdict = self.ledger.read_flags_and(report)
        self._gated.append(_Gated(step.number, step.requests, verdict))
        return verdict

    def check_for_copy(self, step: Step) -> Callable[[], bool]:
        """Check rows that no forward is writing, and the bytes that they have adopted. Never waits.

        Returns a function, for any thread, that waits and says whether this rank found a fault. The verdicts
        are also settled like any other.
        """
        verdicts: list[Verdict | Comparison] = [self.check(step)]
        self._gated[-1].holds_back = False  # what these requests have computed was checked before
        if comparison := self.byte_check and self.byte_check.compare(step.requests):
            verdicts.append(comparison)
            nodes = [self.claims.node_of(request) for request in step.requests]
            self._gated.append(_Gated(step.number, step.requests, comparison, nodes))
        return lambda: any(verdict.read()[0].any() for verdict in verdicts)

    def launched(self, step: Step, stream: torch.cuda.Stream | None) -> None:
        """Call once a checked forward has been launched on `stream`."""
        self.last_step = step.number
        if self.ledger.fused and stream is not None:
            # Every layer reads tags and claims, and raises flags. Nothing may touch those until it is done.
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        while self.byte_check and self.byte_check.arriving and step.writes is not None:
            self.byte_check.arriving.pop(0)()
        comparison = self.byte_check and self.byte_check.compare(step.requests)
        if self.ledger.fused or comparison:
            nodes = list(map(self.claims.node_of, step.requests)) if comparison else []
            self._forwards.append(_Forward(step, comparison or None, nodes))
            self.last_flagged = step.number
        if not self.ranks.alone:
            # The gate's verdict is ready before the forward begins, so the ranks agree while that runs.
            for gated in self._gated:
                gated.agreement = gated.agreement or self._propose(self._read(gated))

    def is_due(self, number: int) -> bool:
        """Say whether work that was queued ahead of this forward can be waited for. All ranks say the same.

        It can once that forward is launched, or if the engine has already waited for the one before.
        """
        return number <= self.last_step + (self._last_result >= self.last_step)

    def settle(self, *requests: Request, everything: bool = False) -> None:
        """Read the gate's verdicts that are due, and those that hold these requests back."""
        gated = self._gated
        while gated and (
            everything
            or self.is_due(gated[0].step)
            or any(other.holds_back and request in other.requests for other in gated for request in requests)
        ):
            self._settle_next()

    def settle_through(self, number: int) -> None:
        """Read the verdicts of the checks that were queued ahead of this forward, due or not."""
        while self._gated and self._gated[0].step <= number:
            self._settle_next()

    def settle_result(self, step: int) -> None:
        """Read all verdicts on a forward that is done, or that the engine is about to wait for.

        Fused attention's flags and the checksums are ready only now. Waiting for those before an insert would
        stall the scheduler. So what a step wrote may be in the tree when it fails, and is taken out again
        before any reader's result leaves.
        """
        self._last_result = max(self._last_result, step)
        self.settle_through(step)
        while self._forwards and self._forwards[0].step.number <= step:
            if len(self._forwards) == 1:
                self._copy_flags()
            self._settle_forward(self._forwards.popleft())

    def suspect(self) -> Damage:
        """Note that some rank has seen a fault. All ranks must call this at the same point."""
        if self.damage is None:
            self.damage = Damage(self.incidents.counts.total())
        return self.damage

    def free_failed(self, request: Request, adopted_len: int) -> None:
        """Free a failed request's own pages, found by their tags. Its row may name anyone's pages."""
        serial = claim_of(request).serial
        for pool in self.pools:
            pages = pool.own_pages(serial, adopted_len)
            # All ranks must have the same number of free pages, so each frees only as many as the rank that
            # found fewest. Healing frees the rest.
            fewest = -self.ranks.highest([-len(pages)])[0]
            pool.free(pages[:fewest], serial)

    def _unflagged(self) -> _Forward | None:
        """Return the forward whose flags have not been copied yet. Only the newest can be that."""
        newest = self._forwards[-1] if self._forwards and self.ledger.fused else None
        return newest if newest is not None and newest.flags is None else None

    def _copy_flags(self) -> None:
        if (forward := self._unflagged()) is not None:
            forward.flags = Readback(self.ledger.flags)

    def _read(self, gated: _Gated) -> Faults:
        found, pages = gated.verdict.read()
        self.pages_checked += pages
        return found

    def _settle_next(self) -> None:
        gated = self._gated.popleft()
        self._conclude(gated.requests, gated.nodes, gated.agreement or self._propose(self._read(gated)))

    def _settle_forward(self, forward: _Forward) -> None:
        requests = forward.step.requests
        found = forward.comparison.read()[0] if forward.comparison else np.zeros(len(requests), np.int64)
        if forward.flags is not None and np.count_nonzero(flags := forward.flags.read()):
            found = np.maximum(found, flags[[request.row for request in requests]])
        for index in self._conclude(requests, forward.nodes, self._propose(found)):
            wrong_from, start = self.suspect().wrong_from, forward.step.start_of(index)
            serial = claim_of(requests[index]).serial
            wrong_from[serial] = min(start, wrong_from.get(serial, start))

    def _propose(self, found: Faults) -> Agreement:
        stray = self.ledger.saw_stray
        if self.ranks.alone and not stray and not np.count_nonzero(found):
            return found, None
        return found, self.ranks.start([*found.tolist(), stray])

    def _conclude(
        self, requests: list[Request], nodes: Sequence[int | None], agreement: Agreement
    ) -> list[int]:
        """Fail the bad requests, on every rank, and return their places in the batch."""
        found, wait = agreement
        if wait is None:
            return []
        *faults, stray = wait()
        bad = list(itertools.compress(range(len(faults)), faults))
        if stray or bad:
            self.suspect().has_incident |= bool(bad)
        for index in bad:
            if nodes and (node := nodes[index]) is not None:
                self.suspect().changed_above.add(node)
            if (request := requests[index]).incident is None:
                self._fail(request, faults[index], seen_here=found[index] == faults[index])
        return bad

    def _fail(self, request: Request, fault: int, seen_here: bool) -> None:
        kind, page, position = decode_fault(fault)
        incident = self.incidents.open(kind.name.lower())
        self.claims.set_incident(request, incident)
        if seen_here:  # only the rank that saw the fault can look the page up
            tenant, owner = request.namespace.tenant, self._owner_of(page)
            known = None if kind in (Kind.SEAL, Kind.STATE) else position
            self.incidents.log(incident, kind.name.lower(), tenant, owner, page, known)

    def _owner_of(self, page: int | None) -> str | None:
        """Name the tenant whose tag a page carries. The tag itself is a secret."""
        if page is None:
            return None
        owner = self.ledger.owner_of(page)
        if owner == FREE:
            return "kvguard/free"
        namespaces = [*(request.namespace for request in self.claims.holders.values()), *self._cached()]
        return next((n.tenant for n in namespaces if n.owner == owner), "kvguard/unknown")
