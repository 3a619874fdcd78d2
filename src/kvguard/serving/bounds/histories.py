"""One tenant's open sessions, and the turns that they remember."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

MAX_HISTORY_TOKENS = 2**24
"""Over all of a tenant's sessions. Each turn keeps its whole prompt, the earlier turns included."""
MIN_TURN_TOKENS = 1024
"""What a turn counts as at least, since it keeps much beside its tokens."""


@dataclass(frozen=True, slots=True)
class _Turn:
    session: str
    rid: str
    parent: int | None
    tokens: int


class Histories:
    """It holds ids only. The caller drops the turns that `add` and `forget_after` return."""

    def __init__(self) -> None:
        self.sessions: dict[str, dict[str, int]] = {}
        """Each session's turns, oldest first. It maps a request id, which may recur, to a unique number."""
        self._turns: OrderedDict[int, _Turn] = OrderedDict()
        self._numbers = itertools.count()
        self._tokens = 0

    def open(self, session: str) -> None:
        self.sessions[session] = {}

    def close(self, session: str) -> None:
        self.forget_after(session, None)
        del self.sessions[session]

    def add(self, session: str, rid: str, parent: str | None, tokens: int) -> list[tuple[str, str]]:
        """Return the session and id of each old turn that had to make room."""
        own = self.sessions[session]
        turn = _Turn(session, rid, None if parent is None else own.get(parent), max(tokens, MIN_TURN_TOKENS))
        if rid in own:
            self._forget(own[rid])
        dropped = []
        while self._turns and self._tokens + turn.tokens > MAX_HISTORY_TOKENS:
            oldest = self._forget(next(iter(self._turns)))
            dropped.append((oldest.session, oldest.rid))
        own[rid] = next(self._numbers)
        self._turns[own[rid]] = turn
        self._tokens += turn.tokens
        return dropped

    def forget_after(self, session: str, rid: str | None) -> list[str]:
        """Forget the turns that descend from `rid`, or all without one, and return their ids."""
        own = self.sessions[session]
        line = {own.get(rid, -1)} if rid is not None else None
        forgotten = []
        for number in list(own.values()):
            if line is None or self._turns[number].parent in line:
                forgotten.append(self._forget(number).rid)
                if line is not None:
                    line.add(number)
        return forgotten

    def _forget(self, number: int) -> _Turn:
        turn = self._turns.pop(number)
        del self.sessions[turn.session][turn.rid]
        self._tokens -= turn.tokens
        return turn
