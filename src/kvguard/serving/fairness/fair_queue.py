"""Fair service (G12): whose request is admitted next, and whose gives way.

Each tenant has a counter of the tokens served to it, divided by its weight. Decisions depend on lengths,
counts and order alone: never on tokens' values, a clock or a set's order. So ranks decide alike.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvguard.serving.fairness.quotas import Quota

LOOKAHEAD = 256
"""How many of a request's new tokens count in advance. Most requests end long before their limit."""
CONTEXT_PER_TOKEN = 1024
"""A decode step costs one token, and one more for this much context."""
PATIENCE_STEPS = 16
"""The least steps that a request waits for room before it is overdue, and may displace smaller tenants."""
HORIZON = 256
"""The most requests that one pass orders, so that a long queue does not slow each step."""
SPARE = 16
"""How many more requests it orders than there are free slots, since the engine skips unready ones."""
MAX_IDLE_TENANTS = 1024


class Job(NamedTuple):
    """What fair service may know of a request."""

    request: Any
    """The engine's own object, which is only handed back."""
    tenant: str
    quota: Quota
    tokens: int
    """The prompt, and the output so far."""
    to_come: int
    """What is left of `max_new_tokens`."""
    reserved: float = 0
    """Room that the engine keeps free for its output."""
    may_retract: bool = False

    @property
    def demand(self) -> int:
        """The tokens that count against its tenant as soon as it is ordered."""
        return self.tokens + min(self.to_come, LOOKAHEAD)


class Capacity(NamedTuple):
    tokens: int
    requests: int

    def part(self, tokens: float, requests: int, quota: Quota) -> float:
        """Return the fraction of the pool or of the request slots, whichever is larger, over the weight."""
        return max(tokens / self.tokens, requests / self.requests) / quota.weight


@dataclass(slots=True)
class _Holding:
    """One tenant's running requests."""

    jobs: list[Job] = field(default_factory=list)
    tokens: float = 0
    committed: int = 0
    """What `max_running_tokens` limits."""
    ahead: float = 0
    """Service that is granted but not yet counted, by weight."""

    def add(self, job: Job) -> None:
        self.jobs.append(job)
        self.tokens += job.tokens + job.reserved
        self.committed += job.tokens + job.to_come
        self.ahead += (job.demand - job.tokens) / job.quota.weight

    def allows(self, job: Job) -> bool:
        """A request that is over the limit by itself runs alone."""
        limit = job.quota.max_running_tokens
        return limit is None or not self.jobs or self.committed + job.tokens + job.to_come <= limit

    def part_with(self, job: Job, capacity: Capacity) -> float:
        return capacity.part(self.tokens + job.demand, len(self.jobs) + 1, job.quota)


class _Holdings(dict[str, _Holding]):
    def __init__(self, running: Iterable[Job]) -> None:
        for job in running:
            self[job.tenant].add(job)

    def __missing__(self, tenant: str) -> _Holding:
        return self.setdefault(tenant, _Holding())


class FairQueue:
    def __init__(self) -> None:
        self.served: dict[str, float] = {}
        self._floor = 0.0
        """The counter of the least served tenant that waits. Whoever starts to wait is raised to it."""
        self._waiting: dict[str, None] = {}
        """In the order in which they began to wait, which settles ties."""
        self._unfit_since: dict[str, tuple[int, float]] = {}
        """`_steps` and `_work` at the time when a tenant's next request first found no room."""
        self._steps = 0
        self._work = 0.0

    def charge(self, costs: Iterable[tuple[str, Quota, float]]) -> None:
        """Count one step's service, in tokens."""
        self._steps += 1
        for tenant, quota, tokens in costs:
            self.served[tenant] = self.counter(tenant) + tokens / quota.weight
            self._work += tokens

    def counter(self, tenant: str) -> float:
        return self.served.get(tenant, self._floor)

    def admitted(self, tenant: str) -> None:
        self._unfit_since.pop(tenant, None)

    def found_no_room(self, tenant: str) -> None:
        self._unfit_since.setdefault(tenant, (self._steps, self._work))

    def order(
        self, waiting: Iterable[Iterable[Job]], running: Iterable[Job], capacity: Capacity
    ) -> list[Job]:
        """Return the requests that may be admitted now, first to last. `waiting` has one line a tenant."""
        holdings = _Holdings(running)
        lines = {}
        for line in map(iter, waiting):
            if (job := next(line, None)) and holdings[job.tenant].allows(job):
                lines[job.tenant] = job, line
        self._note_waiting(lines, holdings)
        heap = sorted(
            (self.served[tenant] + holdings[tenant].ahead, at, lines[tenant][0])
            for at, tenant in enumerate(self._waiting)
        )
        first = self._first([entry[-1] for entry in heap], holdings, capacity)
        ordered: list[Job] = []
        free = max(capacity.requests - sum(len(holding.jobs) for holding in holdings.values()), 0)
        while heap and len(ordered) < min(free + SPARE, HORIZON):
            turn, at, job = heapq.heappop(heap) if ordered else heap.pop(first)
            ordered.append(job)
            holding = holdings[job.tenant]
            holding.add(job)
            if (following := next(lines[job.tenant][1], None)) and holding.allows(following):
                turn += job.demand / job.quota.weight
                heapq.heappush(heap, (turn, at, following))
        return ordered

    def _note_waiting(self, tenants: Iterable[str], holdings: _Holdings) -> None:
        """A tenant banks no credit while it is idle, or held back by its own limit."""
        waiting = dict.fromkeys(tenants)
        still = [self.served[tenant] for tenant in waiting if tenant in self._waiting]
        self._floor = max(self._floor, min(still, default=0))
        self._waiting = {tenant: None for tenant in self._waiting if tenant in waiting} | waiting
        self._unfit_since = {t: since for t, since in self._unfit_since.items() if t in waiting}
        for tenant, holding in holdings.items():
            # A tenant with nothing waiting may stay below the floor by the length of its running requests.
            # So a large request that waited for its turn is not at once the first to give way.
            lag = 0 if tenant in waiting else sum(job.tokens / job.quota.weight for job in holding.jobs)
            self.served[tenant] = max(self.counter(tenant), self._floor - lag)
        if len(self.served) > len(holdings) + MAX_IDLE_TENANTS:
            idle = sorted((t for t in self.served if t not in holdings), key=self.served.__getitem__)
            for tenant in idle[: -MAX_IDLE_TENANTS // 2]:
                del self.served[tenant]

    def _first(self, heads: Sequence[Job], holdings: _Holdings, capacity: Capacity) -> int:
        """Return the index in `heads` of the request that goes first.

        That is usually 0. But a request that found no room is passed by one whose tenant would hold half as
        much or less, until it is overdue.
        """
        first, bar = 0, math.inf
        for at, job in enumerate(heads):
            if (part := holdings[job.tenant].part_with(job, capacity)) <= bar:
                first, bar = at, part / 2
                if job.tenant not in self._unfit_since or self._holds_the_line(job, holdings, capacity):
                    break
        return first

    def _holds_the_line(self, job: Job, holdings: _Holdings, capacity: Capacity) -> bool:
        """Whether nobody may pass it: it is overdue, and fits beside the tenants that it cannot displace."""
        if not self._is_overdue(job, holdings):
            return False
        staying = sum(h.tokens for t, h in holdings.items() if self.counter(t) <= self.counter(job.tenant))
        return not staying or staying + job.tokens + job.reserved < capacity.tokens

    def _is_overdue(self, job: Job, holdings: _Holdings) -> bool:
        """Whether its tenant runs nothing, and others got as many tokens as it has while it waited."""
        steps, work = self._unfit_since.get(job.tenant, (self._steps, self._work))
        waited = self._steps - steps >= PATIENCE_STEPS and self._work - work >= job.tokens
        return waited and not holdings[job.tenant].jobs

    def make_room(self, job: Job, missing: float, running: Iterable[Job], capacity: Capacity) -> list[Job]:
        """Return the requests to retract so that `job` gets a slot and `missing` tokens, or none.

        Within a tenant, the last of `running` goes first. A tenant gives way while it holds twice as much as
        the waiting one would, so it cannot displace that one in turn. It gives up its last request only to
        one that is overdue and less served.
        """
        holdings = _Holdings(running)
        wanted, overdue = holdings[job.tenant].part_with(job, capacity), self._is_overdue(job, holdings)
        spare = {t: [j for j in h.jobs if j.may_retract] for t, h in holdings.items() if t != job.tenant}

        def ranked(at: int, tenant: str) -> tuple[float, float, int, str]:
            holding = holdings[tenant]
            part = capacity.part(holding.tokens, len(holding.jobs), holding.jobs[0].quota)
            return -part, -self.counter(tenant), at, tenant

        heap = sorted(ranked(at, tenant) for at, tenant in enumerate(spare) if spare[tenant])
        victims: list[Job] = []
        while heap and (missing > 0 or not victims):
            part, served, at, tenant = heapq.heappop(heap)
            holding = holdings[tenant]
            holds_more = len(holding.jobs) > 1 and -part >= 2 * wanted
            if holds_more or (overdue and -served > self.counter(job.tenant)):
                victim = spare[tenant].pop()
                victims.append(victim)
                holding.jobs.remove(victim)
                holding.tokens -= victim.tokens + victim.reserved
                missing -= victim.tokens + victim.reserved
                if spare[tenant]:
                    heapq.heappush(heap, ranked(at, tenant))
        return victims if missing <= 0 else []


def keeping_order(running: Iterable[Job]) -> list[Job]:
    """Sort so that, taken from the end, each request is of the tenant that then holds most by weight."""
    held: Counter[str] = Counter()

    def held_with(job: Job) -> float:
        held[job.tenant] += job.tokens
        return held[job.tenant] / job.quota.weight

    return sorted(running, key=held_with)


def longest_line(lengths: Iterable[tuple[str, Quota, int]], newcomer: float) -> str | None:
    """Return who must leave a full queue: the tenant with most places by weight, if more than `newcomer`."""
    places = {tenant: length / quota.weight for tenant, quota, length in lengths if length > 1}
    longest = max(places, key=places.__getitem__, default=None)
    return longest if longest is not None and places[longest] > newcomer else None
