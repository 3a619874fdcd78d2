"""How the stages of a pipeline tell each other things, without one ever waiting for a later one."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from sglang.srt.runtime_context import get_parallel

from kvguard.errors import UnguardedError
from kvguard.pages.ranks import Ranks

T = TypeVar("T")

_TAG = int.from_bytes(b"KvGd")
"""Keeps these messages apart from SGLang's own."""


class AllStages(Ranks):
    """Every rank of every stage."""

    resting = True

    def highest(self, values: Sequence[int]) -> list[int]:
        if not self.resting:  # the server would hang
            raise UnguardedError("a stage may wait for the others only while no microbatch is in flight")
        return super().highest(values)


class Stages:
    """An *iteration* takes in messages and plans one microbatch. All stages count the same iterations."""

    def __init__(self, own_group: torch.distributed.ProcessGroup | None) -> None:
        parallel = get_parallel()
        self.own_ranks = Ranks(own_group)
        world: Any = torch.distributed.new_group(backend="gloo")
        self.all_ranks = AllStages(world)
        self.iteration = 0
        self.round: int = parallel.pp_size + parallel.pp_async_batch_depth
        """After this many iterations, every stage has finished an iteration that the first has."""
        self._chain, self._place, self._count = parallel.pp_group, parallel.pp_rank, parallel.pp_size
        self._sent: deque[tuple[int, Any]] = deque()
        self._votes: deque[tuple[int, Callable[[], list[int]], Callable[[list[int]], None]]] = deque()

    @property
    def is_first(self) -> bool:
        return not self._place

    @property
    def is_voting(self) -> bool:
        return bool(self._votes)

    def decide(self, decision: Callable[[], T]) -> T:
        """Call `decision` on the first stage alone, and return its result on all."""
        decided = decision() if self.is_first else self._chain.recv_object(self._place - 1, tag=_TAG)
        if self._place + 1 < self._count:
            sends = self._chain.send_object(decided, self._place + 1, async_send=True, tag=_TAG)
            self._sent.extend((self.iteration, send) for send in sends)
        return cast(T, decided)

    def vote(self, values: Sequence[int], then: Callable[[list[int]], None]) -> None:
        """A round from now, call `then` with the highest that any rank has at each place in `values`."""
        self._votes.append((self.iteration, self.all_ranks.start(values), then))

    def begin_iteration(self) -> None:
        self.all_ranks.resting = False
        self.iteration += 1
        while self._sent and self._sent[0][0] < self.iteration - self.round:
            self._sent.popleft()[1].work.wait()
        while self._votes and self._votes[0][0] <= self.iteration - self.round:
            _, wait, then = self._votes.popleft()
            then(wait())

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Within this block, stages may wait for each other.

        That needs a round without microbatches, and this iteration's messages passed on.
        """
        self.all_ranks.resting = True
        try:
            yield
        finally:
            self.all_ranks.resting = False
