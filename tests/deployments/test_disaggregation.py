"""Prefill/decode disaggregation. The tests with real servers are in the two disaggregation_*.py."""

import importlib.util
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvguard.errors import UnguardedError
from kvguard.pages.checksum import Checksums
from kvguard.sglang.features.disaggregation import holds
from kvguard.sglang.features.disaggregation.bootstrap import PrefillServers, Rooms
from kvguard.sglang.features.disaggregation.offered import Offered


@pytest.mark.long
def test_a_real_pair_behind_the_router():
    run_isolated("disaggregation_pair.py")


@pytest.mark.long
@pytest.mark.parametrize("which", ["not matrix", pytest.param("matrix", marks=pytest.mark.matrix)])
def test_the_layouts_that_are_deployed(which):
    run_isolated("disaggregation_layouts.py", "-m", which)


def run_isolated(file, *options):
    """Mooncake listens on every interface, so those tests get a network namespace with loopback alone."""
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated += ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]
    try:
        if importlib.util.find_spec("sglang_router") is None:
            raise ImportError("no module named sglang_router")
        subprocess.run([*isolated, sys.executable, "-c", "import mooncake.engine"], check=True)
    except (ImportError, OSError, subprocess.CalledProcessError) as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs Mooncake, sglang-router, unshare and ip: {error}"
        )
    command = [sys.executable, "-m", "pytest", "-v", str(Path(__file__).with_name(file)), *options]
    assert subprocess.run([*isolated, *command]).returncode == 0


@pytest.mark.parametrize(
    ("host", "port", "listed"),
    [
        ("prefill-0.internal", 8998, True),
        ("PREFILL-0.internal", 8998, True),
        ("192.0.2.77", 9000, True),
        ("2001:db8::1", 8998, True),
        ("[2001:db8::1]", 8998, True),
        ("prefill-0.internal", 9000, False),
        ("192.0.2.77", 8998, False),
        ("192.0.3.1", 9000, False),
        ("prefill-0.internal.example", 8998, False),
        ("prefill-0.internal@other.example", 8998, False),
        ("192.0.2.77/x", 9000, False),
        ("192.0.2.077", 9000, False),
        ("2001:db8::1%]@other.example", 8998, False),
        (["192.0.2.77"], 9000, False),
        ("192.0.2.77", 9000.0, False),
        (None, None, False),
    ],
)
def test_only_a_listed_prefill_server_can_be_named(host, port, listed):
    servers = PrefillServers(" prefill-0.internal:8998, 192.0.2.0/24:9000,[2001:db8::/64]:8998,\n")
    assert servers.has(host, port) is listed


@pytest.mark.parametrize("listed", ["", " , ", "prefill-0", "a:0", "a:http", "http://a:1", "192.0.2.1/24:1"])
def test_a_bad_list_of_prefill_servers_stops_the_start(listed):
    with pytest.raises(UnguardedError, match="KVGUARD_PREFILL_SERVERS"):
        PrefillServers(listed)


def test_a_room_in_use_is_not_forgotten_however_many_follow():
    rooms = Rooms(in_use=lambda: [1], remembered=4)
    assert all(rooms.take(room) for room in range(1, 100))
    assert not rooms.take(1)
    assert not rooms.take(99)
    assert rooms.take(2)


def test_a_room_takes_as_many_offers_as_its_first_announced():
    offered = Offered(None)
    assert [offered.accepts(1, ranks) for ranks in (2, 2, 2, 4)] == [True, True, False, False]
    assert [offered.accepts(2, ranks) for ranks in (1, 2)] == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_the_checksum_follows_bytes_and_order_but_not_addresses(dtype):
    raw = torch.randint(256, (4, 2, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pages = torch.tensor([1, 3])

    def checksums(buffers, pages):
        return Checksums(buffers).of(pages).tolist()

    right = checksums([raw.view(dtype)], pages)
    assert checksums([raw.roll(-1, 0).view(dtype)], pages - 1) == right
    assert checksums([raw.view(dtype)], pages.flip(0)) != right
    assert checksums([raw.flip(1).view(dtype)], pages) != right
    for bit in range(2 * 16 * 8):
        flipped = raw.clone()
        flipped[3].view(-1)[bit // 8] ^= 1 << bit % 8
        assert checksums([flipped.view(dtype)], pages) != right


def test_a_silent_sender_is_reminded_and_counts_as_gone_only_once_all_its_ranks_are(monkeypatch):
    for name in ("PROBE_SECONDS", "REMINDER_SECONDS", "DRAIN_SECONDS"):
        monkeypatch.setattr(holds, name, 0.05)
    reminders = []

    def gone_within(seconds):
        deadline = time.monotonic() + seconds
        while not (gone := held.sender_is_gone(7)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return gone

    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        receiver = SimpleNamespace(
            bootstrap_infos=[
                {"rank_ip": "127.0.0.1", "rank_port": s.getsockname()[1]} for s in (first, second)
            ],
            _send_abort_notification=lambda force_arm: reminders.append(force_arm),
        )
        held = holds.Holds()
        held.add(SimpleNamespace(req=SimpleNamespace(bootstrap_room=7), kv_receiver=receiver))
        for _ in range(50):
            assert reminders or not gone_within(0.2)
        assert reminders
        first.close()
        assert not gone_within(0.5)
    assert gone_within(30)
