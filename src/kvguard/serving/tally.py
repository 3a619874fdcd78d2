"""One request's line of the usage log, while its tokens are being counted."""

from collections.abc import Callable
from typing import NamedTuple

from kvguard.policy import Tenant

CLIENT_LEFT = 499
"""nginx's status for a request whose client went away first."""


class Tokens(NamedTuple):
    """`public` is a part of `cached`, which is a part of `prompt`."""

    prompt: int = 0
    cached: int = 0
    public: int = 0
    completion: int = 0


class Tally:
    """The line is written once all who hold the tally have released it. Whoever makes it holds it."""

    def __init__(self, write: Callable[[dict[str, object]], None], tenant: Tenant, route: str) -> None:
        self.status = 200
        self.unfinished = 0
        """Sequences that have begun, and whose last output has not come."""
        self._write, self._tenant, self._route = write, tenant, route
        self._sequences: dict[object, Tokens] = {}
        self._holders = 1

    def count(self, sequence: object, tokens: Tokens) -> None:
        """Take a sequence's totals so far. They never fall, though an abort's last output leaves some out."""
        before = self._sequences.get(sequence)
        self._sequences[sequence] = tokens if before is None else Tokens(*map(max, before, tokens))

    def hold(self) -> None:
        self._holders += 1

    def release(self, status: int | None = None) -> None:
        self.status = status or self.status
        self._holders -= 1
        if self._holders == 0:
            total = Tokens(*map(sum, zip(*self._sequences.values(), strict=True)))
            who = {"tenant": self._tenant.name, "plan": self._tenant.plan}
            counts = {f"{kind}_tokens": count for kind, count in zip(Tokens._fields, total, strict=True)}
            self._write({**who, "route": self._route, "status": self.status, **counts})
