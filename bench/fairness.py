"""A light tenant beside a flood, on a guarded server and on a stock one, in alternating runs.

python bench/fairness.py [--model FOLDER] [--rounds N] [--no-page-checks] [flags of sglang serve]

Both servers get the same requests at the same times, and compute the same tokens. The light tenant's
requests are spread over the first half of the time that the flood takes alone.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from results import open_policy, plot, save, spread

from kvguard.testing import Server, serve, tiny_model
from kvguard.testing.server import bearer, greedy

POOL_TOKENS = 2048
FLOODS = {
    # Requests, prompt tokens and new tokens. Each long generation asks for half of the pool.
    "300 prompts": (300, 32, 32),
    "long generations": (4, 16, POOL_TOKENS // 2 - 24),
}
LIGHT_REQUESTS, LIGHT_PROMPT, LIGHT_NEW_TOKENS = 10, 32, 4
TARGETS = {"ttft_p95_ratio": 0.2, "throughput_ratio": 0.95}


def first_token_seconds(server: Server, key: str, prompt: list[int], at: float) -> float:
    time.sleep(max(at - time.perf_counter(), 0))
    body, start = greedy(prompt, LIGHT_NEW_TOKENS) | {"stream": True}, time.perf_counter()
    with server.http.stream("POST", "/generate", json=body, headers=bearer(key)) as response:
        times = [time.perf_counter() for line in response.raise_for_status().iter_lines() if line]
    return times[0] - start


def run(server: Server, keys: list[str], flood: tuple[int, int, int], seed: str, span: float | None):
    """Return the seconds that everything took, and the light tenant's times to first token."""
    count, length, new_tokens = flood
    rng = random.Random(seed)
    batch = greedy([], new_tokens) | {
        "input_ids": [rng.choices(range(100, 30000), k=length) for _ in range(count)]
    }
    start = time.perf_counter()
    with ThreadPoolExecutor(1 + LIGHT_REQUESTS) as pool:
        flooding = pool.submit(server.post, "/generate", keys[0], batch)
        light = [
            pool.submit(
                first_token_seconds,
                server,
                keys[1],
                rng.choices(range(100, 30000), k=LIGHT_PROMPT),
                start + span * (number + 1) / LIGHT_REQUESTS,
            )
            for number in range(LIGHT_REQUESTS if span else 0)
        ]
        flooding.result().raise_for_status()
        waits = [future.result() for future in light]
    return time.perf_counter() - start, waits


def compare(stock: Server, guarded: Server, keys: list[str], name: str, rounds: int) -> dict:
    for server in (stock, guarded):
        run(server, keys, (16, 32, 8), f"{name} warm-up", 0.1)
    alone, _ = run(stock, keys, FLOODS[name], f"{name} alone", None)
    seconds, waits = ({server.url: [] for server in (stock, guarded)} for _ in range(2))
    for number in range(rounds):
        for server in [stock, guarded][:: 1 if number % 2 else -1]:
            took, waited = run(server, keys, FLOODS[name], f"{name} {number}", alone / 2)
            seconds[server.url].append(took)
            waits[server.url] += waited
    theirs, ours = (statistics.quantiles(w, n=20, method="inclusive")[-1] for w in waits.values())
    return {
        "stock_ttft_p95_s": round(theirs, 3),
        "guarded_ttft_p95_s": round(ours, 3),
        "ttft_p95_ratio": round(ours / theirs, 4),
        "throughput_ratio": spread([a / b for a, b in zip(*seconds.values(), strict=True)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 101), metavar="N")
    parser.add_argument("--no-page-checks", action="store_true", help="to see what fair service alone costs")
    arguments, flags = parser.parse_known_args()
    model, gpu = arguments.model or tiny_model(), torch.cuda.is_available()
    flags = ["--max-total-tokens", str(POOL_TOKENS), *(["--mem-fraction-static", "0.42"] * gpu), *flags]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        policy = open_policy(folder, "[guard]\ncheck_pages = false\n" * arguments.no_page_checks)
        stock, guarded = (
            running.enter_context(serve(model, *flags, policy=path, gpu=gpu)) for path in (None, policy.path)
        )
        keys = list(policy.tenant_keys.values())
        results = {name: compare(stock, guarded, keys, name, arguments.rounds) for name in FLOODS}
    name = "fairness" + "-no-page-checks" * arguments.no_page_checks
    save(name, {"model": model.name, "floods": FLOODS, "runs": results, "targets": TARGETS})
    series = {ratio: {name: result[ratio] for name, result in results.items()} for ratio in TARGETS}
    plot(name, "kvguard / stock, by flood", series)


if __name__ == "__main__":
    main()
