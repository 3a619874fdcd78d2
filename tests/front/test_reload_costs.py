"""What keeps a reload from holding up requests. `bench/reload.py` has the times."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from kvguard import Policy, PolicyError
from kvguard.policy import Caller, edits
from kvguard.policy.files import create
from kvguard.policy.reading import collector_paused
from kvguard.serving.background import in_background
from kvguard.serving.identity.tickets import Tickets


@pytest.fixture
def path(tmp_path):
    return create(tmp_path, ["acme", "globex"]).path


def test_the_schedulers_are_told_only_of_what_they_may_not_have(path):
    from kvguard.sglang.http.engine import SglangSchedulers

    sent, reply = [], {"replica": 0}

    async def dumper_control(request):
        sent.append(request)
        return [SimpleNamespace(response=[reply])]

    def tells(policy):
        sent.clear()
        asyncio.run(schedulers.reload(policy))
        return bool(sent)

    schedulers = SglangSchedulers(SimpleNamespace(dumper_control=dumper_control))
    assert tells(Policy.load(path))
    edits.add_key(path, Caller("tenant", "acme"))
    assert not tells(Policy.load(path))
    edits.set_tenant(path, "acme", {"weight": 2})
    assert tells(taken := Policy.load(path))

    # One replica may have taken what another refused.
    edits.set_tenant(path, "acme", {"epoch": 1})
    reply["refused"] = "no room"
    with pytest.raises(PolicyError, match="no room"):
        tells(Policy.load(path))
    del reply["refused"]
    assert tells(taken)


def test_tickets_let_go_of_a_replaced_policy_without_a_collection(path):
    policy = Policy.load(path)
    with collector_paused():
        holders = sys.getrefcount(policy)
        Tickets(policy).issue(policy.tenant("acme"), None, None)
        assert sys.getrefcount(policy) == holders


def test_threads_switch_sooner_only_while_background_work_runs():
    async def overlapping():
        return await asyncio.gather(*(in_background(sys.getswitchinterval) for _ in range(3)))

    usual = sys.getswitchinterval()
    assert max(asyncio.run(overlapping())) < usual
    assert sys.getswitchinterval() == usual
