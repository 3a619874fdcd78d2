import functools
import os
import threading
import time
from types import SimpleNamespace

import pytest

from kvguard.serving.fairness.grammars import Lanes
from kvguard.serving.fairness.sandbox import Sandbox
from kvguard.sglang.scheduler import grammars, patterns


def test_the_sandbox_outlives_a_crash_a_hang_and_a_glutton():
    sandbox = Sandbox()
    try:
        for work in (os.abort, functools.partial(time.sleep, 600), functools.partial(bytearray, 2**30)):
            assert not sandbox.survives(work, 0.5, 2**28)
        assert sandbox.survives(functools.partial(bytearray, 2**20), 60, 2**28)
    finally:
        sandbox.close()


def test_one_tenant_cannot_take_all_compile_threads():
    lanes, release = Lanes(total=3, each=2), threading.Event()
    stuck = [lanes.submit("acme", release.wait) for _ in range(10)]
    try:
        assert lanes.submit("globex", lambda: "compiled").result(30) == "compiled"
        with pytest.raises(ZeroDivisionError):
            lanes.submit("globex", lambda: 1 / 0).result(30)
        assert stuck.pop().cancel()
    finally:
        release.set()
    assert all(future.result(30) for future in stuck)


def test_the_scheduler_waits_for_grammars_only_when_it_has_no_step_to_run():
    manager = SimpleNamespace(grammar_backend=None, SGLANG_GRAMMAR_POLL_INTERVAL=0.005)
    scheduler = SimpleNamespace(grammar_manager=manager, dp_tp_cpu_group=None)
    guard, waits = grammars.Grammars(scheduler, Sandbox()), []
    for scheduler.forward_ct in (1, 2, 2, 3):
        guard.poll(lambda: waits.append(manager.SGLANG_GRAMMAR_POLL_INTERVAL) or [])
    assert [wait == 0.005 for wait in waits] == [False, False, True, False]


def test_a_stop_pattern_that_times_out_on_another_rank_ends_the_request_here_too():
    def outcome(elsewhere):
        req = SimpleNamespace(kvguard=SimpleNamespace(namespace=SimpleNamespace(salt="s", tenant="acme")))
        ranks = SimpleNamespace(highest=lambda values: [max(*values, elsewhere)])
        return patterns.StopPatterns(ranks).check(req, lambda: False), getattr(req, "finished_reason", None)

    assert outcome(0) == (False, None)
    stops, reason = outcome(1)
    assert stops and reason.status_code == 400
