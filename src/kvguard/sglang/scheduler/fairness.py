"""Where fair service (G12) attaches to SGLang's admission, chunked prefill and retraction."""

import contextvars
import math
import pkgutil
from typing import Any, Protocol

from sglang.srt.managers.prefill_delayer import PrefillDelayerSinglePassExecutor

from kvguard.serving.fairness.fair_queue import keeping_order
from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Batch, Req, Scheduler
from kvguard.sglang.scheduler.turns import job_of, turns_of
from kvguard.sglang.versions import ADMISSION

_MANAGERS = "sglang.srt.managers"
_SCHEDULER = f"{_MANAGERS}.scheduler.Scheduler"
if versions.IS_1_0:
    _SORT = f"{_MANAGERS}.schedule_policies.planner.SchedulePlanner.calc_priority"
    _RETRACTION_ORDER = f"{_MANAGERS}.schedule_batch.decode_retraction_order"
else:
    _SORT = f"{ADMISSION}.SchedulePolicy.calc_priority"
    _RETRACTION_ORDER = f"{_MANAGERS}.schedule_batch.ScheduleBatch._get_decode_retraction_order"

_pass: contextvars.ContextVar[tuple[Scheduler, Batch] | None] = contextvars.ContextVar(
    "fair pass", default=None
)
"""The scheduler and its running batch, while it builds a prefill batch."""


class _Plan(Protocol):
    """What SGLang's `get_new_batch_prefill` returns."""

    running_batch: Batch
    batch_to_run: Batch | None


def _contested() -> tuple[Scheduler, Batch] | None:
    current = _pass.get()
    return current if current is not None and turns_of(current[0]).active else None


def _add_result(name: str) -> object:
    return pkgutil.resolve_name(f"{ADMISSION}:AddReqResult")[name]


def _add_request_to_queue(original: Hook, scheduler: Scheduler, req: Req, *args: Any, **kwargs: Any) -> None:
    original(scheduler, req, *args, **kwargs)
    if hasattr(req, "kvguard"):
        turns_of(scheduler).arrived(req)


def _abort_on_queued_limit(original: Hook, scheduler: Any, req: Req) -> bool:
    """A retracted request was admitted once, so a full queue does not end it."""
    limit = scheduler.max_queued_requests
    full = limit is not None and len(scheduler.waiting_queue) >= limit
    if full and (req.is_retracted or turns_of(scheduler).free_place(scheduler, req)):
        return False
    return bool(original(scheduler, req))


def _should_defer_prefill(original: Hook, scheduler: Scheduler, running_batch: Batch) -> bool:
    turns = turns_of(scheduler)
    if original(scheduler, running_batch):
        return True
    defers = turns.active and turns.owes_decode(running_batch) and _chunk_keeps_room(scheduler, running_batch)
    if defers:
        _offer_no_prefill(scheduler)
    return defers


def _offer_no_prefill(scheduler: Any) -> None:
    """Take part in the prefill delayer's vote, for which the other attention groups wait in their pass."""
    votes_itself = versions.IS_1_0 and scheduler.prefill_decode_interval_min_bs
    if scheduler.prefill_delayer is not None and scheduler.attn_dp_enabled and not votes_itself:
        vote = PrefillDelayerSinglePassExecutor(scheduler.prefill_delayer, token_usage=0.0)
        vote.finalize(actual_prefill_bs=0)


def _chunk_keeps_room(scheduler: Scheduler, running_batch: Batch) -> bool:
    """SGLang runs the next chunk whether it fits or not, so a decode step must not take its room."""
    if (req := scheduler.chunked_req) is None:
        return True
    free = scheduler.token_to_kv_pool_allocator.create_prefill_budget(scheduler.tree_cache).remaining_total
    needed = req.seqlen - req.extend_end + scheduler.tree_cache.page_size
    return bool(free - running_batch.new_tokens_required_next_decode() > needed)


def _get_new_batch_prefill(original: Hook, scheduler: Scheduler, running_batch: Batch) -> Any:
    turns = turns_of(scheduler)
    turns.review(scheduler, running_batch)
    tries = not running_batch.batch_is_full
    token = _pass.set((scheduler, running_batch))
    try:
        plan = original(scheduler, running_batch)
    finally:
        _pass.reset(token)
    if turns.active:
        if tries and _slots_are_full(scheduler, plan):
            turns.note_full_slots(scheduler, running_batch)
        turns.admissible, turns.beside_chunk = {}, 0
    if (batch := plan.batch_to_run) is not None:
        for req in batch.reqs[: len(batch.reqs) - len(batch.decoding_reqs or ())]:
            turns.admitted(req, req.extend_len)
    return plan


def _slots_are_full(scheduler: Scheduler, plan: _Plan) -> bool:
    running, batch = plan.running_batch, plan.batch_to_run
    chunk_alone = batch is None or batch.reqs == [scheduler.chunked_req]
    taken = len(running.reqs) + (batch is not None)
    return bool(chunk_alone and scheduler.get_num_allocatable_reqs(taken, running_batch=running) <= 0)


def _calc_priority(original: Hook, policy: object, waiting: list[Req], *args: Any, **kwargs: Any) -> Any:
    """Let SGLang's policy order the queue, then interleave the tenants while keeping each one's own order.

    SGLang 0.5 sorts the queue in place, and 1.0 returns a new list.
    """
    ordered = original(policy, waiting, *args, **kwargs)
    if (current := _contested()) is not None:
        scheduler, running_batch = current
        reqs = ordered if versions.IS_1_0 else waiting
        reqs[:] = turns_of(scheduler).order_for_prefill(scheduler, reqs, running_batch)
        if scheduler.chunked_req is not None and not running_batch.batch_is_full:
            turns_of(scheduler).share_chunk(scheduler, reqs)
    return ordered


def _add_chunked_req(original: Hook, adder: Any, req: Req, *args: Any) -> Any:
    """Leave part of the step to other tenants' short prompts."""
    if (current := _contested()) is None or adder.rem_chunk_tokens is None:
        return original(adder, req, *args)
    left = turns_of(current[0]).beside_chunk
    unit = math.lcm(adder.page_size, current[0].truncation_align_size or 1)
    if left and (limit := (adder.rem_chunk_tokens - left) // unit * unit) > 0:
        adder.chunked_req_limit = min(limit, adder.chunked_req_limit or limit)
    unfinished = original(adder, req, *args)
    if unfinished is not None and not versions.IS_1_0:  # 1.0 keeps room for the rest by itself
        rest = req.seqlen - req.extend_end + job_of(req).reserved
        adder.memory_budget.total_offset += rest
    return unfinished


def _add_one_req(original: Hook, adder: Any, req: Req, has_chunked_req: bool, **kwargs: Any) -> Any:
    if (current := _contested()) is None:
        return original(adder, req, has_chunked_req, **kwargs)
    scheduler, running_batch = current
    turns, uncached = turns_of(scheduler), req.seqlen - req.prefix_len
    if req not in turns.admissible:
        running_batch.batch_is_full = not adder.can_run_list and not running_batch.is_empty()
        return _add_result("OTHER")
    if has_chunked_req and (
        adder.ceil_paged_tokens(uncached) > (adder.rem_chunk_tokens or math.inf)
        or scheduler.chunked_req not in adder.can_run_list
    ):
        return _add_result("OTHER")
    result = original(adder, req, has_chunked_req, **kwargs)
    if result.name == "NO_TOKEN" and req not in adder.can_run_list[-1:]:
        needed = uncached + job_of(req).reserved + adder.page_size + 1
        turns.found_no_room(req, needed - adder.rem_total_tokens)
    return result


def _select_prefill_admission(original: Hook, adder: object, req: Req, **kwargs: Any) -> Any:
    """Refuse to start a second chunked prefill. SGLang can track only one at a time.

    SGLang 0.5 would start one, and then stop the server, when a hybrid's second pool has no room for a whole
    prompt.
    """
    admission = original(adder, req, **kwargs)
    second = kwargs.get("has_chunked_req") and getattr(admission, "is_chunked", False)
    return _add_result("OTHER") if second else admission


def _update_running_batch(original: Hook, scheduler: Scheduler, batch: Batch) -> Any:
    if (turns := turns_of(scheduler)).active:
        turns.make_room(scheduler, batch)
    return original(scheduler, batch)


def _run_batch(original: Hook, scheduler: Scheduler, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    if (turns := turns_of(scheduler)).active and batch.reqs:
        turns.charge(scheduler, batch)
    return original(scheduler, batch, *args, **kwargs)


def _retraction_order(original: Hook, reqs: list[Req]) -> list[int]:
    """When the pool runs out, SGLang retracts from the end of this list."""
    places = {reqs[at]: at for at in original(reqs)}
    return [places[job.request] for job in keeping_order(map(job_of, places))]


def _order_preallocation(original: Hook, entrance: Any, *args: Any, **kwargs: Any) -> None:
    """Put a decode server's queue in fair order. Right after this call it admits requests in that order."""
    original(entrance, *args, **kwargs)
    scheduler = entrance.scheduler
    turns = turns_of(scheduler)
    turns.review(scheduler, scheduler.running_batch)
    if not turns.active or not entrance.queue:
        return
    entries = {entry.req: entry for entry in versions.entries(entrance.queue)}
    receiving = [entry.req for entry in versions.entries(entrance.transfer_queue.queue)]
    running = [*scheduler.running_batch.reqs, *scheduler.waiting_queue, *receiving]
    ready = [req for req, entry in entries.items() if entry.waiting_for_input and not req.finished()]
    ordered = [entries[req] for req in dict.fromkeys([*turns.order(scheduler, ready, running), *entries])]
    for req in ready:
        entries[req].waiting_for_input = req in turns.admissible  # until the next poll
    turns.admissible = {}
    if versions.IS_1_0:
        entrance.queue.reorder(ordered)
    else:
        entrance.queue[:] = ordered


HOOKS: dict[str, Hook] = {
    f"{_SCHEDULER}._add_request_to_queue": _add_request_to_queue,
    f"{_SCHEDULER}._abort_on_queued_limit": _abort_on_queued_limit,
    f"{_SCHEDULER}._should_defer_prefill": _should_defer_prefill,
    f"{_SCHEDULER}.get_new_batch_prefill": _get_new_batch_prefill,
    f"{_SCHEDULER}.update_running_batch": _update_running_batch,
    f"{_SCHEDULER}.run_batch": _run_batch,
    f"{ADMISSION}.PrefillAdder.add_chunked_req": _add_chunked_req,
    f"{ADMISSION}.PrefillAdder.add_one_req": _add_one_req,
    f"{ADMISSION}.PrefillAdder._select_prefill_admission": _select_prefill_admission,
    "sglang.srt.disaggregation.decode.DecodePreallocQueue._update_handshake_waiters": _order_preallocation,
    _SORT: _calc_priority,
    _RETRACTION_ORDER: _retraction_order,
}
