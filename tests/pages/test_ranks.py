"""When tensor-parallel ranks agree, and when the scheduler waits for that. Needs no SGLang."""

import pytest
import torch

from kvguard.events import EventLog
from kvguard.pages import Ledger
from kvguard.pages.engine import Step
from kvguard.pages.guard import PageGuard
from kvguard.pages.incidents import Incidents


class TwoRanks:
    """The other rank finds nothing. `log` gets each all-reduce's start, and each wait for one."""

    alone, rank = False, 0

    def __init__(self):
        self.log = []

    def start(self, values):
        self.log.append("start")
        return lambda: self.log.append("wait") or list(values)


class EmptyPool:
    def splits(self, batch_size):
        return 1

    def check(self, step, spans, out):
        out.zero_()


@pytest.mark.parametrize("pools", [1, 2])
@pytest.mark.parametrize("fused", [False, True])
def test_the_ranks_agree_on_the_gate_while_the_forward_runs(pools, fused):
    """Fused attention's flags exist only once the forward is done, so nothing can hide their all-reduce."""
    ranks, ledger = TwoRanks(), Ledger(4, 8, 1, "cpu")
    ledger.fused = fused
    guard = PageGuard(ledger, Incidents(lambda *_: bytes(32), EventLog(None), 0, 0), ranks, list)
    guard.pools += [EmptyPool()] * pools
    ones = torch.ones(1, dtype=torch.int64)
    for number in (1, 2, 3):
        step = Step(number, [object()], ones, ones, ones, None)
        guard.check(step)
        ranks.log.append("forward launched")
        guard.launched(step, None)
        ranks.log.append("forward done")
        guard.settle_result(number)
        assert ranks.log == ["forward launched", "start", "forward done", "wait", *["start", "wait"] * fused]
        ranks.log.clear()
