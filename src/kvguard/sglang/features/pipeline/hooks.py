"""Where pipeline parallelism attaches. These hooks run outside all others, and only with several stages."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from kvguard.sglang import control
from kvguard.sglang.features.pipeline.pipeline import Pipeline
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Batch
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scheduler.turns import RETRY_STEPS, turns_of
from kvguard.sglang.scheduler.watched import WATCHED

_pipeline: Pipeline | None = None
"""This process's. Requests and sessions do not know their scheduler."""


def _init_scheduler(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    global _pipeline
    original(scheduler, *args, **kwargs)
    if Pipeline in (runtime := runtime_of(scheduler)).features:
        _pipeline = runtime.feature(Pipeline)
        _pipeline.attach(scheduler)


def _staged(hook: Callable[..., Any]) -> Hook:
    @functools.wraps(hook)
    def call(original: Hook, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _pipeline is None else hook(_pipeline, original, *args, **kwargs)

    return call


def _take_in(pipeline: Pipeline, original: Hook, *args: Any, **kwargs: Any) -> None:
    pipeline.stages.begin_iteration()
    pipeline.grammars.begin_iteration()
    original(*args, **kwargs)


def _handle_request(_: Pipeline, original: Hook, scheduler: Any, recv_req: Any, **kwargs: Any) -> None:
    """The message goes on to the next stage, which needs its ticket and its parameters as they were sent."""
    sent = copy.copy(recv_req.sampling_params), copy.copy(recv_req.session_params)
    original(scheduler, recv_req, **kwargs)
    recv_req.sampling_params, recv_req.session_params = sent


def _handle_command(pipeline: Pipeline, original: Hook, scheduler: Any, recv_req: Any) -> Any:
    """Reply once all stages have carried the command out, so that a purge's receipt holds for all."""
    reply = original(scheduler, recv_req)
    if reply is None or recv_req.method != control.METHOD:
        return reply
    pipeline.stages.vote([0], lambda _: scheduler.send_control_output(reply, recv_req))
    return None


def _plan(pipeline: Pipeline, original: Hook, scheduler: Any, **kwargs: Any) -> Any:
    stages, running = pipeline.stages, scheduler.running_batch
    # `Turns.review` clears this for one microbatch, and room may have to be made in another.
    if turns_of(scheduler).active and stages.iteration // stages.round % RETRY_STEPS == 0:
        running.batch_is_full = False
    pipeline.heal_or_drain()
    plan = original(scheduler, **kwargs)
    if pipeline.draining:  # The last prefill has joined the running batch, and would join it again.
        scheduler.last_mbs[[batch is running for batch in scheduler.running_mbs].index(True)] = None
    return plan


def _should_defer_prefill(pipeline: Pipeline, original: Hook, *args: Any, **kwargs: Any) -> bool:
    return pipeline.draining or original(*args, **kwargs)


def _update_running_batch(pipeline: Pipeline, original: Hook, *args: Any, **kwargs: Any) -> Any:
    return None if pipeline.draining else original(*args, **kwargs)


def _run_batch(pipeline: Pipeline, original: Hook, scheduler: Any, batch: Batch, *args: Any) -> Any:
    result = original(scheduler, batch, *args)
    pipeline.grammars.launched(batch)
    return result


def _process_batch_result(pipeline: Pipeline, original: Hook, *args: Any, **kwargs: Any) -> None:
    pipeline.grammars.before_result()
    original(*args, **kwargs)


def _on_idle(pipeline: Pipeline, original: Hook, scheduler: Any) -> None:
    """SGLang calls this after a round without microbatches. It may sleep, which would hold up a vote."""
    if not pipeline.stages.is_voting:
        with pipeline.stages.at_rest():
            original(scheduler)


def _check_stops(pipeline: Pipeline, original: Hook, req: Any, *args: Any, **kwargs: Any) -> bool:
    """Only the first stage matches stop patterns, since that has a limit in time."""
    if not req.sampling_params.stop_regex_strs:
        return bool(original(req, *args, **kwargs))
    stops, reason, length = pipeline.stages.decide(
        lambda: (original(req, *args, **kwargs), req.finished_reason, req.finished_len)
    )
    req.finished_reason, req.finished_len = reason, length
    return bool(stops)


def _reap(pipeline: Pipeline, original: Hook, controller: Any, *args: Any, **kwargs: Any) -> None:
    sessions = getattr(controller, "kvguard_sessions", None)
    if sessions is None or not sessions.timed:
        return

    def expired() -> list[str]:
        before = list(sessions.timed)
        original(controller, *args, **kwargs)
        return [session_id for session_id in before if session_id not in sessions.timed]

    for session_id in pipeline.stages.decide(expired):
        if not pipeline.stages.is_first:
            controller._close(session_id)


_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
HOOKS: dict[str, Hook] = {
    f"{_SCHEDULER}.__init__": _init_scheduler,
    f"{_SCHEDULER}.process_input_requests": _staged(_take_in),
    f"{_SCHEDULER}.handle_generate_request": _staged(_handle_request),
    f"{_SCHEDULER}.handle_dumper_control": _staged(_handle_command),
    f"{_SCHEDULER}.get_next_batch_to_run": _staged(_plan),
    f"{_SCHEDULER}._should_defer_prefill": _staged(_should_defer_prefill),
    f"{_SCHEDULER}.update_running_batch": _staged(_update_running_batch),
    f"{_SCHEDULER}.run_batch": _staged(_run_batch),
    f"{_SCHEDULER}.process_batch_result": _staged(_process_batch_result),
    f"{_SCHEDULER}.on_idle": _staged(_on_idle),
    f"{WATCHED}._check_str_based_finish": _staged(_check_stops),
    "sglang.srt.session.session_controller.SessionController.maybe_reap": _staged(_reap),
}
