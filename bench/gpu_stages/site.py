"""What the token comparison, the fault drills and the churn share: servers, sizes, and a way to report."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_stages.answers import Answers, Tokens
from gpu_stages.report import Report
from gpu_stages.servers import Pair
from kvguard.testing import Faults


class Sizes(NamedTuple):
    """In tokens, but for `batch` and `waves`."""

    page: int
    chunk: int
    pool: int
    longest_prompt: int
    new_tokens: int
    batch: int
    waves: int


class Site:
    def __init__(self, report: Report, pair: Pair, sizes: Sizes) -> None:
        settings = pair.settings(pair.ours)
        self.pair, self.server, self.faults = pair, pair.ours, Faults(pair.ours)
        self.sizes = sizes._replace(page=settings["page_size"])
        self.acme, self.globex = pair.policy.tenant_keys.values()
        self.answers = Answers(pair.stock, fp8="fp8" in settings["kv_cache_dtype"])
        self._report = report
        report.note(sizes=self.sizes._asdict(), tolerance=self.answers.tolerance)

    def pool_is_whole(self) -> bool:
        """Wait until the server is idle. No page may be lost, listed twice, or free and not zero."""
        return self.faults.pool().items() >= {"twice": 0, "lost": 0, "residue": 0}.items()

    def conclude(
        self, what: str, checks: dict[str, bool], answers: Iterable[tuple[Tokens, Tokens]], **facts: object
    ) -> None:
        """Report named checks, and one more: that the answers are stock's."""
        tokens = self.answers.compare(answers)
        checks = checks | {"stock's tokens": tokens["worst_gap"] <= self.answers.tolerance}
        failed = [name for name, passed in checks.items() if not passed]
        line = f"{what}: {tokens['identical']} of {tokens['answers']} answers identical"
        line += f", worst gap {tokens['worst_gap']}" + "".join(f"; failed: {name}" for name in failed)
        self._report.add({"what": what, "right": not failed, "checks": checks, **tokens, **facts}, line)
