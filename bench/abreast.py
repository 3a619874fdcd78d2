"""CPU time for the same work, in servers that run abreast on one core.

A shared machine's speed drifts by tens of percent within seconds. Here the kernel switches between the
servers every few milliseconds, so the drift is the same for all. A second stock server shows the noise that
is left.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from paired import Ratio

from kvguard.testing import Server, serve

STOCK, CONTROL, GUARDED = "stock", "control", "kvguard"
Servers = dict[str, Server]
Seconds = dict[str, list[dict[str, float]]]
"""For each server and round, the CPU time of `http`, `scheduler` and `all` its processes."""


@contextlib.contextmanager
def start(model: Path, *flags: str, policy: Path, env: dict[str, str] | None = None) -> Iterator[Servers]:
    core = {max(os.sched_getaffinity(0))}
    with contextlib.ExitStack() as running:
        servers = {
            name: running.enter_context(serve(model, *flags, policy=path, env=env))
            for name, path in ((STOCK, None), (CONTROL, None), (GUARDED, policy))
        }
        for server in servers.values():
            for thread in (thread for process in _processes(server) for thread in process.threads()):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, core)
        yield servers


def measure(servers: Servers, work: Callable[[Server, int], object], rounds: int) -> Seconds:
    """Give all servers `work(server, round)` at once. Round 0 only warms them up."""

    def timed(server: Server, number: int) -> dict[str, float]:
        before = _spent(server)
        work(server, number)
        return {part: spent - before[part] for part, spent in _spent(server).items()}

    seconds: Seconds = {name: [] for name in servers}
    with ThreadPoolExecutor(len(servers)) as threads:
        for number in range(rounds + 1):
            futures = {name: threads.submit(timed, server, number) for name, server in servers.items()}
            for name, future in futures.items():
                seconds[name].append(future.result())
    return {name: taken[1:] for name, taken in seconds.items()}


def compare(seconds: Seconds, part: str, units: int) -> dict[str, Any]:
    """Return stock's microseconds for each of a round's `units`, and the others' time over stock's."""
    times = {name: [taken[part] for taken in rounds] for name, rounds in seconds.items()}
    ratios = {name: Ratio.of(times[name], times[STOCK]).as_json() for name in (GUARDED, CONTROL)}
    return {"stock_us": round(sum(times[STOCK]) / len(times[STOCK]) / units * 1e6), **ratios}


def bars(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, object]]:
    return {name: {run: one[name]["ratio"] for run, one in results.items()} for name in (GUARDED, CONTROL)}


def _processes(server: Server) -> list[psutil.Process]:
    root = psutil.Process(server.process.pid)
    return [root, *root.children(recursive=True)]


def _spent(server: Server) -> dict[str, float]:
    processes = _processes(server)
    # Linux's id for a process's CPU clock. psutil's times are in steps of 10 ms.
    spent = [time.clock_gettime(~process.pid << 3 | 2) for process in processes]
    (scheduler,) = (s for s, process in zip(spent, processes, strict=True) if "::schedul" in process.name())
    return {"http": spent[0], "scheduler": scheduler, "all": sum(spent)}
