"""Runs the gate ahead of each forward, and turns its verdicts into failed requests.

A verdict is settled before anything of its step is sent, inserted or released. Settling only marks
requests; the tree and the free list are left to the healer.
"""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kvguard.errors import UnguardedError
from kvguard.pages import Claim, Ledger, Verdict
from kvguard.pages.ranks import Ranks
from kvguard.sglang.scheduler.healer import Healer
from kvguard.sglang.scheduler.hybrid.second_pool import SecondPool
from kvguard.sglang.scheduler.incidents import Incidents
from kvguard.sglang.scheduler.speculation import take_reservation
from kvguard_kernels.tags import FREE, decode_fault

if TYPE_CHECKING:
    from kvguard.sglang.tree.radix_cache import GuardedRadixCache


@dataclass(slots=True)
class _Step:
    number: int
    reqs: list[Any]
    verdict: Verdict
    starts: Any = None
    """For fused attention: the first position that each request wrote."""


class PageGuard:
    def __init__(
        self,
        ledger: Ledger,
        cache: "GuardedRadixCache",
        incidents: Incidents,
        ranks: Ranks,
        second_pool: SecondPool | None,
    ) -> None:
        self.ledger = ledger
        self.second_pool = second_pool
        self.incidents = incidents
        self.holders: dict[int, Any] = {}
        """The request in each row."""
        self.failing: set[Any] = set()
        """Holders with an incident."""
        self.pages_checked = 0
        self.last_flagged = 0
        """The newest step that ran with fused attention."""
        self.healer = Healer(self, cache, ranks)
        self._cache = cache
        self._ranks = ranks
        self._unwritten: dict[int, Claim] = {}
        self._gated: deque[_Step] = deque()
        self._fused: deque[_Step] = deque()

    def check_batch(self, batch: Any, step: int) -> None:
        """Launch the gate for the batch that is about to run as forward number `step`."""
        mode = batch.forward_mode
        if mode.is_decode() and not batch.spec_algorithm.is_none():
            self.check(batch.reqs, batch.req_pool_indices, *take_reservation(batch), step)
            return
        if mode.is_decode():
            writes = None
        elif mode.is_extend_without_speculative():
            writes = list(zip(batch.prefix_lens, batch.extend_lens, strict=True))
        else:
            raise UnguardedError(f"kvguard cannot check a {mode.name} batch")
        self.check(batch.reqs, batch.req_pool_indices, batch.seq_lens, batch.out_cache_loc, writes, step)
        if self.second_pool is not None:
            self._gated.append(_Step(step, batch.reqs[:], self.second_pool.check(batch, writes)))

    def check(
        self,
        reqs: list[Any],
        rows: torch.Tensor,
        seq_lens: torch.Tensor,
        out_cache_loc: torch.Tensor,
        writes: list[tuple[int, int]] | None,
        step: int,
    ) -> None:
        """The arguments are `Ledger.check`'s. In steady decode this does nothing for any one request."""
        if writes is not None:
            for req in reqs:
                if self.holders.get(req.kv.req_pool_idx) is not req:
                    self._claim(req)
        if self._unwritten:
            self.ledger.write_claims(self._unwritten)
            self._unwritten.clear()
        table = self._cache.req_to_token_pool.req_to_token
        self._gated.append(
            _Step(step, reqs[:], self.ledger.check(table, rows, seq_lens, out_cache_loc, writes))
        )

    def read_flags(self, batch: Any, step: int, forward_stream: torch.cuda.Stream | None) -> None:
        verdict = self.ledger.read_flags(batch.req_pool_indices, forward_stream)
        starts = batch.seq_lens_cpu - 1 if batch.forward_mode.is_decode() else batch.prefix_lens[:]
        self._fused.append(_Step(step, batch.reqs[:], verdict, starts))
        self.last_flagged = step

    def _claim(self, req: Any) -> None:
        self.holders[req.kv.req_pool_idx] = req
        req.kvguard.claim = Claim(req.kvguard.namespace.owner, self.ledger.next_serial())
        self.renew(req)
        if req.kvguard.incident is not None:
            self.failing.add(req)
        elif self._cache.holds_any(req, self.healer.spoiled):
            self.fail_holder(req)

    def renew(self, req: Any) -> None:
        """Bring a claim up to what the request now holds of the tree."""
        admission, adopted = req.kvguard, req.kv.cache_protected_len
        seal = self._cache.tree_core.seal_of(req.last_node, adopted) if adopted else 0
        owner, serial, *_ = admission.claim
        admission.claim = Claim(owner, serial, min(admission.public_len, adopted), adopted, seal)
        self._unwritten[req.kv.req_pool_idx] = admission.claim

    def drop(self, req: Any) -> None:
        del self.holders[req.kv.req_pool_idx]
        self.failing.discard(req)

    def settle(self, through: float = float("inf")) -> None:
        """Read the gate's verdicts. Each is ready before the result of the step ahead of it."""
        while self._gated and self._gated[0].number <= through:
            self._read(self._gated.popleft())

    def settle_result(self, batch: Any) -> None:
        """Read all that bears on the result of `batch`, and quarantine what is spoiled."""
        self.settle_flags(batch.forward_iter)
        if self.healer.suspects:
            self.healer.quarantine()

    def settle_flags(self, through: int) -> None:
        """Read the gate's verdicts and fused attention's. The latter wait for their forward."""
        self.settle(through)
        while self._fused and self._fused[0].number <= through:
            # Waiting for these at a checkpoint would stall the scheduler for a whole forward. So what this
            # step wrote may be in the tree already, and is taken out again before any reader's result leaves.
            step = self._fused.popleft()
            for index in self._read(step):
                self.healer.taint(step.reqs[index].kvguard.claim.serial, int(step.starts[index]))

    def _read(self, step: _Step) -> list[int]:
        """Fail the step's bad requests, on every rank, and return their places in the batch."""
        found, pages = step.verdict.read()
        self.pages_checked += pages
        stray = self.ledger.saw_stray
        if self._ranks.alone and not stray and not np.count_nonzero(found):
            return []
        *faults, anywhere = self._ranks.highest([*found.tolist(), stray])
        bad = [index for index, fault in enumerate(faults) if fault]
        if anywhere or bad:
            self.healer.suspect()
        for index in bad:
            req = step.reqs[index]
            if req.kvguard.incident is None:
                kind, page, position = decode_fault(faults[index])
                incident = self._fail(req, kind.name.lower())
                if found[index] == faults[index]:  # only such a rank's ledger knows the page
                    tenant, owner = req.kvguard.namespace.tenant, self._owner_of(page)
                    known = None if kind in (kind.SEAL, kind.STATE) else position
                    self.incidents.log(incident, kind.name.lower(), tenant, owner, page, known)
        return bad

    def fail_holder(self, req: Any, kind: str = "stale_entry") -> None:
        """Fail a request for what it holds, such as a spoiled node. Every rank must call this alike."""
        incident = self._fail(req, kind)
        if self._ranks.rank == 0:
            self.incidents.log(incident, kind, req.kvguard.namespace.tenant)

    def _fail(self, req: Any, kind: str) -> str:
        incident = req.kvguard.incident = self.incidents.open(kind)
        req.skip_radix_cache_insert = True
        if req.kv.holds_kv:
            self.failing.add(req)
        return incident

    def _owner_of(self, page: int | None) -> str | None:
        """Name the tenant whose tag a page carries. The tag itself is a secret."""
        if page is None:
            return None
        owner = self.ledger.owner_of(page)
        if owner == FREE:
            return "kvguard/free"
        namespaces = [req.kvguard.namespace for req in self.holders.values()]
        namespaces += [origin.namespace for origin in self._cache.tree_core.origins.values()]
        return next((n.tenant for n in namespaces if n.owner == owner), "kvguard/unknown")
