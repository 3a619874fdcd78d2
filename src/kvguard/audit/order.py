"""Whether A's prompts move B ahead in the queue, the signal that PROMPTPEEK (NDSS 2025) reads."""

import asyncio
import random
from collections.abc import Callable

from kvguard.audit.client import Client
from kvguard.audit.findings import Finding, Measurement, Verdict
from kvguard.audit.routes import Route, fresh_prompt
from kvguard.audit.settings import Caller
from kvguard.audit.statistics import Plan, compare_order

CHECK = "response order"
# Short, so that the order comes from the queue and not from the work that a hit saves.
_RACER_TOKENS = 64


async def check_order(client: Client, route: Route, plan: Plan, advance: Callable[[], None]) -> Finding:
    a, b = client.settings.a, client.settings.b
    own: list[bool] = []
    other: list[bool] = []
    for look in plan.looks:
        while len(own) < look:
            prompt = fresh_prompt(_RACER_TOKENS)
            await route.ask(client, a, prompt)
            for caller, results in random.SystemRandom().sample([(a, own), (b, other)], 2):
                results.append(await _wins_race(client, route, caller, prompt))
            advance()
        seen = Measurement(look, compare_order(own, plan.confidence), compare_order(other, plan.confidence))
        counted = f"A's prompt beat a fresh one {sum(own)} times for A, {sum(other)} for B."
        if plan.detects(seen.cross):
            return Finding(CHECK, Verdict.LEAK, counted, measurement=seen)
        if plan.clears(seen.control, seen.cross):
            return Finding(CHECK, Verdict.ISOLATED, counted, measurement=seen)
        if max(seen.control.high, seen.cross.high) < plan.effect:
            evidence = "Order does not show even A's own hits, as under first come, first served."
            return Finding(CHECK, Verdict.SKIPPED, evidence, measurement=seen)
    advice = f"Raise --max-trials to {4 * len(own)}, or raise --prompt-tokens to hold the queue longer."
    return Finding(CHECK, Verdict.INCONCLUSIVE, counted, advice, seen)


async def _wins_race(client: Client, route: Route, caller: Caller, prompt: str) -> bool:
    """Queue `prompt` and a fresh one, in random order, behind a long one. Say if `prompt` returns first."""
    racers = random.SystemRandom().sample([prompt, fresh_prompt(_RACER_TOKENS)], 2)
    finished: list[str] = []

    async def run(text: str, delay: float) -> None:
        await asyncio.sleep(delay)
        await route.ask(client, caller, text)
        finished.append(text)

    blocker = run(fresh_prompt(client.settings.prompt_tokens), 0)
    outcomes = await asyncio.gather(blocker, *(run(text, 0.005) for text in racers), return_exceptions=True)
    for outcome in outcomes:
        if outcome is not None:
            raise outcome
    return next(text for text in finished if text in racers) == prompt
