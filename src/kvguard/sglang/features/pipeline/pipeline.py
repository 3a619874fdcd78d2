"""One stage's part of the runtime."""

from collections.abc import Sequence
from typing import Any

from kvguard.sglang.features.pipeline.grammars import StageGrammars
from kvguard.sglang.features.pipeline.guard import StageHealer
from kvguard.sglang.features.pipeline.stages import Stages
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.runtime import Feature, Runtime


class Pipeline(Feature):
    def __init__(self, runtime: Runtime, stages: Stages) -> None:
        self.stages = stages
        self.draining = False
        """Whether this iteration must plan no microbatch."""
        self._healer = runtime.healer
        self._runs_until = 0
        if isinstance(self._healer, StageHealer):
            self._healer.check_sizes()

    def attach(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.grammars = StageGrammars(scheduler.kvguard_grammars, self.stages)
        if (backend := scheduler.grammar_manager.grammar_backend) is not None:
            backend.executor = self.grammars

    def running_beside(self, batch: Batch) -> Sequence[Req]:
        others = self._scheduler.collect_inflight_reqs() - {*batch.reqs, self._scheduler.chunked_req}
        going = (req for req in others if req.kv.holds_kv and not req.finished())
        return sorted(going, key=lambda req: req.kvguard.arrival)

    def heal_or_drain(self) -> None:
        """Call before a microbatch is planned."""
        self.draining = False
        if (healer := self._healer) is None or healer.guard.damage is None:
            return
        if all(microbatch is None for microbatch in self._scheduler.mbs):
            with self.stages.at_rest():
                healer.heal()
            # Healing may have failed further requests. They end with their next step, and it goes on then.
            self._runs_until = self.stages.iteration + self.stages.round
        self.draining = self.stages.iteration >= self._runs_until
