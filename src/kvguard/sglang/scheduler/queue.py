"""Finding and ending requests, wherever in the scheduler they are."""

from http import HTTPStatus

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_batch import FINISH_ABORT

from kvguard.sglang.protocols import Req, Scheduler
from kvguard.sglang.runtime import runtime_of


def unfinished(scheduler: Scheduler) -> list[Req]:
    """Return the queued and running requests, in one order on every rank."""
    reqs = {*scheduler.waiting_queue, *scheduler.collect_inflight_reqs(), *runtime_of(scheduler).queued()}
    going = [req for req in {*reqs, scheduler.chunked_req} if req is not None and not req.finished()]
    return sorted(going, key=lambda req: req.kvguard.arrival)


def abort(scheduler: Scheduler, req: Req, message: str, status: int) -> None:
    """End a request through SGLang's own abort.

    That still sends a running request's next token, so it must not be used to withhold one.
    """
    req.kvguard.abort_reason = reason = FINISH_ABORT(message, status)
    scheduler.abort_request(AbortReq(rid=req.rid, finished_reason=reason.to_json(), abort_message=message))


def fit_or_refuse(scheduler: Scheduler, req: Req) -> None:
    """Refuse a queued request, or lower its `max_new_tokens`, so that it fits beside reservations and pins.

    A request that can never fit would block the queue.
    """
    cache, params = runtime_of(scheduler).cache, req.sampling_params
    shares = cache.shares
    if shares.room == shares.pool_tokens or req.kvguard.namespace is cache.pins.public.namespace:
        return
    page, prompt = cache.page_size, len(req.origin_input_ids)
    # SGLang admits only with a page and a token to spare, and one token more under `ignore_eos`.
    spare = shares.room - (prompt + -prompt % page) - page - 2
    if spare <= len(req.output_ids):
        # The limit is the operator's setting, and says nothing of what others have cached.
        limit = (shares.room - page - 3) // page * page
        message = f"The request has {req.seqlen} tokens, and this server has room for {limit} in one request."
        abort(scheduler, req, message, HTTPStatus.BAD_REQUEST)
    else:
        params.max_new_tokens = min(params.max_new_tokens, spare)
        params.min_new_tokens = min(params.min_new_tokens, params.max_new_tokens)
