"""A ratio from pairs of runs, with the interval that says what it can resolve."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import t as student


class Ratio(NamedTuple):
    """The geometric mean of the pairs' ratios, and its 95% confidence interval."""

    ratio: float
    low: float
    high: float
    pairs: int

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio":
        logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
        mean = statistics.fmean(logs)
        reach = student.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
        return cls(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach), len(logs))

    @property
    def resolves(self) -> float:
        """Half the interval's width, as a fraction. A smaller difference cannot be told from none."""
        return math.sqrt(self.high / self.low) - 1

    def at_least(self, target: float) -> str:
        """A target is met or missed only if the whole interval says so."""
        return "met" if self.low >= target else "missed" if self.high < target else "unresolved"

    def as_json(self) -> dict[str, float]:
        return {
            name: round(value, 6) for name, value in (self._asdict() | {"resolves": self.resolves}).items()
        }

    def __str__(self) -> str:
        return f"{self.ratio:.4f} ({self.low:.4f}, {self.high:.4f})"
