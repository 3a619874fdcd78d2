"""All that the flags, the model's configuration and the policy hold against a start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvguard.policy import Policy
from kvguard.sglang.flags import features
from kvguard.sglang.flags.launch import Launch
from kvguard.sglang.flags.obstacle import Cause, Level, Obstacle, in_the_way
from kvguard.sglang.pools import families, kinds
from kvguard.sglang.preflight import settings


@dataclass(frozen=True)
class Report:
    obstacles: Sequence[Obstacle]
    """What stops the start under this policy."""
    check_pages: bool
    pool: str | None = None
    """None if SGLang did not get as far as the model."""
    features: Sequence[str] = ()
    given_up: Sequence[str] = ()

    @property
    def level(self) -> Level:
        """The best that the launch gets as it is, or with `check_pages = false` if nothing else will do."""
        if in_the_way(self.obstacles, check_pages=False):
            return Level.REFUSED
        unchecked = any(obstacle.cause is Cause.UNCHECKED for obstacle in self.obstacles)
        return Level.NAMESPACES_ONLY if unchecked or not self.check_pages else Level.GUARDED


def judge(server_args: Any, policy: Policy) -> Report:
    """Resolve the arguments and read the model's configuration. SGLang's own errors pass through."""
    launch, pools = Launch(server_args), kinds.predicted(server_args)
    found = [
        *features.obstacles(server_args),
        *families.obstacles(pools, launch, policy),
        *settings.obstacles(launch, policy),
        *settings.prefix_obstacles(server_args, policy),
    ]
    return Report(
        in_the_way(found, policy.guard.check_pages),
        policy.guard.check_pages,
        pools.name,
        features.in_force(server_args),
        list(families.given_up(pools, policy)),
    )
