"""nginx, the edge and a router before replicas that already run, on loopback, for a `with` block."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Literal

import httpx

from kvguard.testing.ports import free_port
from kvguard.testing.server import Server, StartError

RouterName = Literal["sglang_router", "smg"]

BLIND_FLAGS = (
    *("--policy", "manual", "--assignment-mode", "min_group", "--history-backend", "none"),
    *("--disable-circuit-breaker", "--disable-retries", "--health-check-endpoint", "/ready"),
    *("--health-check-interval-secs", "2", "--health-failure-threshold", "2"),
)
"""As in docs/fleets.md and the Helm chart."""

_START_SECONDS = 180
# sglang-router would import all of SGLang, for many seconds, for tracing that it can do without.
_LAUNCH = "import sys; sys.modules['sglang'] = None; from {}.launch_router import main; main()"
_KVGUARD = (sys.executable, "-m", "kvguard.cli")


@dataclass(frozen=True)
class Fleet:
    front: Server
    """nginx: the one address that tenants get."""
    edge: Server
    router: Server


def find_nginx() -> str | None:
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@contextlib.contextmanager
def serve_fleet(
    replicas: Sequence[Server], policy: Path, router_key: str, name: RouterName = "sglang_router"
) -> Iterator[Fleet]:
    with (
        serve_edge(policy) as edge,
        serve_router(replicas, router_key, *BLIND_FLAGS, name=name) as router,
        serve_nginx(edge, router, replicas) as front,
    ):
        yield Fleet(front, edge, router)


def serve_edge(policy: Path) -> contextlib.AbstractContextManager[Server]:
    def command(port: int, folder: Path) -> list[str]:
        return [*_KVGUARD, "edge", "--policy", str(policy), "--port", str(port)]

    return run_on_loopback(command)


@contextlib.contextmanager
def serve_router(
    replicas: Sequence[Server], key: str | None, *flags: str, name: RouterName = "sglang_router"
) -> Iterator[Server]:
    """With no flags, the router has its own defaults, and so routes by prompt. Only smg needs a `key`."""
    if key is None:
        flags += ("--worker-urls", *(one.url for one in replicas))

    def command(port: int, folder: Path) -> list[str]:
        metrics = ("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()))
        address = ("--host", "127.0.0.1", "--port", str(port))
        return [sys.executable, "-c", _LAUNCH.format(name), *address, *metrics, *flags]

    with run_on_loopback(command) as router:
        if key is not None:
            _register(router, replicas, key)
        _wait(router, lambda: len(healthy_workers(router)) == len(replicas))
        yield router


def _register(router: Server, replicas: Sequence[Server], key: str) -> None:
    command = [*_KVGUARD, "register", f"--router={router.url}", *(f"--url={one.url}" for one in replicas)]
    done = subprocess.run(command, env=os.environ | {"KVGUARD_ROUTER_KEY": key}, capture_output=True)
    if done.returncode:
        raise StartError(done.stderr.decode(errors="replace"))


def healthy_workers(router: Server) -> list[str]:
    return [worker["url"] for worker in router.get("/workers").json()["workers"] if worker["is_healthy"]]


def serve_nginx(
    edge: Server, router: Server, replicas: Sequence[Server]
) -> contextlib.AbstractContextManager[Server]:
    """With the shipped configuration. For a disaggregated fleet, pass the router as the only replica."""
    if (program := find_nginx()) is None:
        raise StartError("this needs nginx, such as Debian's nginx-light")

    def servers(*listed: Server) -> str:
        return " ".join(f"server {one.url.removeprefix('http://')} max_fails=0;" for one in listed)

    def command(port: int, folder: Path) -> list[str]:
        (folder / "kvguard-upstreams.conf").write_text(
            f"upstream kvguard_edge {{ {servers(edge)} keepalive 64; }}\n"
            f"upstream kvguard_router {{ {servers(router)} }}\n"
            f"upstream kvguard_replicas {{ hash $kvguard_routing_key consistent; {servers(*replicas)} }}\n"
        )
        shipped = files("kvguard.edge").joinpath("nginx.conf").read_text()
        (folder / "fleet.conf").write_text(shipped.replace("127.0.0.1:8080", f"127.0.0.1:{port}"))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        scratch = " ".join(f"{kind}_temp_path .;" for kind in kinds)
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}\n"
            f"http {{ access_log off; {scratch} include fleet.conf; }}\n"
        )
        return [program, "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]

    return run_on_loopback(command)


@contextlib.contextmanager
def run_on_loopback(command: Callable[[int, Path], list[str]]) -> Iterator[Server]:
    """Run the command that is made for a free port and a scratch folder. Yield once it answers HTTP."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with (
        tempfile.TemporaryDirectory(prefix="kvguard-") as folder,
        open(Path(folder, "server.log"), "wb") as log,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
    ):
        process = subprocess.Popen(
            command(port, Path(folder)),
            # A router would ask the model hub for each worker's tokenizer. So it asks itself, and gets a 404.
            env=environment | {"HF_ENDPOINT": url},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            server = Server(url, Path(folder), process, http)
            _wait(server, lambda: bool(server.get("/health")))
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait(server: Server, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.1)
    raise StartError(f"{server.url} did not come up:\n{server.log()[-8000:]}")
