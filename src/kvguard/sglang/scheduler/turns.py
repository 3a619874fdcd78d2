"""One scheduler's `FairQueue`, fed with SGLang's requests and batches."""

import math
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import cast

from sglang.srt.mem_cache.common import match_kv_cache

from kvguard.serving.fairness.fair_queue import CONTEXT_PER_TOKEN, Capacity, FairQueue, Job, longest_line
from kvguard.serving.fairness.quotas import Quota, Quotas
from kvguard.sglang.protocols import Batch, Req, Scheduler
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scheduler import queue, retraction

RETRY_STEPS = 4
"""While the batch is full, admission is tried again after this many steps."""


class Turns:
    def __init__(self, quotas: Quotas) -> None:
        self.active = False
        """False while one tenant without a limit has the server to itself. SGLang then decides alone."""
        self.admissible: dict[Req, Job] = {}
        """The requests that the current pass may admit, in order.

        A pass is SGLang's building of one prefill batch.
        """
        self.beside_chunk = 0
        """How many tokens of this step the chunked request leaves to the requests in `admissible`."""
        self._quotas = quotas
        self._fair = FairQueue()
        self._lone: str | None = None
        self._unfit: tuple[Req, float] | None = None
        """The request that stopped the last pass, and how many tokens it lacked."""
        self._next_try = 0
        self._last_prefilled: float | None = None
        """If the last step was a pure prefill, the highest counter among its tenants. Otherwise None."""

    def configure(self, scheduler: Scheduler, quotas: Quotas) -> None:
        self._quotas = quotas
        for req in queue.unfinished(scheduler):
            self.arrived(req)

    def arrived(self, req: Req) -> None:
        quota = req.kvguard.quota = self._quota(req)
        if _tenant(req) != self._lone or quota.max_running_tokens is not None:
            self.active, self._lone, self._next_try = True, None, 0

    def review(self, scheduler: Scheduler, running_batch: Batch) -> None:
        """Call before a pass.

        SGLang stops trying once a request does not fit, but another tenant's might fit.
        """
        if self.active and scheduler.forward_ct >= self._next_try:
            self._next_try = scheduler.forward_ct + RETRY_STEPS
            running_batch.batch_is_full = False
            self._rest_if_alone(scheduler, running_batch)
        if self.active and (not running_batch.batch_is_full or scheduler.chunked_req is not None):
            self._unfit = None

    def _rest_if_alone(self, scheduler: Scheduler, running_batch: Batch) -> None:
        lone = None
        groups = _running(scheduler, running_batch), scheduler.waiting_queue, runtime_of(scheduler).queued()
        for req in (req for group in groups for req in group):
            if lone not in (None, _tenant(req)) or req.kvguard.quota.max_running_tokens is not None:
                return
            lone = _tenant(req)
        self.active, self._lone, self._fair = False, lone, FairQueue()
        self._unfit = self._last_prefilled = None

    def order(self, scheduler: Scheduler, waiting: Iterable[Req], running: Iterable[Req]) -> list[Req]:
        """Return all of `waiting`: first those that may be admitted, which `admissible` then names."""
        lines: dict[str, list[Req]] = {}
        for req in (waiting := list(waiting)):
            lines.setdefault(_tenant(req), []).append(req)
        jobs = self._fair.order(
            (map(job_of, _resumed_first(line)) for line in lines.values()),
            [_running_job(scheduler, req) for req in running],
            _capacity(scheduler),
        )
        self.admissible = {job.request: job for job in jobs}
        return [*self.admissible, *(req for req in waiting if req not in self.admissible)]

    def order_for_prefill(
        self, scheduler: Scheduler, waiting: Iterable[Req], running_batch: Batch
    ) -> list[Req]:
        return self.order(scheduler, waiting, _running(scheduler, running_batch))

    def found_no_room(self, req: Req, missing: float) -> None:
        self._unfit = req, missing
        self._fair.found_no_room(_tenant(req))

    def note_full_slots(self, scheduler: Scheduler, running_batch: Batch) -> None:
        """Note that the first request in fair order found no room.

        When no row is free, SGLang tries no request, so `found_no_room` would not be called otherwise.
        """
        if self._unfit is None and scheduler.waiting_queue:
            self.order_for_prefill(scheduler, scheduler.waiting_queue, running_batch)
            if self.admissible:
                self.found_no_room(next(iter(self.admissible)), 0)

    def admitted(self, req: Req, computed: int) -> None:
        """Note that a request is in a prefill batch, which will compute `computed` tokens of its prompt."""
        self._fair.admitted(_tenant(req))
        # After each prefill a request may decode for a while, so that it advances even if it is retracted
        # again and again.
        safe = len(req.output_ids) + min(4 + computed // 32, 128)
        req.kvguard.safe_until = max(req.kvguard.safe_until, safe)

    def charge(self, scheduler: Scheduler, batch: Batch) -> None:
        """Count a step. Nothing is counted while nobody waits."""
        self._last_prefilled = None
        if not (scheduler.waiting_queue or scheduler.chunked_req or runtime_of(scheduler).has_queues):
            return
        decodes = not batch.forward_mode.is_extend()
        decoding = dict.fromkeys(batch.reqs if decodes else batch.decoding_reqs or ())
        prefilling = [req for req in batch.reqs if req not in decoding]
        self.count(prefilling, decoding)
        if not decoding:
            self._last_prefilled = max(self._fair.counter(_tenant(req)) for req in prefilling)

    def count(self, prefilling: Iterable[Req], decoding: Iterable[Req] = ()) -> None:
        """Charge each tenant for its tokens.

        Recomputing a retracted request's prompt costs its tenant nothing.
        """
        costs: list[tuple[Req, float]] = [
            (req, 0 if req.retracted_stain else req.extend_len) for req in prefilling
        ]
        costs += [(req, 1 + req.seqlen / CONTEXT_PER_TOKEN) for req in decoding]
        self._fair.charge((_tenant(req), req.kvguard.quota, cost) for req, cost in costs)

    def owes_decode(self, running_batch: Batch) -> bool:
        """Whether the next step should decode although prompts are waiting.

        SGLang prefills whenever it can, so a flood of prompts would stop everybody's output.
        """
        if self._last_prefilled is None or running_batch.is_empty() or running_batch.is_prefill_only:
            return False
        going_on = [_tenant(req) for req in running_batch.reqs if req.sampling_params.max_new_tokens > 1]
        if going_on and self._unfit is not None:
            return True  # room is made at a decode step
        return any(self._fair.counter(tenant) < self._last_prefilled for tenant in going_on)

    def share_chunk(self, scheduler: Scheduler, waiting: list[Req]) -> None:
        """Put first the short prompts that may run beside the next chunk of a more served tenant.

        SGLang tracks only one chunked request at a time, so each of these prompts must fit into the step
        whole. The chunked request keeps at least a quarter of the step.
        """
        chunked, counter = scheduler.chunked_req, self._fair.counter
        unit = math.lcm(scheduler.tree_cache.page_size, scheduler.truncation_align_size or 1)
        budget = scheduler.chunked_prefill_size or 0
        if chunked is None or chunked.seqlen - chunked.extend_end < budget:
            return  # the last chunk, which leaves room by itself
        room, passing, stopped = budget - max(budget // 4, unit), {}, {_tenant(chunked)}
        for req, job in self.admissible.items():
            if job.tenant in stopped or counter(job.tenant) > counter(_tenant(chunked)):
                continue
            if job.tokens > room:
                match_kv_cache(req, scheduler.tree_cache)
            uncached = max(job.tokens - req.prefix_len, 1)
            if (needed := uncached + -uncached % unit) > room:
                stopped.add(job.tenant)
                continue
            passing[req] = job
            room -= needed
            self.beside_chunk += needed
        self.admissible = passing
        waiting.sort(key=lambda req: req not in passing)

    def make_room(self, scheduler: Scheduler, batch: Batch) -> None:
        """Retract other tenants' requests for the one that found no room.

        This runs just before a decode step, where SGLang itself retracts. A result that is still in flight is
        then read, and dropped, before the retracted requests can be admitted again.
        """
        (req, missing), self._unfit = self._unfit or (None, 0), None
        if req is None or req not in scheduler.waiting_queue:
            return
        reqs = sorted(_running(scheduler, batch), key=lambda req: (-len(req.output_ids), req.kvguard.arrival))
        in_batch = set(batch.reqs)
        running = [_running_job(scheduler, req, req in in_batch) for req in reqs]
        if victims := self._fair.make_room(job_of(req), missing, running, _capacity(scheduler)):
            retraction.retract(scheduler, batch, [victim.request for victim in victims])
            self._next_try = 0

    def free_place(self, scheduler: Scheduler, req: Req) -> bool:
        """In a full queue, end the newest request of a tenant that has more places than `req`'s would."""
        lines: dict[str, list[Req]] = {}
        for waiting in scheduler.waiting_queue:
            if not waiting.is_retracted:
                lines.setdefault(_tenant(waiting), []).append(waiting)
        own = (len(lines.pop(_tenant(req), ())) + 1) / self._quota(req).weight
        tenant = longest_line(((t, self._quota(line[-1]), len(line)) for t, line in lines.items()), own)
        if tenant is not None:
            newest = max(lines[tenant], key=lambda req: req.kvguard.arrival)
            queue.abort(scheduler, newest, "The request queue is full.", HTTPStatus.SERVICE_UNAVAILABLE)
        return tenant is not None

    def _quota(self, req: Req) -> Quota:
        return self._quotas.on_plan(_tenant(req), req.kvguard.namespace.plan)


def turns_of(scheduler: Scheduler) -> Turns:
    """Return a scheduler's `Turns`, made on first use from its initial policy. A reload updates it."""
    if (turns := vars(scheduler).get("kvguard_turns")) is None:
        turns = vars(scheduler)["kvguard_turns"] = Turns(Quotas.of(runtime_of(scheduler).policy))
    return cast(Turns, turns)


def _tenant(req: Req) -> str:
    return req.kvguard.namespace.tenant


def job_of(req: Req) -> Job:
    to_come = max((req.sampling_params.max_new_tokens or 0) - len(req.output_ids), 0)
    return Job(
        req, _tenant(req), req.kvguard.quota, req.seqlen, to_come, min(to_come, retraction.MOST_RESERVED)
    )


def _running_job(scheduler: Scheduler, req: Req, in_reach: bool = False) -> Job:
    """Only a request that is `in_reach` may be retracted."""
    params, state, made = req.sampling_params, req.kvguard, len(req.output_ids)
    to_come = max((params.max_new_tokens or 0) - made, 0)
    ratio = 1 if params.ignore_eos else scheduler.new_token_ratio_tracker.current
    reserved = min(to_come, retraction.MOST_RESERVED) * ratio
    worthwhile = in_reach and made >= state.safe_until and to_come > 2 * RETRY_STEPS
    may_retract = worthwhile and req is not scheduler.chunked_req and retraction.can_resume(req)
    return Job(req, state.namespace.tenant, state.quota, req.seqlen, to_come, reserved, may_retract)


def _running(scheduler: Scheduler, running_batch: Batch) -> Iterator[Req]:
    yield from (req for req in running_batch.reqs if not req.finished())
    if scheduler.chunked_req is not None:
        yield scheduler.chunked_req
    for feature in runtime_of(scheduler).features.values():
        yield from feature.running_beside(running_batch)


def _resumed_first(line: list[Req]) -> list[Req]:
    """SGLang queues a retracted request last, which would stop its stream for the whole of a flood."""
    return sorted(line, key=lambda req: not req.is_retracted)


def _capacity(scheduler: Scheduler) -> Capacity:
    return Capacity(runtime_of(scheduler).cache.shares.room, scheduler.max_running_requests)
