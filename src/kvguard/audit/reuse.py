"""Whether B hits what A cached on one route, by reported counts and by time.

The timing test follows Gu et al., "Auditing Prompt Caching in Language Model APIs" (ICML 2025).
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from kvguard.audit.client import Client, ProbeError
from kvguard.audit.findings import Finding, Measurement, Samples, Verdict
from kvguard.audit.routes import Route, cached_tokens, fresh_prompt
from kvguard.audit.statistics import Plan, compare_times

# Counts come in whole pages, so one letter that matches by chance after a chat template can add a page.
_LARGEST_PAGE = 256
# A control that is surely below this AUC will not fire in any number of trials worth sending.
_DEAD_CONTROL = 0.6


@dataclass(frozen=True)
class Trials:
    seconds: Samples = field(default_factory=lambda: Samples([], [], [], []))
    cached_tokens: Samples = field(default_factory=lambda: Samples([], [], [], []))

    def __len__(self) -> int:
        return len(self.seconds.a_first)

    async def add(self, client: Client, route: Route) -> None:
        """Run one trial. After A's first request the order is random, so drift favours no side."""
        a, b, tokens = client.settings.a, client.settings.b, client.settings.prompt_tokens
        prompt = fresh_prompt(tokens)
        probes = [("a_repeat", a, prompt), ("b_same", b, prompt), ("b_fresh", b, fresh_prompt(tokens))]
        random.SystemRandom().shuffle(probes)
        replies = {
            name: await route.ask(client, caller, text)
            for name, caller, text in [("a_first", a, prompt), *probes]
        }
        for name, reply in replies.items():
            getattr(self.seconds, name).append(round(reply.seconds, 6))
            getattr(self.cached_tokens, name).append(cached_tokens(reply))

    def reported_hits(self, margin: int = 0) -> tuple[int, int]:
        """Count A's and B's hits. What misses report too is a chat template or a public prefix."""
        counts = self.cached_tokens
        floor = max(counts.a_first + counts.b_fresh) + margin
        return sum(n > floor for n in counts.a_repeat), sum(n > floor for n in counts.b_same)

    def counts_show_leak(self, plan: Plan) -> bool:
        """One hit longer than a page proves a leak. Shorter ones also occur by chance, on misses too."""
        return self.reported_hits(_LARGEST_PAGE)[1] > 0 or 0.5 ** self.reported_hits()[1] <= plan.level

    def measure(self, confidence: float) -> Measurement:
        # Each caller is compared with itself: a server may well be slower for one key.
        control = compare_times(self.seconds.a_repeat, self.seconds.a_first, confidence)
        cross = compare_times(self.seconds.b_same, self.seconds.b_fresh, confidence)
        return Measurement(len(self), control, cross, self.seconds, self.cached_tokens)


async def check_reuse(client: Client, route: Route, plan: Plan, advance: Callable[[], None]) -> Finding:
    trials = Trials()
    for look in plan.looks:
        try:
            while len(trials) < look:
                await trials.add(client, route)
                advance()
        except ProbeError as error:
            # Reported counts are exact, so a leak that they have shown stands even if the probe then fails.
            if len(trials) < 2 or not trials.counts_show_leak(plan):
                return Finding.failed(route.path, error)
        finding, settled = judge(route.path, trials, plan)
        if settled:
            break
    return finding


def judge(check: str, trials: Trials, plan: Plan) -> tuple[Finding, bool]:
    """Return the finding so far, and whether more trials would be wasted."""
    seen = trials.measure(plan.confidence)
    own_hits, cross_hits = trials.reported_hits()
    counted = (
        f"Reported hits: A {own_hits}, B {cross_hits}." if own_hits or cross_hits else "No hits reported."
    )
    if plan.detects(seen.cross):
        evidence = f"{counted} B is faster on A's prompts (p = {seen.cross.p_value:.0e})."
        return Finding(check, Verdict.LEAK, evidence, measurement=seen), True
    if trials.counts_show_leak(plan):
        return Finding(check, Verdict.LEAK, counted, measurement=seen), True
    if plan.clears(seen.control, seen.cross):
        evidence = f"{counted} Only A is faster.{_explain_stray_hits(trials) if cross_hits else ''}"
        return Finding(check, Verdict.ISOLATED, evidence, measurement=seen), True
    if plan.detects(seen.control):
        evidence = f"{counted} B's AUC may be as high as {seen.cross.high:.2f}."
        advice = f"Raise --max-trials to {4 * len(trials)}, or run the audit when the server is quieter."
    elif own_hits:
        evidence = f"{counted} The control did not fire: A's hits are not clearly faster than its misses."
        advice = "Raise --prompt-tokens, or run the audit when the server is quieter."
    else:
        evidence = f"{counted} The control did not fire: A's own repeats are not clearly faster."
        advice = 'Use a key A whose prompts are cached (not scope = "request"), or raise --prompt-tokens.'
    hopeless = not own_hits and not plan.detects(seen.control) and seen.control.high < _DEAD_CONTROL
    return Finding(check, Verdict.INCONCLUSIVE, evidence, advice, seen), hopeless


def _explain_stray_hits(trials: Trials) -> str:
    counts = trials.cached_tokens
    excess = max(counts.b_same) - max(counts.a_first + counts.b_fresh)
    return (
        f" B's count is chance: random prompts may begin like one that B itself sent. It gained at most "
        f"{excess:.0f} tokens over a miss."
    )
