"""Every stage compiles and matches a request's grammar, and it may be too slow on any one of them."""

import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from sglang.srt.constrained.base_grammar_backend import InvalidGrammarObject

from kvguard.sglang.features.pipeline.stages import Stages
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.scheduler.grammars import TOO_COSTLY, Grammars

_COMPILED, _FAILED, _COMPILING = range(3)
"""The highest among the ranks is the state of all."""

_Compilation = tuple[Future[object], Future[object]]
"""This rank's own, and the one that SGLang waits for."""


class StageGrammars:
    """Takes the place of the grammar backend's executor."""

    def __init__(self, grammars: Grammars, stages: Stages) -> None:
        self._grammars, self._stages = grammars, stages
        self._undecided: list[_Compilation] = []
        self._in_flight: deque[tuple[list[Req], Callable[[], list[int]]]] = deque()

    def submit(self, *args: Any) -> Future[object]:
        """Return a future that is done once all stages have compiled, and that fails on all or on none."""
        own, agreed = self._grammars.submit(*args), Future[object]()
        agreed.add_done_callback(lambda _: own.cancel())
        self._undecided.append((own, agreed))
        return agreed

    def begin_iteration(self) -> None:
        if asked := self._undecided:
            self._undecided = []
            self._stages.vote([_state(own) for own, _ in asked], functools.partial(self._conclude, asked))

    def _conclude(self, asked: list[_Compilation], states: list[int]) -> None:
        for (own, agreed), state in zip(asked, states, strict=True):
            if agreed.cancelled():
                continue
            if state == _COMPILING:
                self._undecided.append((own, agreed))
            elif state != _state(own):
                agreed.set_result(InvalidGrammarObject(TOO_COSTLY))
            elif (error := own.exception()) is not None:
                agreed.set_exception(error)
            else:
                agreed.set_result(own.result())

    def launched(self, batch: Batch) -> None:
        """Only the last stage fills the masks, which takes most of the time."""
        matching = [req for req in batch.reqs if req.grammar is not None]
        self._in_flight.append((matching, self._stages.all_ranks.start(self._grammars.measure(matching))))

    def before_result(self) -> None:
        matching, wait = self._in_flight.popleft()
        self._grammars.stop(matching, wait())


def _state(own: Future[object]) -> int:
    if own.cancelled() or not own.done():
        return _COMPILING
    return _FAILED if own.exception() or isinstance(own.result(), InvalidGrammarObject) else _COMPILED
