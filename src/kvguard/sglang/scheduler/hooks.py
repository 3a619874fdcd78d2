"""Where kvguard attaches to SGLang's scheduler. An exception in any of these stops the server."""

import time
from typing import Any

from sglang.srt.managers.io_struct import DumperControlReqInput, DumperControlReqOutput
from sglang.srt.runtime_context import get_parallel

from kvguard.cache.expiry import TICK_SECONDS
from kvguard.sglang import control, steps
from kvguard.sglang.hooks import Hook
from kvguard.sglang.names import PUBLIC_TOKENS
from kvguard.sglang.namespaces import enter_namespace, open_ticket
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scheduler import commands, intake, queue, top_logprobs
from kvguard.sglang.tree import warmup
from kvguard.sglang.withholding import violation, withhold_output


def _add_request_to_queue(original: Hook, scheduler: Any, req: Req, *args: Any, **kwargs: Any) -> None:
    if not hasattr(req, "kvguard"):
        enter_namespace(req, open_ticket(runtime_of(scheduler).policy.keyring, req))
        intake.disarm(scheduler, req)
    original(scheduler, req, *args, **kwargs)
    if req.kvguard.incident is None:
        queue.fit_or_refuse(scheduler, req)
    else:  # it was retracted, and its last verdict was bad
        reason = violation(req.kvguard)
        queue.abort(scheduler, req, reason.message, reason.status_code)


def _process_input_requests(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Heal, and warm up public prefixes. Every event loop calls this between steps, with all pages tagged."""
    original(scheduler, *args, **kwargs)
    runtime = runtime_of(scheduler)
    runtime.tidy()
    if runtime.has_queues:  # these loops have no `get_next_batch_to_run`, and begin to admit right after this
        runtime.level()
    pins = runtime.cache.pins
    if pins.declared and not pins.warming and _has_whole_weights(scheduler.weight_updater):
        for req in warmup.warm_up_requests(pins, scheduler.model_config.vocab_size, scheduler.is_generation):
            scheduler._add_request_to_queue(req)


def _has_whole_weights(updater: Any) -> bool:
    """Whether no weight update is under way and nothing is offloaded.

    Each part of an update flushes the cache, and a warm-up between two parts would pin wrong KV.
    """
    return updater._session is None and not updater.offload_tags


def _get_next_batch_to_run(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    runtime_of(scheduler).level()
    return original(scheduler, *args, **kwargs)


def _run_batch(original: Hook, scheduler: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    """The gate is launched ahead of the forward, and nobody waits for its verdict here."""
    runtime = runtime_of(scheduler)
    if (guard := runtime.guard) is None:
        return original(scheduler, batch, *args, **kwargs)
    if batch.forward_mode.is_idle():  # for another attention group's sake; it touches page 0 at most
        guard.last_step = scheduler.forward_ct + 1
        return original(scheduler, batch, *args, **kwargs)
    step = steps.step_of(batch, scheduler.forward_ct + 1)
    if step.writes is not None:
        steps.admit(guard, runtime.cache, batch.reqs)
    guard.check(step)
    result = original(scheduler, batch, *args, **kwargs)
    guard.launched(step, runtime.forward_stream)
    return result


def _process_batch_result(original: Hook, scheduler: Any, batch: Batch, result: Any) -> None:
    """Every token leaves through here, so here a failed request's is withheld."""
    failing = runtime_of(scheduler).settle_result(batch.forward_iter)
    if not failing:
        original(scheduler, batch, result)
        return
    ending = [(req, len(req.output_ids)) for req in batch.reqs if req.kvguard in failing]
    for req, _ in ending:
        withhold_output(req, batch.forward_mode.is_decode())
    original(scheduler, batch, result)
    for req, right_tokens in ending:
        del req.output_ids[right_tokens:]  # otherwise a session's next turn would use the withheld tokens
        if req is scheduler.chunked_req and scheduler._pending_chunked_abort_req is None:
            scheduler._pending_chunked_abort_req = req


def _get_cached_tokens_details(original: Hook, streamer: Any, req: Req) -> dict[str, Any] | None:
    """Add how many of the hits were public, for the usage log. The HTTP process takes it out again."""
    details: dict[str, Any] | None = original(streamer, req)
    if details is None or not hasattr(req, "kvguard") or not (state := req.kvguard).public_len:
        return details
    if state.public_hit is None:
        state.public_hit = min(state.public_len, req.cached_tokens)
        streamer.tree_cache.pins.count_hit(req.origin_input_ids, state.public_len)
    return details | {PUBLIC_TOKENS: state.public_hit}


def _on_idle(original: Hook, scheduler: Any) -> None:
    runtime = runtime_of(scheduler)
    if scheduler.is_fully_idle():
        if not runtime.cache.pins.ready:
            runtime.cache.pins.retry()
        if runtime.healer is not None:
            if runtime.audited_step != scheduler.forward_ct:
                runtime.audited_step = scheduler.forward_ct
                runtime.healer.audit_idle()
            runtime.tidy()
    original(scheduler)


def _poll_timeout_aborts(original: Hook, scheduler: Any) -> list[Any]:
    """Send the time by which idle entries expire.

    SGLang calls this on a replica's first rank only and sends the result to the rest, so all use one clock.
    """
    messages: list[Any] = original(scheduler)
    runtime = runtime_of(scheduler)
    if runtime.cache.shares.longest_ttl and (now := time.monotonic()) >= runtime.next_tick:
        runtime.next_tick = now + TICK_SECONDS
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
_STREAMER = "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer"
HOOKS: dict[str, Hook] = {
    f"{_SCHEDULER}.handle_generate_request": intake.handle_request,
    f"{_SCHEDULER}.handle_embedding_request": intake.handle_request,
    f"{_SCHEDULER}._add_request_to_queue": _add_request_to_queue,
    f"{_SCHEDULER}.process_input_requests": _process_input_requests,
    f"{_SCHEDULER}.get_next_batch_to_run": _get_next_batch_to_run,
    f"{_SCHEDULER}.run_batch": _run_batch,
    f"{_SCHEDULER}.process_batch_result": _process_batch_result,
    f"{_SCHEDULER}.on_idle": _on_idle,
    f"{_SCHEDULER}._poll_timeout_aborts": _poll_timeout_aborts,
    f"{_SCHEDULER}.handle_dumper_control": _handle_dumper_control,
    f"{_STREAMER}.get_cached_tokens_details": _get_cached_tokens_details,
    **top_logprobs.HOOKS,
}
