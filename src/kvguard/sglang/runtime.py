"""The one object in each scheduler that owns the policy, the page guard and the cache."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch

from kvguard.errors import UnguardedError
from kvguard.pages import Ledger, Scrubber
from kvguard.pages.copies import Copy, End
from kvguard.pages.engine import Request
from kvguard.pages.guard import PageGuard
from kvguard.pages.pool import DevicePool
from kvguard.pages.ranks import Ranks
from kvguard.pages.recovery import Healer
from kvguard.policy import Policy, PublicPrefix
from kvguard.sglang.protocols import Batch, HasAllocator, Req
from kvguard.sglang.tree.radix_cache import GuardedRadixCache


class Feature:
    """What a feature that keeps state of its own tells the rest of the scheduler."""

    def queued(self) -> Sequence[Req]:
        """Return the requests in queues that only this feature has."""
        return ()

    def running_beside(self, batch: Batch) -> Sequence[Req]:
        """Return the requests that run in other batches than this one."""
        return ()

    def held(self) -> Sequence[Req]:
        """Return the ended requests whose pages it cannot free yet."""
        return ()

    def wait_for_scrubs(self) -> None:
        """Block until the pages that were freed in this feature's own pools are zeroed."""

    def status(self) -> dict[str, int]:
        """Return this feature's counters for the status. Every rank calls this at the same step."""
        return {}

    def purge_progress(self, shares: Sequence[str]) -> dict[str, Any]:
        """Return its part of a purge's progress. Every rank calls this at the same step."""
        return {}


F = TypeVar("F", bound=Feature)
T = TypeVar("T")


@dataclass(eq=False)
class Runtime:
    policy: Policy
    cache: GuardedRadixCache
    ranks: Ranks
    guard: PageGuard | None
    healer: Healer | None
    """This and `guard` are None with `check_pages = false`."""
    scrubber: Scrubber | None
    """The first pool's scrubber. Its `wait` also waits for the other pools' scrubs."""
    forward_stream: torch.cuda.Stream | None = None
    in_force: Sequence[str] = ()
    given_up: Sequence[str] = ()
    pools: list[DevicePool] = field(default_factory=list)
    features: dict[type[Feature], Feature] = field(default_factory=dict)
    has_queues: bool = False
    """Whether a feature has queues, where requests wait before the scheduler's own."""
    next_tick: float = 0
    audited_step: int = 0
    vet: Callable[[Policy], None] = field(init=False)
    """Raises PolicyError if this server could not start with a policy's prefixes and `on_violation`."""
    tokenize: Callable[[Sequence[PublicPrefix]], dict[str, list[int]]] = field(init=False)
    """Returns, by name, the tokens of the prefixes that this server is to compute."""

    def add_pool(self, pool: DevicePool) -> None:
        """From now on the pool is checked at every step, and healed after every fault."""
        pool.has_twins = not self.ranks.alone
        self.pools.append(pool)
        if self.guard is not None:
            self.guard.pools.append(pool)

    def tags_and_scrubber(
        self, buffers: Sequence[torch.Tensor] | None, num_pages: int, page_size: int
    ) -> tuple[Ledger | None, Scrubber | None]:
        """Return a ledger and a scrubber for a further pool. Each is None if the policy turns it off."""
        return (
            self.guard.ledger.beside(num_pages, page_size) if self.guard else None,
            self.scrubber.beside(buffers) if self.scrubber and buffers else None,
        )

    def add_copy(self, feature: str, source: End[T] | None, destination: End[T] | None) -> Copy[T]:
        """Register a way in which KV moves. Call this after the last `add_pool`.

        A copy checks every pool, so the start is refused if there is a pool whose pages it does not move.
        """
        if left_behind := [pool.name for pool in self.pools if not pool.copyable]:
            raise UnguardedError(f"kvguard cannot follow {feature}'s copies of {', '.join(left_behind)}")
        return Copy(self.guard, source, destination)

    def add_feature(self, feature: Feature) -> None:
        self.features[type(feature)] = feature

    def feature(self, kind: type[F]) -> F:
        return cast(F, self.features[kind])

    def queued(self) -> list[Req]:
        return [req for feature in self.features.values() for req in feature.queued()]

    def held(self) -> list[Req]:
        return [req for feature in self.features.values() for req in feature.held()]

    def wait_for_scrubs(self) -> None:
        if self.scrubber is not None:
            self.scrubber.wait()
        for feature in self.features.values():
            feature.wait_for_scrubs()

    def settle_result(self, step: int) -> Set[Request]:
        """Read every verdict that bears on a step's result, and return the requests that have failed."""
        if self.healer is None:
            return frozenset()
        self.healer.guard.settle_result(step)
        self.healer.quarantine()
        return self.healer.guard.claims.failing

    def tidy(self) -> None:
        """Heal any damage, and delete condemned nodes.

        Call this between steps, when every allocated page has been tagged.
        """
        if self.healer is not None and self.healer.guard.damage is not None:
            self.healer.heal()
        elif self.cache.tree_core.condemned:
            self.cache.sweep()

    def level(self) -> None:
        """Give all ranks the same number of free pages. Call this just before a batch is planned."""
        if self.healer is not None:
            self.healer.level()


def runtime_of(holder: HasAllocator) -> Runtime:
    """Find the runtime. It is kept on the allocator, which scheduler, model runner and cache all share."""
    runtime: Runtime = vars(holder.token_to_kv_pool_allocator)["kvguard_runtime"]
    return runtime
