"""Mooncake's store as HiCache's storage. The tests with real servers are in mooncake_storage.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
@pytest.mark.matrix
def test_a_real_server_with_a_real_master():
    """Mooncake listens on every interface, so those tests get a network namespace with loopback alone."""
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated += ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh", sys.executable]
    try:
        subprocess.run([*isolated, "-c", "import mooncake.store"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs Mooncake, unshare and ip: {error}"
        )
    tests = Path(__file__).with_name("mooncake_storage.py")
    assert subprocess.run([*isolated, "-m", "pytest", "-v", "--tb=short", str(tests)]).returncode == 0
