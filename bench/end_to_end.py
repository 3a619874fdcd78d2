"""Throughput and latency of a guarded server beside a stock one, in alternating runs.

python bench/end_to_end.py                                  SmolLM2, short requests
python bench/end_to_end.py --preset gpu --model FOLDER      8,192 tokens in, 1,000 out, up to 64 requests

Everything is on: keys, tickets, page checks, scrubbing, a public prefix, a reservation and expiry. No prompt
repeats, so both servers compute the same tokens. On a GPU each server takes 42% of its memory.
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

from kvguard.testing import Server, real_model, serve

PRESETS = {
    "cpu": {"tokens_in": 32, "tokens_out": 8, "concurrency": (1, 8, 32), "rounds": 6},
    "gpu": {"tokens_in": 8192, "tokens_out": 1000, "concurrency": (1, 8, 32, 64), "rounds": 6},
}
EVERYTHING = f"""
[tenants.reserving]
keys = ["sha256:{"0" * 64}"]
reserved_tokens = 64
idle_ttl = "10m"

[[public_prefixes]]
name = "unused"
token_ids = {list(range(10, 74))}
"""


def run(server: Server, keys: list[str], prompts: list[list[int]], concurrency: int, tokens_out: int):
    """Return output tokens a second, and the 95th percentile of latency."""

    def send(number: int) -> float:
        start = time.perf_counter()
        server.generate(keys[number % len(keys)], prompts[number], tokens_out)
        return time.perf_counter() - start

    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        latencies = list(pool.map(send, range(len(prompts))))
    throughput = len(prompts) * tokens_out / (time.perf_counter() - start)
    return throughput, statistics.quantiles(latencies, n=20, method="inclusive")[-1]


def compare(stock: Server, guarded: Server, keys: list[str], concurrency: int, preset: dict) -> dict:
    rng, pairs = random.Random(concurrency), []
    for number in range(preset["rounds"] + 1):
        prompts = [rng.choices(range(100, 30000), k=preset["tokens_in"]) for _ in range(max(concurrency, 3))]
        order = [stock, guarded][:: 1 if number % 2 else -1]
        results = {
            server.url: run(server, keys, prompts, concurrency, preset["tokens_out"]) for server in order
        }
        pairs.append((results[guarded.url], results[stock.url]))
    pairs = pairs[1:]  # the first pair only warms the servers up
    return {
        "stock_tokens_per_s": spread([theirs[0] for _, theirs in pairs]),
        "throughput_ratio": spread([ours[0] / theirs[0] for ours, theirs in pairs]),
        "p95_ratio": spread([ours[1] / theirs[1] for ours, theirs in pairs]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--rounds", type=int)
    arguments, flags = parser.parse_known_args()
    preset = PRESETS[arguments.preset] | ({"rounds": arguments.rounds} if arguments.rounds else {})
    model, gpu = arguments.model or real_model(), torch.cuda.is_available()
    if gpu:
        flags = ["--max-total-tokens", str(64 * 9216), "--mem-fraction-static", "0.42", *flags]
    results = {}
    for pages in ("bfloat16", "fp8_e4m3"):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            policy = open_policy(folder, EVERYTHING)
            stock, guarded = (
                running.enter_context(serve(model, "--kv-cache-dtype", pages, *flags, policy=path, gpu=gpu))
                for path in (None, policy.path)
            )
            for concurrency in preset["concurrency"]:
                keys = list(policy.tenant_keys.values())
                results[f"{pages}, {concurrency}"] = compare(stock, guarded, keys, concurrency, preset)
    save(
        "end_to_end",
        {"preset": preset, "runs": results, "targets": {"throughput_ratio": 0.99, "p95_ratio": 1.01}},
    )
    series = {
        name: {run: r[name] for run, r in results.items()} for name in ("throughput_ratio", "p95_ratio")
    }
    plot("end_to_end", "kvguard / stock, by pages and concurrency", series, target=1)


if __name__ == "__main__":
    main()
