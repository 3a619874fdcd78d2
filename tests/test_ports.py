"""Nothing takes a test server's port between its choice and its use."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from sglang.srt.server_args import DP_ATTENTION_HANDSHAKE_PORT_DELTA, ZMQ_TCP_PORT_DELTA

from kvguard.testing import ports


@pytest.fixture
def only_port(monkeypatch):
    """One port to choose from, free and not reserved. It is off the step, so no other test wants it."""
    port = ports.free_port() + 4
    monkeypatch.setattr(ports, "_PORTS", range(port, port + 1))
    monkeypatch.setattr(ports, "_OFFSETS", (0, 1))
    return port


def test_no_two_servers_derive_one_port_and_the_kernel_gives_out_none():
    used = [port + offset for port in ports._PORTS for offset in ports._OFFSETS]
    lowest_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert len(set(used)) == len(used) and max(used) < lowest_ephemeral
    assert {ZMQ_TCP_PORT_DELTA, DP_ATTENTION_HANDSHAKE_PORT_DELTA} <= set(ports._OFFSETS)


def test_a_port_whose_derived_port_is_taken_is_passed_over(only_port):
    with socket.create_server(("127.0.0.1", only_port + 1)), pytest.raises(OSError, match="no port"):
        ports.free_port()
    assert ports.free_port() == only_port


def test_another_process_does_not_get_a_port_that_is_chosen_and_not_yet_bound():
    port = ports.free_port()
    code = f"import runpy; m = runpy.run_path({ports.__file__!r}); f = m['free_port']; "
    code += f"f.__globals__.update(_PORTS=range({port}, {port + 5}, 4), _OFFSETS=(0,)); print(f()); f()"
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert other.stdout == f"{port + 4}\n" and "no port" in other.stderr
