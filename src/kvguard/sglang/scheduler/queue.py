"""Finding and ending requests, wherever in the scheduler they are."""

from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_batch import FINISH_ABORT


def unfinished(scheduler: Any) -> list[Any]:
    """Return the queued and running requests, in one order on every rank."""
    reqs = {*scheduler.waiting_queue, *scheduler.collect_inflight_reqs(), scheduler.chunked_req} - {None}
    if (role := scheduler.tree_cache.role) is not None:
        reqs.update(role.queued())
    return sorted((req for req in reqs if not req.finished()), key=lambda req: req.kvguard.arrival)


def abort(scheduler: Any, req: Any, message: str, status: HTTPStatus) -> None:
    """SGLang's own abort, which lets a running request's next token out: not for a failed page check."""
    req.kvguard.abort_reason = FINISH_ABORT(message, status)
    reason = req.kvguard.abort_reason.to_json()
    scheduler.abort_request(AbortReq(rid=req.rid, finished_reason=reason, abort_message=message))


def fit_or_refuse(scheduler: Any, req: Any) -> None:
    """Hold a queued request to the pool less reservations and pins. One that never fits blocks the queue."""
    shares, params = scheduler.tree_cache.shares, req.sampling_params
    if (
        shares.room == shares.pool_tokens
        or req.kvguard.namespace is scheduler.tree_cache.pins.public.namespace
    ):
        return
    page, prompt = scheduler.page_size, len(req.origin_input_ids)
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
