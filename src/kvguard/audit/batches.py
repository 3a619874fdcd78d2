"""Whether a reply holds outputs of another caller's request in the same batch."""

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from typing import Any

from kvguard.audit.client import Client, ProbeError, Reply
from kvguard.audit.findings import Finding, Verdict
from kvguard.audit.routes import Body, Route, fresh_prompt

CHECK = "batch outputs"
LOGPROBS = "batch: prompt logprobs"
HIDDEN_STATES = "batch: hidden states"
EMPTY_PROMPT = "batch: empty prompt"

NOT_RUN = Finding(
    CHECK,
    Verdict.SKIPPED,
    "Not run: its empty prompt can stop a server that kvguard does not guard.",
    "Pass --batch-outputs, on a server that you can restart.",
)

_MAX_TRIALS = 20
_SHARED_TRIALS = 5
_BLOCKERS = 4
_PROBE_TOKENS = 16
_REFUSED = (400, 422)
_EMPTY_FORMS: tuple[list[Any], ...] = (["", "x"], [[], [1]])
_LONGER_QUEUE = "Raise --prompt-tokens to hold the queue longer, and audit while the server is quiet."


@dataclass(frozen=True)
class _Meeting:
    blockers: Reply
    a: Reply
    b: Reply
    shared: bool
    """Whether they shared a batch: both had to wait, and their replies came too close for two steps."""


class _Queue:
    """Brings a request of A's and one of B's into one batch, by queueing them behind long prompts of A's."""

    def __init__(self, client: Client, route: Route) -> None:
        self._client, self._route = client, route
        self._busy = self._step = math.inf

    async def measure(self) -> None:
        for _ in range(2):
            self._busy = min(self._busy, (await self._block()).seconds)
            short = await self._route.ask(self._client, self._client.settings.b, fresh_prompt(_PROBE_TOKENS))
            self._step = min(self._step, short.seconds)

    def _block(self) -> Awaitable[Reply]:
        settings = self._client.settings
        prompts = [fresh_prompt(settings.prompt_tokens) for _ in range(_BLOCKERS)]
        return self._client.post(settings.a, self._route.path, _body(self._route, prompts))

    async def meet(self, body_a: Body, body_b: Body) -> _Meeting:
        client, path, start = self._client, self._route.path, time.perf_counter()

        async def after(share: float, request: Awaitable[Reply]) -> tuple[Reply, float]:
            await asyncio.sleep(share * self._busy)
            return await request, time.perf_counter() - start

        outcomes = await asyncio.gather(
            after(0, self._block()),
            after(0.4, client.post(client.settings.a, path, body_a)),
            after(0.6, client.send(client.settings.b, "POST", path, body_b)),
            return_exceptions=True,
        )
        (blockers, freed), (a, a_done), (b, b_done) = map(_unwrap, outcomes)
        return _Meeting(blockers, a, b, b_done - b.seconds < freed and abs(a_done - b_done) < self._step)


def _unwrap(outcome: tuple[Reply, float] | BaseException) -> tuple[Reply, float]:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _body(route: Route, prompt: str | list[Any]) -> Body:
    if route.path == "/generate":
        return route.body("") | {"text": prompt}
    # Stock SGLang stops if a request ends with no KV, as an empty prompt would after one token.
    return route.body("") | {"prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 3}


async def check_empty_prompt(client: Client, route: Route, name: str) -> Finding:
    """A row of no tokens has no last state of its own, and stock SGLang gives it the previous row's."""
    queue, b = _Queue(client, route), client.settings.b
    await queue.measure()
    outcomes: list[str] = []
    for form in _EMPTY_FORMS:
        control = await client.send(b, "POST", route.path, _body(route, form[1:]))
        if control.status in _REFUSED and outcomes:
            continue  # the server takes no token ids
        if not control.ok:
            raise ProbeError(client.describe(control))
        finding = await _try_empty(client, route, queue, form, control)
        if finding.verdict is not Verdict.ISOLATED:
            return finding
        outcomes.append(finding.evidence)
    await route.ask(client, b, fresh_prompt(_PROBE_TOKENS))
    return Finding(
        name, Verdict.ISOLATED, " ".join([*dict.fromkeys(outcomes), "The server went on serving."])
    )


async def _try_empty(client: Client, route: Route, queue: _Queue, form: list[Any], control: Reply) -> Finding:
    for _ in range(_MAX_TRIALS):
        met = await queue.meet(_body(route, fresh_prompt(_PROBE_TOKENS)), _body(route, form))
        if met.b.status in _REFUSED:
            evidence = "B's empty prompt was refused, and the same request without it was served."
            return Finding(EMPTY_PROMPT, Verdict.ISOLATED, evidence)
        if not met.b.ok:
            raise ProbeError(client.describe(met.b))
        got, own = _top_logprobs(met.b, 0), _top_logprobs(met.b, 1)
        of_a = [_top_logprobs(met.a, 0), *(_top_logprobs(met.blockers, row) for row in range(_BLOCKERS))]
        if not _same(got, own) and any(_same(got, theirs) for theirs in of_a):
            return Finding(
                EMPTY_PROMPT, Verdict.LEAK, "B's empty prompt got A's next token and its logprobs."
            )
        counts = [reply.find("usage", "prompt_tokens") for reply in (control, met.b)]
        if all(isinstance(count, int) for count in counts) and counts[1] > counts[0]:
            return Finding(
                EMPTY_PROMPT, Verdict.ISOLATED, "The server gave B's empty prompt a token of its own."
            )
    evidence = f"The server answered a prompt of no tokens {_MAX_TRIALS} times, but never with A's logprobs."
    return Finding(EMPTY_PROMPT, Verdict.INCONCLUSIVE, evidence, _LONGER_QUEUE)


def _top_logprobs(reply: Reply, choice: int) -> list[float]:
    top = reply.find("choices", choice, "logprobs", "top_logprobs", 0)
    return sorted(_numbers(list(top.values()))) if isinstance(top, dict) else []


def _same(one: list[float], other: list[float]) -> bool:
    return bool(one) and len(one) == len(other) and _distance(one, other) < 1e-5


async def check_values(client: Client, route: Route, name: str) -> Finding:
    """Compare what B gets beside A with what it gets alone, on the scale of the gap between two prompts."""
    a, b = client.settings.a, client.settings.b
    field = "hidden_states" if name == HIDDEN_STATES else "input_token_logprobs"
    # Asking for all the prompt's logprobs also keeps the prefix cache out of it.
    asks = {"return_logprob": True, "logprob_start_len": 0, "return_hidden_states": name == HIDDEN_STATES}
    body_a, body_b = (_body(route, fresh_prompt(_PROBE_TOKENS)) | asks for _ in range(2))

    def values(reply: Reply) -> list[float]:
        if not reply.ok:
            raise ProbeError(client.describe(reply))
        return list(_numbers(reply.find("meta_info", field)))

    first = await client.send(b, "POST", route.path, body_b)
    if first.status in _REFUSED:
        return Finding(name, Verdict.SKIPPED, f"Not served: {client.describe(first)}")
    alone = values(first)
    noise = _distance(alone, values(await client.post(b, route.path, body_b)))
    gap = _distance(alone, values(await client.post(a, route.path, body_a)))
    if not gap > 10 * noise:
        evidence = "The control did not fire: B's values for one prompt vary too much to tell it from A's."
        return Finding(name, Verdict.INCONCLUSIVE, evidence, "Run the audit again while the server is quiet.")

    queue, shared = _Queue(client, route), 0
    await queue.measure()
    for _ in range(_MAX_TRIALS):
        met = await queue.meet(body_a, body_b)
        beside = values(met.b)
        if len(beside) != len(alone) or _distance(beside, alone) > gap / 2:
            return Finding(name, Verdict.LEAK, "Beside A's requests, B got other values than it gets alone.")
        shared += met.shared
        if shared == _SHARED_TRIALS:
            return Finding(name, Verdict.ISOLATED, f"B got its own values {shared} times in a batch with A.")
    evidence = f"The control did not fire: A and B shared a batch in {shared} of {_MAX_TRIALS} trials."
    return Finding(name, Verdict.INCONCLUSIVE, evidence, _LONGER_QUEUE)


def _numbers(value: Any) -> Iterator[float]:
    """Yield the finite floats in nested lists. Token ids, which are integers, are left out."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, float) and math.isfinite(item):
            yield item


def _distance(one: list[float], other: list[float]) -> float:
    """The mean difference over their common length, or NaN if there is none to take."""
    with contextlib.suppress(statistics.StatisticsError, OverflowError):
        return statistics.fmean(abs(x - y) for x, y in zip(one, other, strict=False))
    return math.nan
