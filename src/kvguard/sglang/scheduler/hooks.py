"""Where kvguard attaches to SGLang's scheduler. An exception in any of these stops the server."""

import time
from typing import Any

from sglang.srt.managers.io_struct import DumperControlReqInput, DumperControlReqOutput
from sglang.srt.runtime_context import get_parallel

from kvguard.cache.expiry import TICK_SECONDS
from kvguard.sglang import control
from kvguard.sglang.hooks import Hook
from kvguard.sglang.scheduler import commands, incidents, intake, queue, speculation, top_logprobs
from kvguard.sglang.scheduler.admission import admit, open_ticket
from kvguard.sglang.tree import warmup


def _add_request_to_queue(original: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    if not hasattr(req, "kvguard"):
        admit(req, open_ticket(scheduler.tree_cache.setup.policy.keyring, req))
        intake.disarm(scheduler, req)
    original(scheduler, req, *args, **kwargs)
    if req.kvguard.incident is None:
        queue.fit_or_refuse(scheduler, req)
    else:  # retracted with a bad verdict pending
        reason = incidents.finish_reason(req.kvguard.incident)
        queue.abort(scheduler, req, reason.message, reason.status_code)


def _process_input_requests(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Every event loop passes here between steps, when no page is allocated but not yet tagged."""
    original(scheduler, *args, **kwargs)
    cache = scheduler.tree_cache
    cache.tidy()
    if cache.pins.declared and not cache.pins.warming and _has_whole_weights(scheduler.weight_updater):
        for req in warmup.warm_up_requests(cache.pins, scheduler.model_config.vocab_size):
            scheduler._add_request_to_queue(req)


def _has_whole_weights(updater: Any) -> bool:
    """Each part of a weight update flushes the cache, and a warm-up in between would pin wrong KV."""
    return updater._session is None and not updater.offload_tags


def _run_batch(original: Hook, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    pages = scheduler.tree_cache.pages
    if pages is None or batch.forward_mode.is_idle():
        return original(scheduler, batch, *args, **kwargs)
    step = scheduler.forward_ct + 1
    pages.check_batch(batch, step)
    result = original(scheduler, batch, *args, **kwargs)
    if pages.ledger.fused:
        pages.read_flags(batch, step, scheduler.tree_cache.setup.forward_stream)
    return result


def _process_batch_result(original: Hook, scheduler: Any, batch: Any, result: Any) -> None:
    pages = scheduler.tree_cache.pages
    if pages is not None:
        pages.settle_result(batch)
    if pages is None or not pages.failing:
        original(scheduler, batch, result)
        return
    ending = [(req, len(req.output_ids)) for req in batch.reqs if req in pages.failing]
    for req, _ in ending:
        incidents.withhold_output(req, batch.forward_mode.is_decode())
    speculation.hide_acceptance(batch, result, pages.failing)
    original(scheduler, batch, result)
    for req, right_tokens in ending:
        del req.output_ids[right_tokens:]  # a session's next turn would begin with the rest
        if req is scheduler.chunked_req and scheduler._pending_chunked_abort_req is None:
            scheduler._pending_chunked_abort_req = req


def _on_idle(original: Hook, scheduler: Any) -> None:
    cache = scheduler.tree_cache
    if scheduler.is_fully_idle():
        if not cache.pins.ready:
            cache.pins.warming = False  # the warm-up was aborted, so it is sent again
        if cache.pages is not None:
            if cache.setup.audited_step != scheduler.forward_ct:
                cache.setup.audited_step = scheduler.forward_ct
                cache.pages.healer.audit_idle()
            cache.tidy()
    original(scheduler)


def _poll_timeout_aborts(original: Hook, scheduler: Any) -> list[Any]:
    """Only rank 0 is asked this, and what it answers goes to all ranks: so its clock is everyone's."""
    messages: list[Any] = original(scheduler)
    cache = scheduler.tree_cache
    if cache.shares.longest_ttl and (now := time.monotonic()) >= cache.setup.next_tick:
        cache.setup.next_tick = now + TICK_SECONDS
        messages.append(DumperControlReqInput(method=control.METHOD, body={"command": "tick", "now": now}))
    return messages


def _handle_dumper_control(original: Hook, scheduler: Any, recv_req: Any) -> Any:
    if recv_req.method != control.METHOD:
        return original(scheduler, recv_req)
    reply = commands.run(scheduler, **recv_req.body)
    if reply is None:
        return None
    return DumperControlReqOutput(success=True, response=[{"replica": get_parallel().dp_rank or 0, **reply}])


_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
HOOKS: dict[str, Hook] = {
    f"{_SCHEDULER}.handle_generate_request": intake.handle_request,
    f"{_SCHEDULER}.handle_embedding_request": intake.handle_request,
    f"{_SCHEDULER}._add_request_to_queue": _add_request_to_queue,
    f"{_SCHEDULER}.process_input_requests": _process_input_requests,
    f"{_SCHEDULER}.run_batch": _run_batch,
    f"{_SCHEDULER}.process_batch_result": _process_batch_result,
    f"{_SCHEDULER}.on_idle": _on_idle,
    f"{_SCHEDULER}._poll_timeout_aborts": _poll_timeout_aborts,
    f"{_SCHEDULER}.handle_dumper_control": _handle_dumper_control,
    **speculation.HOOKS,
    **top_logprobs.HOOKS,
}
