"""What kvguard adds to the HTTP process's time for a short request, and whether its memory stays flat.

    python bench/front.py

Runs SGLang's HTTP server in this process, over a stock scheduler, and switches kvguard's part on and off
between blocks of requests. Times are this process's CPU time less the client's. Each request comes from a
random tenant, so among 100,000 its ticket is almost never a remembered one. Writes bench/out/front.json.
"""

import argparse
import functools
import gc
import http.client
import json
import os
import pkgutil
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from results import save

from kvguard.policy import Policy, generate_key, key_digest
from kvguard.testing.ports import free_port
from kvguard.testing.server import _CPU_FLAGS, _ENVIRONMENT, _FLAGS, greedy

TARGET = 0.02
SIZES = (10, 100_000)
PROMPT = "What is the capital city of France?"
BODIES = {
    "/generate": greedy(PROMPT, 1),
    "/v1/chat/completions": {
        "model": "m",
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": 1,
    },
}


def write_policy(folder: Path, keys: list[str]) -> Path:
    lines = ["version = 1", 'secret_file = "secret"', "[tenants.users]", "keys = []", 'scope = "user"']
    lines += (f'[tenants.t{index}]\nkeys = ["{key_digest(key)}"]' for index, key in enumerate(keys[1:]))
    path = folder / f"{len(keys)}.toml"
    path.write_text("\n".join(lines) + "\n")
    return path


def spread(values: list[float]) -> dict[str, Any]:
    error = 1.96 * statistics.stdev(values) / len(values) ** 0.5
    return {"median": statistics.median(values), "mean": statistics.mean(values), "mean_within_95": error}


class Switch:
    """Puts SGLang's own functions back, or kvguard's hooks, while no request is running."""

    def __init__(self) -> None:
        from sglang.srt.entrypoints import http_server

        from kvguard.serving.identity.tickets import Tickets
        from kvguard.sglang.http.hooks import HOOKS

        self.tickets = functools.cache(Tickets)
        self.app, self.guarded = http_server.app, http_server.app.middleware_stack
        self.manager = http_server.get_global_state().tokenizer_manager
        places = [target.rpartition(".") for target in HOOKS]
        holders = [(pkgutil.resolve_name(holder), name) for holder, _, name in places]
        self.hooked = [(holder, name, getattr(holder, name)) for holder, name in holders]

    def to(self, policy: Policy | None) -> None:
        for holder, name, hooked in self.hooked:
            setattr(holder, name, hooked if policy else hooked.__wrapped__)
        self.app.middleware_stack = self.guarded if policy else self.guarded.inner
        if policy:
            tenancy = self.manager.kvguard_tenancy
            tenancy.policy, tenancy.tickets = policy, self.tickets(policy)


def serve_block(port: int, path: str, keys: list[str], count: int) -> float:
    """Return the microseconds a request takes, after a few warm-up requests that follow the switch."""
    connection, body = http.client.HTTPConnection("127.0.0.1", port), json.dumps(BODIES[path])
    for index in range(-3, count):
        if index == 0:
            began = time.process_time() - time.thread_time()
        headers = {"Authorization": f"Bearer {random.choice(keys)}", "Content-Type": "application/json"}
        connection.request("POST", path, body, headers)
        response = connection.getresponse()
        answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {answer!r}")
    spent = time.process_time() - time.thread_time() - began
    connection.close()
    return spent / count * 1e6


class Stopwatch:
    """Times authentication and the issuing of the ticket inside the running server.

    A tight loop would have warm processor caches, and would give too low a time.
    """

    def __init__(self) -> None:
        from kvguard.serving.asgi.middleware import Middleware
        from kvguard.serving.identity.tickets import Tickets

        identify, issue = Middleware.open_context, Tickets.issue
        self.requests: list[float] = []

        async def timed_identify(*args: Any) -> Any:
            began = time.perf_counter()
            context = await identify(*args)
            self.requests.append(time.perf_counter() - began)
            return context

        def timed_issue(*args: Any) -> Any:
            began = time.perf_counter()
            issued = issue(*args)
            if self.requests:
                self.requests[-1] += time.perf_counter() - began
            return issued

        Middleware.open_context, Tickets.issue = timed_identify, timed_issue

    def median(self) -> float:
        """Return the median wall time in microseconds. Reading the CPU time would itself take too long."""
        requests, self.requests = self.requests, []
        return statistics.median(requests) * 1e6


def times(
    switch: Switch, port: int, arms: dict[int, tuple[Policy, list[str]]], options: Any
) -> dict[str, Any]:
    results, stopwatch = {}, Stopwatch()
    for path in BODIES:
        whole: dict[int, list[float]] = {size: [] for size in (0, *SIZES)}
        alone: dict[int, list[float]] = {size: [] for size in SIZES}
        for _ in range(options.rounds):
            for size in random.sample(list(whole), len(whole)):
                policy, keys = arms.get(size, (None, ["unused"]))
                switch.to(policy)
                whole[size].append(serve_block(port, path, keys, options.block))
                if policy:
                    alone[size].append(stopwatch.median())
        stock = whole[0]
        results[path] = {"stock_us": spread(stock)}
        for size in SIZES:
            part = spread([ours / theirs for ours, theirs in zip(alone[size], stock, strict=True)])
            added = spread([ours / theirs - 1 for ours, theirs in zip(whole[size], stock, strict=True)])
            results[path][f"{size} tenants"] = {
                "authentication_and_ticket_us": spread(alone[size]),
                "authentication_and_ticket": part | {"target": TARGET, "met": part["median"] <= TARGET},
                "whole_front_added": added,
            }
    return results


def memory(manager: Any, count: int) -> dict[str, Any]:
    """Measure memory while tickets are issued to requests with distinct users, salts and ids."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    from kvguard.serving.identity.context import Principal
    from kvguard.sglang.http.generate import GenerateCall

    samples = []
    seed = GenerateReqInput(input_ids=[5, 6, 7])
    seed.normalize_batch_and_arguments()
    type(manager)._init_req_state.__wrapped__(manager, seed)
    tokenized = type(manager)._create_tokenized_object.__wrapped__(manager, seed, None, seed.input_ids)
    del manager.rid_to_state[seed.rid]
    for number in range(count + 1):
        seed.rid = seed.cache_salt = str(number)
        call = GenerateCall(manager, manager.kvguard_tenancy.open(Principal("users", str(number))), seed)
        call.check()
        call.enter()
        call.stamp(seed, tokenized)
        call.finish()
        if number % (count // 10) == 0:
            gc.collect()
            samples.append((psutil.Process().memory_info().rss, sys.getallocatedblocks()))
    resident, blocks = (last - first for first, last in zip(samples[1], samples[-1], strict=True))
    return {"requests": count, "resident_bytes_added": resident, "python_blocks_added": blocks}


def measure(port: int, arms: dict[int, tuple[Policy, list[str]]], options: Any) -> None:
    switch = Switch()
    results = {"time": times(switch, port, arms, options)}
    switch.to(arms[SIZES[0]][0])
    results["memory"] = memory(switch.manager, options.users)
    save("front", {"rounds": options.rounds} | results)


def run_then_exit(work: Callable[[], None], folder: tempfile.TemporaryDirectory[str]) -> None:
    status = 1
    try:
        work()
        status = 0
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        folder.cleanup()
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os._exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--block", type=int, default=15, help="requests between two switches")
    parser.add_argument("--users", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.rounds < 2 or options.block < 1 or options.users < 10:
        parser.error("needs 2 rounds, a block of 1 and 10 users, or more")

    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "secret").write_text(os.urandom(32).hex())
    keys = {size: [generate_key() for _ in range(size)] for size in SIZES}
    arms = {
        size: (Policy.load(write_policy(Path(folder.name), keys[size])), keys[size][1:]) for size in SIZES
    }
    # No process loads the plugin, so the scheduler is stock and serves both arms alike.
    os.environ.update(_ENVIRONMENT, KVGUARD_POLICY=str(arms[SIZES[0]][0].path), SGLANG_PLUGINS="none")
    os.environ["SGLANG_PLATFORM"] = "kvguard_cpu"

    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins.hook_registry import HookRegistry
    from sglang.srt.server_args import prepare_server_args

    from kvguard.sglang.hooks import attach
    from kvguard.sglang.http.hooks import HOOKS
    from kvguard.testing import tiny_model

    attach(HOOKS)
    HookRegistry.apply_hooks()
    port = free_port()
    flags = ["--model-path", str(tiny_model()), "--port", str(port), "--log-level", "error"]
    flags += [*_FLAGS, *_CPU_FLAGS]
    work = functools.partial(measure, port, arms, options)
    launch_server(prepare_server_args(flags), launch_callback=lambda: run_then_exit(work, folder))


if __name__ == "__main__":
    main()
