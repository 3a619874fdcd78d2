"""Checks every pool ahead of each forward, and turns the verdicts into failed requests.

The engine settles a step, that is, reads its verdicts, before anything of that step is sent, cached or freed.
Settling only marks the failed requests and records that there is damage. Repairing the tree and the free
lists is left to `recovery`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from kvguard.pages.claims import Claims, claim_of
from kvguard.pages.engine import Namespace, Request, Step
from kvguard.pages.incidents import Incidents
from kvguard.pages.ledger import Ledger
from kvguard.pages.pool import DevicePool
from kvguard.pages.ranks import Ranks
from kvguard.pages.verdict import Verdict
from kvguard_kernels.tags import FREE, decode_fault


@dataclass(slots=True)
class Damage:
    """What is known of the faults that have not been healed yet."""

    incidents_before: int
    wrong_from: dict[int, int] = field(default_factory=dict)
    """For each serial, the position from which its KV was computed wrongly, though its tags are right."""
    found_stale: bool = False


class _Pending(NamedTuple):
    step: int
    requests: list[Request]
    verdict: Verdict
    starts: Sequence[int] | torch.Tensor = ()


class PageGuard:
    def __init__(
        self, ledger: Ledger, incidents: Incidents, ranks: Ranks, cached: Callable[[], Iterable[Namespace]]
    ) -> None:
        """`ledger` belongs to the pool whose slots the rows hold. `cached` lists the tree's namespaces."""
        self.ledger = ledger
        self.incidents = incidents
        self.ranks = ranks
        self.claims = Claims(ledger, incidents)
        self.pools: list[DevicePool] = []
        """The pools on the device. The first is the one that rows point into. The rest rely on its check."""
        self.damage: Damage | None = None
        self.pages_checked = 0
        self.last_step = 0
        self.last_flagged = 0
        """The newest step that ran with fused attention."""
        self._cached = cached
        self._gated: deque[_Pending] = deque()
        self._flagged: deque[_Pending] = deque()

    def check(self, step: Step) -> None:
        """Launch each pool's check. The step's requests must have been admitted. Never waits."""
        self.claims.write()
        self.last_step = step.number
        for pool in self.pools:
            self._gated.append(_Pending(step.number, step.requests, pool.check(step)))

    def read_flags(
        self, step: Step, starts: Sequence[int] | torch.Tensor, stream: torch.cuda.Stream | None
    ) -> None:
        """Queue the reading of fused attention's flags. `starts` are the first positions written."""
        verdict = self.ledger.read_flags(step.rows, stream)
        self._flagged.append(_Pending(step.number, step.requests, verdict, starts))
        self.last_flagged = step.number

    def settle(self, through: float = math.inf) -> None:
        """Read the pools' verdicts, up to the step `through`.

        A check does not queue behind the running forward, so its verdict is ready even before the previous
        step's result.
        """
        while self._gated and self._gated[0].step <= through:
            self._read(self._gated.popleft())

    def settle_forwards(self, through: int) -> None:
        """Read fused attention's verdicts too, which are ready only when their forward is.

        Waiting for those before each insert would stall the scheduler for a whole forward. So the KV of a
        step in which attention found a fault may be in the tree already. It is noted in `wrong_from`, and
        quarantine takes it out before any request that has read it gets a result.
        """
        self.settle(through)
        while self._flagged and self._flagged[0].step <= through:
            pending = self._flagged.popleft()
            for index in self._read(pending):
                wrong_from, serial = self.suspect().wrong_from, claim_of(pending.requests[index]).serial
                start = int(pending.starts[index])
                wrong_from[serial] = min(start, wrong_from.get(serial, start))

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

    def _read(self, pending: _Pending) -> list[int]:
        """Fail the step's bad requests, on every rank, and return their places in the batch."""
        found, pages = pending.verdict.read()
        self.pages_checked += pages
        stray = self.ledger.saw_stray
        if self.ranks.alone and not stray and not np.count_nonzero(found):
            return []
        *faults, anywhere = self.ranks.highest([*found.tolist(), stray])
        bad = [index for index, fault in enumerate(faults) if fault]
        if anywhere or bad:
            self.suspect()
        for index in bad:
            if (request := pending.requests[index]).incident is None:
                self._fail(request, faults[index], seen_here=found[index] == faults[index])
        return bad

    def _fail(self, request: Request, fault: int, seen_here: bool) -> None:
        kind, page, position = decode_fault(fault)
        incident = self.incidents.open(kind.name.lower())
        self.claims.set_incident(request, incident)
        if seen_here:  # only the rank that saw the fault can look the page up
            tenant, owner = request.namespace.tenant, self._owner_of(page)
            known = None if kind in (kind.SEAL, kind.STATE) else position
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
