"""A prefill server, a decode server and sglang-router before them, for the length of a `with` block."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import httpx
import psutil
import torch

from kvguard.testing.faults import Faults
from kvguard.testing.ports import free_port
from kvguard.testing.server import Server, StartError, serve

TransferFault = Literal[
    # On the prefill server, in its next write:
    "flipped_bit",
    "misplaced_pages",  # they land in reverse order
    "stalled_write",  # it waits for `resume`, while later requests pass it
    "held_write",  # it waits for `resume`, and all later writes wait behind it
    "slow_write",  # the same, until the next prompt has been computed to its end
    "stale_state",  # the KV is written, but not the indexer's keys, the window or the Mamba state
    # On the decode server:
    "handed_in_use",  # the next request is given a page of one that is running
    "lowest_pages_first",  # the free list is sorted
    "early_release",  # as in stock SGLang once its timeout has passed, until the next `resume`
    # On both:
    "same_room",  # the next request gets the room `value`, whoever sent it
    "keep_pages",  # no fault: the next transfer's pages are kept, as sent or as received, for `kept_pages`
]


class TransferFaults(Faults):
    """The injector in a prefill or a decode scheduler."""

    def arm_transfer(self, kind: TransferFault, value: int = 0) -> None:
        self._ask("transfer", action=kind, value=value)

    def kept_pages(self) -> dict[str, Any]:
        """Return the `pages` of each buffer and, from a prefill server, the bytes `sent` since."""
        kept: dict[str, Any] = torch.load(self._ask("transfer", action="kept_pages"))
        return kept

    def resume(self) -> None:
        self._ask("transfer", action="resume")

    def stage(self) -> Literal["armed", "stalled", "fired"]:
        """Say how far the last transfer fault has got. A write has "fired" once it has succeeded."""
        stage: Literal["armed", "stalled", "fired"] = self._ask("transfer", action="stage")
        return stage


@dataclass(frozen=True)
class Pair:
    router: Server
    prefill: Server
    decode: Server
    bootstrap_port: int
    threads: ThreadPoolExecutor

    def send(self, server: Server, key: str, body: dict[str, Any], room: int) -> Future[httpx.Response]:
        """Send `/generate` to one of the two as a router would, but with a room of the caller's choice."""
        meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
        return self.threads.submit(server.post, "/generate", key, meeting | {"bootstrap_room": room} | body)


@contextlib.contextmanager
def serve_pair(
    model: Path,
    *flags: str,
    policy: Path,
    decode_flags: Sequence[str] = (),
    prefill_flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> Iterator[Pair]:
    """Run all three, guarded and with injectors. The router does not retry, so that every error shows.

    Mooncake listens on every interface, so this refuses to run where there is any but loopback.
    """
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        raise StartError("a pair needs a network namespace with loopback alone: see `unshare --net`")
    port = free_port()
    flags = ("--disaggregation-transfer-backend", "mooncake_tcp", *flags)
    flags += ("--disaggregation-bootstrap-port", str(port))
    env = {**(env or {}), "KVGUARD_PREFILL_SERVERS": f"127.0.0.1:{port}"}
    with ThreadPoolExecutor(64) as threads, contextlib.ExitStack() as stack:

        def start(mode: str, *own: str) -> Server:
            server = serve(
                model, *flags, *own, "--disaggregation-mode", mode, policy=policy, env=env, faults=True
            )
            return stack.enter_context(server)

        with ThreadPoolExecutor(2) as starters:
            starts = (
                starters.submit(start, "prefill", *prefill_flags),
                starters.submit(start, "decode", *decode_flags),
            )
        prefill, decode = (started.result() for started in starts)
        yield Pair(stack.enter_context(_route(prefill, decode, port)), prefill, decode, port, threads)


@contextlib.contextmanager
def _route(prefill: Server, decode: Server, bootstrap_port: int) -> Iterator[Server]:
    port, folder = free_port(), decode.folder / "router"
    folder.mkdir()
    command = [
        *(sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"),
        *("--prefill", prefill.url, str(bootstrap_port), "--decode", decode.url, "--policy", "round_robin"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        *("--prefill-policy", "manual", "--history-backend", "none"),
        *("--disable-retries", "--disable-circuit-breaker", "--disable-health-check"),
    ]
    url = f"http://127.0.0.1:{port}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with (
        open(folder / "server.log", "wb") as log,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
    ):
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            router = Server(url, folder, process, http)
            _wait_for_workers(router)
            yield router
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_for_workers(router: Server) -> None:
    deadline = time.monotonic() + 120
    while router.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if router.get("/readiness").is_success:
                return
        time.sleep(0.2)
    raise StartError(f"the router did not come up:\n{router.log()[-8000:]}")
