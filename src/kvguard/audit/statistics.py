"""Whether hits can be told from misses, how well, and when enough trials have been seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from kvguard.audit.settings import MIN_TRIALS, Settings

CONFIDENCE = 0.95
_LOOK_RATIO = 1.5


@dataclass(frozen=True)
class Comparison:
    p_value: float
    """One-sided: small when hits come sooner than misses."""
    auc: float
    """The chance that a hit comes sooner than a miss. At 0.5 an observer learns nothing."""
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.auc:.2f} ({self.low:.2f} to {self.high:.2f})"


def ks_test(hits: Sequence[float], misses: Sequence[float]) -> tuple[float, float]:
    """Return the statistic and p-value of the one-sided Kolmogorov-Smirnov test that hits are faster."""
    result = stats.ks_2samp(hits, misses, alternative="greater")
    return float(result.statistic), float(result.pvalue)


def compare_times(hits: Sequence[float], misses: Sequence[float], confidence: float) -> Comparison:
    """Compare times taken in pairs: `hits[i]` and `misses[i]` come from one trial and share its load."""
    trials = len(hits)
    if trials != len(misses) or trials < 2:
        raise ValueError(f"need two or more pairs, got {trials} hits and {len(misses)} misses")
    ranks = stats.rankdata(np.concatenate([hits, misses]))
    slower_misses = 1 - (ranks[:trials] - stats.rankdata(hits)) / trials
    faster_hits = (ranks[trials:] - stats.rankdata(misses)) / trials
    auc = float(faster_hits.mean())
    # DeLong's variance, with the trial as the unit.
    variance = float(np.var(slower_misses + faster_hits, ddof=1)) / trials
    # Wilson's interval for the coin with that variance stays inside [0, 1]. Where the samples do not
    # overlap the estimate is 0, and one toss a trial is the worst that an AUC's variance can be.
    tosses = auc * (1 - auc) / variance if variance > 1e-12 else trials
    spread = float(stats.t.ppf((1 + confidence) / 2, trials - 1)) ** 2 / tosses
    centre = (auc + spread / 2) / (1 + spread)
    half = math.sqrt(spread * auc * (1 - auc) + spread**2 / 4) / (1 + spread)
    return Comparison(ks_test(hits, misses)[1], auc, max(centre - half, 0), min(centre + half, 1))


def compare_order(hit_came_first: Sequence[bool], confidence: float) -> Comparison:
    """Compare races between a hit and a miss that were sent in random order."""
    wins, trials = sum(hit_came_first), len(hit_came_first)
    interval = stats.binomtest(wins, trials).proportion_ci(confidence, method="wilson")
    p_value = float(stats.binom.sf(wins - 1, trials, 0.5))
    return Comparison(p_value, wins / trials, float(interval.low), float(interval.high))


def compare_outcomes(treated: Sequence[bool], untreated: Sequence[bool], confidence: float) -> Comparison:
    """Compare yes-or-no outcomes in pairs, by a two-sided sign test. A tie counts as half in the AUC."""
    pairs, trials = list(zip(treated, untreated, strict=True)), len(treated)
    more, fewer = pairs.count((True, False)), pairs.count((False, True))
    p_value = float(stats.binomtest(more, more + fewer).pvalue) if more + fewer else 1.0
    gain, loss = (
        stats.binomtest(n, trials).proportion_ci(confidence, method="wilson") for n in (more, fewer)
    )
    low, high = float(1 + gain.low - loss.high) / 2, float(1 + gain.high - loss.low) / 2
    return Comparison(p_value, (1 + (more - fewer) / trials) / 2, low, high)


@dataclass(frozen=True)
class Plan:
    """When to test the trials so far, fixed before the first one.

    A measurement may stop only at a look: one of a few planned numbers of trials. Each look is a further
    chance of a false alarm, so the significance level is split over all of them.
    """

    looks: tuple[int, ...]
    level: float
    """What one p-value is held to: alpha, split over all measurements and looks (Bonferroni)."""
    confidence: float
    """Each interval's own confidence, chosen so that all of a measurement's hold with `CONFIDENCE`."""
    effect: float

    @classmethod
    def of(cls, settings: Settings, measurements: int) -> "Plan":
        looks = [settings.max_trials]
        while (earlier := round(looks[0] / _LOOK_RATIO)) >= MIN_TRIALS:
            looks.insert(0, earlier)
        # "Isolated" needs every measurement to pass, so the intervals need no split over measurements.
        confidence = 1 - (1 - CONFIDENCE) / len(looks)
        return cls(tuple(looks), settings.alpha / measurements / len(looks), confidence, settings.effect)

    def with_looks(self, looks: tuple[int, ...]) -> "Plan":
        """The same chances of error, split over other looks."""
        part = len(self.looks) / len(looks)
        return Plan(looks, self.level * part, 1 - (1 - self.confidence) * part, self.effect)

    def detects(self, comparison: Comparison) -> bool:
        return comparison.p_value <= self.level

    def clears(self, control: Comparison, cross: Comparison) -> bool:
        """A shared cache would look like the control, so B must be clear of that as well as of the effect."""
        return self.detects(control) and cross.high < min(self.effect, control.low)
