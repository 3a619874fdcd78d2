"""Whether what A has sent decides which replica serves B. B's own cache tells B where it is.

B sends a short *opening*, and keeps the replica that served it busy. Then B sends a prompt five times as
long, with that opening. It hits only if it lands on the same replica. A cache-aware router ignores so short a
match and picks an idler replica, unless A has sent the whole prompt: then all of B's requests follow A's.
"""

import dataclasses
import random
from collections.abc import Callable, Sequence

from kvguard.audit.client import Client, ProbeError
from kvguard.audit.findings import Finding, Measurement, Verdict
from kvguard.audit.routes import Route, cached_tokens, fresh_prompt
from kvguard.audit.statistics import Plan, compare_order, compare_outcomes

CHECK = "routing"
_ROUTES = ("/v1/completions", "/v1/chat/completions")
"""Every router carries these, and each reads their prompts in its own way."""
_NATIVE = "/generate"
"""It reports hits even without --enable-cache-report."""
_OPENING_PART = 5
_BUSY_TOKENS = 256
_CONTROL_REPEATS = 16
_EARLY_LOOK = 16
"""Most servers give the same outcome in every trial, which settles the matter sooner than times can."""


def routes_to_check(routes: Sequence[Route]) -> dict[str, list[Route]]:
    """For each check, its route and the one that stands in for it if it reports no hits."""
    native = [route for route in routes if route.path == _NATIVE]
    return {f"{CHECK}: {route.path}": [route, *native] for route in routes if route.path in _ROUTES}


async def check_first(
    client: Client, routes: Sequence[Route], check: str, plan: Plan, advance: Callable[[], None]
) -> Finding:
    """Check the first of these routes on which B is told of its hits."""
    finding = await check_routing(client, routes[0], check, plan, advance)
    for other in routes[1:]:
        if finding.verdict is Verdict.SKIPPED:
            finding = await check_routing(client, other, check, plan, advance)
            finding = dataclasses.replace(finding, evidence=f"On {other.path}: {finding.evidence}")
    return finding


async def check_routing(
    client: Client, route: Route, check: str, plan: Plan, advance: Callable[[], None]
) -> Finding:
    tokens = client.settings.prompt_tokens // _OPENING_PART
    if (floor := await _largest_miss(client, route, tokens)) is None:
        evidence = f"B was never told of a hit on its own {tokens}-token prompt, so it cannot locate itself."
        advice = "Start the servers with --enable-cache-report, or raise --prompt-tokens above 10 pages."
        return Finding(check, Verdict.SKIPPED, evidence, advice)
    stayed: dict[bool, list[bool]] = {True: [], False: []}
    """By whether A had sent the prompt."""
    looks = (_EARLY_LOOK, *plan.looks)
    plan = plan.with_looks(looks)
    for look in looks:
        while len(stayed[True]) < look:
            for known in random.SystemRandom().sample([True, False], 2):
                stayed[known].append(await _cached_after_opening(client, route, tokens, known) > floor)
            advance()
        # The control only records how often B stayed. `_largest_miss` has shown that a hit is reported.
        control = compare_order(stayed[False], plan.confidence)
        seen = Measurement(look, control, compare_outcomes(stayed[True], stayed[False], plan.confidence))
        evidence = (
            f"B stayed on one replica in {sum(stayed[True])} of {look} trials if A had sent its prompt, "
            f"and in {sum(stayed[False])} if not."
        )
        if plan.detects(seen.cross):
            return Finding(
                check, Verdict.LEAK, f"{evidence} The router goes by A's prompts.", measurement=seen
            )
        if 1 - plan.effect < seen.cross.low and seen.cross.high < plan.effect:
            return Finding(check, Verdict.ISOLATED, evidence, measurement=seen)
    return Finding(check, Verdict.INCONCLUSIVE, evidence, f"Raise --max-trials to {4 * look}.", seen)


async def _largest_miss(client: Client, route: Route, tokens: int) -> int | None:
    """The control. Return the count above which a reply is a hit, or None if B's repeats report none."""
    b, opening = client.settings.b, fresh_prompt(tokens)
    # A miss reports the chat template once that is cached, and a letter or two that match by chance.
    misses = [await route.ask(client, b, text) for text in (fresh_prompt(tokens), opening)]
    floor = max(map(cached_tokens, misses)) + tokens // 2
    for _ in range(_CONTROL_REPEATS):
        if cached_tokens(await route.ask(client, b, opening)) > floor:
            return floor
    return None


async def _cached_after_opening(client: Client, route: Route, tokens: int, known: bool) -> int:
    """The two kinds of trial differ in nothing but whether A's prompt is B's."""
    a, b, whole = client.settings.a, client.settings.b, client.settings.prompt_tokens
    opening = fresh_prompt(tokens)
    prompt = f"{opening} {fresh_prompt(whole - tokens)}"
    await route.ask(client, a, prompt if known else fresh_prompt(whole))
    await route.ask(client, b, opening)
    lasting = route.body(opening) | {"stream": True}
    if route.path == _NATIVE:
        lasting["sampling_params"] = {"max_new_tokens": _BUSY_TOKENS, "ignore_eos": True}
    else:
        lasting |= {"max_tokens": _BUSY_TOKENS, "ignore_eos": True}
    async with client.stream(b, route.path, lasting) as busy:
        if not busy.is_success:
            raise ProbeError(f"a streamed request got HTTP {busy.status_code}")
        # Held in a variable, since closing the iterator would hang up.
        chunks = busy.aiter_raw()
        await anext(chunks, None)
        return cached_tokens(await route.ask(client, b, prompt))
