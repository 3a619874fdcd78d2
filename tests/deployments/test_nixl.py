"""Disaggregation over NIXL. The real pair runs the same tests as over Mooncake."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvguard.sglang.features.disaggregation.nixl import await_handles
from kvguard.sglang.versions import IS_1_0


@pytest.mark.long
@pytest.mark.matrix
def test_a_real_pair_behind_the_router():
    """UCX listens on every interface, so those tests get a network namespace with loopback alone."""
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated += ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh", sys.executable]
    tests = Path(__file__).with_name("disaggregation_pair.py")
    env = os.environ | {"TRANSFER_BACKEND": "nixl", "UCX_TLS": "tcp"}
    assert (
        subprocess.run([*isolated, "-m", "pytest", "-v", "--tb=short", str(tests)], env=env).returncode == 0
    )


@pytest.mark.skipif(IS_1_0, reason="it does so itself")
@pytest.mark.parametrize(
    ("states", "failure_seen", "stock", "ours"),
    [
        (["DONE", "ERR"], False, True, False),
        (["DONE", "DONE"], True, True, True),
        (["DONE"], False, True, True),
    ],
)
def test_a_failed_write_does_not_count_as_over(states, failure_seen, stock, ours):
    """Only a batch that has settled lets an abort be acknowledged."""
    from sglang.srt.disaggregation.nixl.conn import NixlKVManager

    manager = SimpleNamespace(agent=SimpleNamespace(check_xfer_state=str))
    original = NixlKVManager._await_handles.__get__(manager)
    assert original(states, failure_seen=failure_seen)[0] == stock
    assert await_handles(manager, original, states, failure_seen=failure_seen)[0] == ours
