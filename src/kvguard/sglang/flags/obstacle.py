"""What stands between a launch and a guarded server, and the level that is left."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvguard.errors import UnguardedError


class Level(StrEnum):
    GUARDED = "guarded"
    NAMESPACES_ONLY = "namespaces only"
    REFUSED = "refused"


class Cause(StrEnum):
    UNSAFE = "unsafe"
    """It would leak, or break another guarantee, whether pages are checked or not."""
    UNCHECKED = "unchecked"
    """Only its pages cannot be checked, so `check_pages = false` lets it start."""
    UNTESTED = "untested"
    """No leak is known, but no test shows that namespaces stay apart."""
    SETTING = "setting"
    """The policy or the environment asks for what this server cannot do, or lacks what it needs."""
    SGLANG = "sglang"
    """SGLang would not start without kvguard either."""


@dataclass(frozen=True)
class Obstacle:
    feature: str
    passed: str
    """What the user passed, or what SGLang chose. It is one line, and holds no secret."""
    why: str
    remedy: str
    cause: Cause = Cause.UNSAFE

    def __str__(self) -> str:
        other_way = ""
        if self.cause is Cause.UNCHECKED:
            other_way = " Or set `check_pages = false` under [guard], which keeps only namespaces apart."
        return f"{self.passed} ({self.feature}): {self.why}. {self.remedy}.{other_way}"


def in_the_way(found: Iterable[Obstacle], check_pages: bool) -> list[Obstacle]:
    return [obstacle for obstacle in found if check_pages or obstacle.cause is not Cause.UNCHECKED]


def listing(obstacles: Sequence[Obstacle]) -> str:
    return "kvguard refuses to start:" + "".join(f"\n- {obstacle}" for obstacle in obstacles)


def refuse(obstacles: Sequence[Obstacle]) -> None:
    """Raise UnguardedError, with a line for each obstacle, if there is any."""
    if obstacles:
        raise UnguardedError(listing(obstacles))
