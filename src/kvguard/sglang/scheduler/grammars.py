"""A grammar that is slow or that fails, as it compiles or as it matches, harms only its sender."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from sglang.srt.constrained.base_grammar_backend import InvalidGrammarObject
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_parallel

from kvguard.pages.ranks import Ranks
from kvguard.policy.reading import collector_paused
from kvguard.serving.fairness.allowance import Allowance
from kvguard.serving.fairness.grammars import Lanes, TriedCompiler
from kvguard.serving.fairness.sandbox import Sandbox
from kvguard.sglang.hooks import Hook
from kvguard.sglang.namespaces import open_ticket
from kvguard.sglang.protocols import Batch, Req, Scheduler
from kvguard.sglang.request_state import FinishReason
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scheduler.watched import WATCHED, asks_for_grammar

TOO_SLOW = "the grammar takes too long to match: simplify it"
FAILED = "the grammar cannot go on: it allows no next token with these sampling parameters, or it failed"
TOO_COSTLY = "the grammar is too costly to compile"

_SOUND, _STOPPED, _OVERRUN = range(3)
_FREE_SECONDS = 0.02
_BRIEF_POLL = 50e-6


class Grammars:
    """One scheduler's limits on grammars. It also replaces the executor of SGLang's grammar backend."""

    def __init__(self, scheduler: Scheduler, sandbox: Sandbox, replicas_in_step: int = 1) -> None:
        manager = scheduler.grammar_manager
        self.tenant = ""
        """The tenant of the request that SGLang is taking in. `submit` is not told it."""
        self._scheduler, self._backend = scheduler, manager.grammar_backend
        self._ranks = Ranks(scheduler.dp_tp_cpu_group)
        self._lanes = Lanes(total=64, each=2)
        # Attention groups step together, so a stall of one is a stall of all.
        self._allowance = Allowance(burst=1.0, share=0.1 / replicas_in_step)
        self._poll, self._polled_at = manager.SGLANG_GRAMMAR_POLL_INTERVAL, -1
        if self._backend is not None:
            self._backend.executor = self
        inner = getattr(self._backend, "grammar_backend", self._backend)
        if hasattr(inner, "grammar_compiler"):
            seconds = self._poll * manager.SGLANG_GRAMMAR_MAX_POLL_ITERATIONS
            inner.grammar_compiler = TriedCompiler(
                inner.grammar_compiler, inner._tokenizer_info, sandbox, seconds
            )
        else:
            sandbox.close()

    def submit(
        self, dispatch: Callable[[object, bool], object], key: object, reasoning: bool
    ) -> Future[object]:
        def work() -> object:
            # Requests that arrive together with the same grammar all miss the cache. An earlier one may have
            # compiled it while this one waited.
            if (cached := self._backend.cache.get(key)) is None:
                return dispatch(key, reasoning)
            grammar = cached.copy()
            grammar.maybe_init_reasoning(reasoning)
            return grammar

        return self._lanes.submit(self.tenant, work)

    def poll(self, sglangs_poll: Callable[[], list[Req]]) -> list[Req]:
        """Return the requests whose grammars are ready.

        SGLang's poll sleeps while any grammar compiles. That sleep is cut short if a step has run since the
        last poll, so that it does not slow other requests.
        """
        scheduler = self._scheduler
        idle, self._polled_at = self._polled_at == scheduler.forward_ct, scheduler.forward_ct
        scheduler.grammar_manager.SGLANG_GRAMMAR_POLL_INTERVAL = self._poll if idle else _BRIEF_POLL
        ready = sglangs_poll()
        # A compilation near its limits may fail on one rank alone.
        failures = self._ranks.highest([int(req.grammar is None) for req in ready]) if ready else []
        for req, failed in zip(ready, failures, strict=True):
            if failed and req.grammar is not None:
                self._backend.set_cache(req.grammar_key, InvalidGrammarObject(TOO_COSTLY))
                req.set_finish_with_abort(TOO_COSTLY)
        return ready

    def charge(self, reqs: list[Req]) -> None:
        """After each step: end the requests whose matching has used up their tenant's allowance."""
        if matching := [req for req in reqs if req.grammar is not None]:
            self.stop(matching, self._ranks.highest(self.measure(matching)))

    def measure(self, matching: list[Req]) -> list[int]:
        """Charge the time since the last call, and return each matcher's state on this rank."""
        states = []
        for req in matching:
            meter, tenant = _meter(req.grammar), req.kvguard.namespace.tenant
            excess, meter.seconds = meter.seconds - _FREE_SECONDS, 0.0
            overrun = excess > self._allowance.available(tenant)
            states.append(_OVERRUN if overrun else _STOPPED if meter.stopped else _SOUND)
            self._allowance.spend(tenant, excess)
        return states

    def stop(self, matching: list[Req], states: list[int]) -> None:
        """Act on the highest state that any rank has measured."""
        for req, state in zip(matching, states, strict=True):
            if state != _SOUND and not req.finished() and req.to_finish is None:
                _meter(req.grammar).stopped = True
                req.to_finish = _refusal(TOO_SLOW if state == _OVERRUN else FAILED)


@dataclass(slots=True)
class _Meter:
    seconds: float = 0.0
    stopped: bool = False
    """Its request is about to end, and its matcher is called no more."""


def _meter(grammar: object) -> _Meter:
    matcher = getattr(grammar, "grammar", None) or grammar  # a reasoning model's grammar wraps another
    meter: _Meter = vars(matcher).setdefault("kvguard_meter", _Meter())
    return meter


def _refusal(message: str) -> FinishReason:
    reason: FinishReason = FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
    return reason


def _init_scheduler(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    sandbox = Sandbox()  # before the model is loaded
    original(scheduler, *args, **kwargs)
    scheduler.kvguard_grammars = Grammars(scheduler, sandbox, get_parallel().attn_dp_size)


def _process_req_with_grammar(original: Hook, manager: Any, req: Any) -> Any:
    if asks_for_grammar(req.sampling_params):
        scheduler = manager.scheduler
        state = getattr(req, "kvguard", None)
        namespace = state.namespace if state else open_ticket(runtime_of(scheduler).policy.keyring, req)
        scheduler.kvguard_grammars.tenant = namespace.tenant
    return original(manager, req)


def _get_ready_grammar_requests(original: Hook, manager: Any) -> Any:
    return manager.scheduler.kvguard_grammars.poll(lambda: original(manager))


def _process_batch_result(original: Hook, scheduler: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    if not batch.has_grammar:
        return original(scheduler, batch, *args, **kwargs)
    reqs = list(batch.reqs)
    result = original(scheduler, batch, *args, **kwargs)
    if get_parallel().pp_size == 1:  # a pipeline's stages have agreed before the result
        scheduler.kvguard_grammars.charge(reqs)
    return result


def _match(original: Hook, grammar: object, *args: Any, **kwargs: Any) -> None:
    meter = _meter(grammar)
    if meter.stopped:
        return
    with collector_paused():
        began = time.thread_time()
        try:
            original(grammar, *args, **kwargs)
        except RuntimeError:  # XGrammar raises this. SGLang catches only the ValueError for a refused token.
            meter.stopped = True
        finally:
            meter.seconds += time.thread_time() - began


def _update_finish_state(original: Hook, req: Req, *args: Any, **kwargs: Any) -> Any:
    if req.grammar is not None and not req.finished():
        pending = req.to_finish
        refused_token = str(getattr(pending, "message", "")).startswith("Grammar accept_token failed")
        if refused_token or (pending is None and _meter(req.grammar).stopped):
            req.to_finish = _refusal(FAILED)
    return original(req, *args, **kwargs)


_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_MANAGER = "sglang.srt.constrained.grammar_manager.GrammarManager"
_XGRAMMAR = "sglang.srt.constrained.xgrammar_backend.XGrammarGrammar"

HOOKS: dict[str, Hook] = {
    f"{_SCHEDULER}.__init__": _init_scheduler,
    f"{_SCHEDULER}.process_batch_result": _process_batch_result,
    f"{_MANAGER}.process_req_with_grammar": _process_req_with_grammar,
    f"{_MANAGER}.get_ready_grammar_requests": _get_ready_grammar_requests,
    f"{_XGRAMMAR}.accept_token": _match,
    f"{_XGRAMMAR}.fill_vocab_mask": _match,
    f"{_XGRAMMAR}.rollback": _match,
    f"{WATCHED}.update_finish_state": _update_finish_state,
}
