"""What an audit found, and its JSON form."""

import dataclasses
import json
from dataclasses import dataclass, field
from enum import StrEnum

from kvguard.audit.statistics import Comparison, Plan

FORMAT_VERSION = 1
NOT_ASKED = "Not among the routes that were asked for."


class Verdict(StrEnum):
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    ISOLATED = "isolated"
    SKIPPED = "skipped"
    """Of one check only: the server does not have the feature, or the check was not asked for."""


@dataclass(frozen=True)
class Samples:
    """One value a trial for each of its four requests."""

    a_first: list[float]
    a_repeat: list[float]
    b_same: list[float]
    b_fresh: list[float]


@dataclass(frozen=True)
class Measurement:
    trials: int
    control: Comparison
    """A's own repeat against a miss. For routing, how often B stays on its replica unless A has acted."""
    cross: Comparison
    """B's copy of A's prompt against a miss."""
    seconds: Samples | None = None
    cached_tokens: Samples | None = None


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    evidence: str
    advice: str | None = None
    """What would settle a check that was inconclusive, or not asked for."""
    measurement: Measurement | None = None

    @classmethod
    def failed(cls, check: str, error: Exception) -> "Finding":
        advice = "Remove the cause of that error and run the audit again."
        return cls(check, Verdict.INCONCLUSIVE, f"A request failed: {error}", advice)


@dataclass(frozen=True)
class Subject:
    """One audited server, as its status describes it."""

    url: str
    kvguard: str | None = None
    sglang: str | None = None
    policy: str | None = None
    """The fingerprint of the policy in force."""
    guarded: list[str] = field(default_factory=list)
    given_up: list[str] = field(default_factory=list)
    error: str | None = None

    def __str__(self) -> str:
        if self.error is not None:
            return f"{self.url}: {self.error}"
        versions = f"kvguard {self.kvguard}" + (f", SGLang {self.sglang}" if self.sglang else "")
        lists = (("Guarded", self.guarded), ("Given up", self.given_up))
        listed = "".join(f" {name}: {'; '.join(items)}." for name, items in lists if items)
        return f"{self.url}: {versions}, policy {self.policy}.{listed}"


@dataclass(frozen=True)
class Report:
    url: str
    model: str | None
    started: str
    seconds: float
    requests: int
    prompt_tokens: int
    alpha: float
    same_caller: bool
    plan: Plan
    findings: list[Finding]
    finished: str = ""
    kvguard: str = ""
    """The version of the audit itself."""
    servers: list[Subject] = field(default_factory=list)
    """As they were at the start. Empty without a metrics key."""

    @property
    def verdict(self) -> Verdict:
        verdicts = {finding.verdict for finding in self.findings}
        if Verdict.LEAK in verdicts:
            return Verdict.LEAK
        measured = any(f.measurement and f.verdict is Verdict.ISOLATED for f in self.findings)
        return Verdict.ISOLATED if measured and Verdict.INCONCLUSIVE not in verdicts else Verdict.INCONCLUSIVE

    @property
    def summary(self) -> str:
        made = [finding for finding in self.findings if finding.verdict is not Verdict.SKIPPED]
        share = f"{sum(finding.verdict is self.verdict for finding in made)} of {len(made)} checks"
        text = {
            Verdict.LEAK: f"{share} found something open that should be private.",
            Verdict.INCONCLUSIVE: f"No leak was found, but {share} could not rule one out.",
            Verdict.ISOLATED: f"All {len(made)} checks passed. On every route A saw its own cache hits, and "
            f"B's AUC for A's prompts is below {self.plan.effect:g}.",
        }[self.verdict]
        if any(finding.evidence == NOT_ASKED for finding in self.findings):
            text += " Only the routes that were asked for were checked."
        routing = [finding.verdict for finding in self.findings if finding.check.startswith("routing")]
        if set(routing) == {Verdict.SKIPPED}:
            text += " Routing was not checked, so this says nothing about a fleet."
        return text + (" A and B used the same key and headers." if self.same_caller else "")

    def to_json(self) -> str:
        head = {"version": FORMAT_VERSION, "verdict": self.verdict, "summary": self.summary}
        return json.dumps(head | dataclasses.asdict(self), indent=1, allow_nan=False) + "\n"
