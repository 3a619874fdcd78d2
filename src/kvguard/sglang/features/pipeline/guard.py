"""The page guard, the healer and the cache of one stage.

A step's verdict is known only with its result. Until then even the stage that has seen a fault goes on as the
others do, and nothing that the step wrote enters the tree.
"""

from collections.abc import Sequence
from typing import Any, cast

from torch.nn.functional import pad

from kvguard.errors import UnguardedError
from kvguard.pages.engine import Request, Tree
from kvguard.pages.guard import Agreement, PageGuard
from kvguard.pages.recovery import Healer
from kvguard.pages.verdict import Faults
from kvguard.sglang.features.pipeline.stages import Stages
from kvguard.sglang.pools.allocator import AllocatorPool
from kvguard.sglang.protocols import Req
from kvguard.sglang.tree.radix_cache import GuardedRadixCache


class StageGuard(PageGuard):
    uneven = False
    """Whether this rank had another number of free pages than the first stage."""

    def is_due(self, number: int) -> bool:
        return number <= self._last_result

    def settle(self, *requests: Request, everything: bool = False) -> None:
        super().settle(everything=everything)

    def is_pending(self, request: Request) -> bool:
        """Whether the request is in a microbatch in flight, as a prompt's earlier chunks can be."""
        return any(request in gated.requests for gated in self._gated)

    def free_failed(self, request: Request, adopted_len: int) -> None:
        """Leave them to healing, since the stages may find different numbers of pages."""

    def _propose(self, found: Faults) -> Agreement:
        return found, self.ranks.start([*found.tolist(), self.ledger.saw_stray or self.uneven])


class StageHealer(Healer):
    """Repairs only at rest. Until then no microbatch is planned, and each in flight has its own checks."""

    guard: StageGuard

    def __init__(self, guard: StageGuard, tree: Tree, stages: Stages) -> None:
        super().__init__(guard, tree)
        self._stages = stages

    def check_sizes(self) -> None:
        sizes = [len(pool.ledger.tags) for pool in self.guard.pools]
        if self.guard.ranks.highest(sizes) != _negated(self.guard.ranks.highest(_negated(sizes))):
            raise UnguardedError(
                "the stages' pools differ in size, so they would plan different batches: "
                "pass --max-total-tokens and, for a Mamba model, --max-mamba-cache-size"
            )

    def audit_idle(self) -> None:
        super().audit_idle()
        if self.guard.ranks.highest([self.guard.uneven])[0]:
            self.guard.suspect()

    def quarantine(self) -> None:
        if self._stages.all_ranks.resting:
            super().quarantine()

    def heal(self) -> None:
        if self._stages.all_ranks.resting and self.guard.damage is not None:
            self.guard.uneven = False
            super().heal()

    def level(self) -> None:
        """List as many free pages as the first stage does. Page 0, which fails a request, makes up a lack."""
        pools, own = cast(list[AllocatorPool], self.guard.pools), self._stages.own_ranks
        here = [pool.available() for pool in pools]
        first = self._stages.decide(lambda: _negated(own.highest(_negated(here))))
        for pool, has, wanted in zip(pools, here, first, strict=True):
            if has != wanted:
                self.guard.uneven = True
                lacking = (wanted - has) // pool.ledger.page_size
                pool.set_free_pages(pad(pool.free_pages(), (0, lacking)))  # a negative number cuts


class StageCache(GuardedRadixCache):
    def checkpoint(self, req: Req, **kwargs: Any) -> None:
        """A prompt's chunks are cached together, at the last one's result."""
        if not self._is_pending(req):
            super().checkpoint(req, **kwargs)

    def claim_kv_row(self, req: Req) -> bool:
        if self._is_pending(req):
            req.skip_radix_cache_insert = True
        return super().claim_kv_row(req)

    def _is_pending(self, req: Req) -> bool:
        return isinstance(self._guard, StageGuard) and self._guard.is_pending(req.kvguard)


def _negated(values: Sequence[int]) -> list[int]:
    return [-value for value in values]
