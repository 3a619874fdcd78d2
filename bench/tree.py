"""What match, insert and evict cost in kvguard's radix cache, beside stock's Python and Rust tree cores.

python bench/tree.py [--conversations N]

The same requests go to each cache in turn, with salts in the stock caches too. Page checks and scrubbing are
off: they are device work, which bench/gpu.py times. A public prefix is a node of its own on every path.
An unsalted stock cache that shares the same prefix shows what that node costs without kvguard.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections import defaultdict

from results import open_policy, plot, save, spread

from kvguard import Policy
from kvguard.testing.harness import Harness

STEM, TURN = 384, 128
ROUNDS, REQUESTS = 8, 100
OPERATIONS = {"match": "match_prefix", "insert": "checkpoint", "evict": "evict_for_alloc"}
STOCK = ("stock python", "stock rust")
PUBLIC = list(range(1, 65))


def timed(function, samples: list[int]):
    def call(*args, **kwargs):
        start = time.perf_counter_ns()
        result = function(*args, **kwargs)
        samples.append(time.perf_counter_ns() - start)
        return result

    return call


def measure(policy: Policy, tenants: int, conversations: int) -> dict[str, dict[str, list[float]]]:
    """Return each cache's median microseconds for each operation, round by round."""
    size = {"pool_tokens": conversations * STEM + 64, "page_size": 16, "context_len": STEM + TURN}
    shared = size | {"pool_tokens": conversations * (STEM - len(PUBLIC)) + 128}
    harnesses = {
        "stock python": Harness(None, salted=True, **size),
        "stock rust": Harness(None, salted=True, stock_core="rust", **size),
        "stock python, public prefix": Harness(None, **shared),
        "kvguard": Harness(policy, **size),
        "kvguard, public prefix": Harness(policy, public=[PUBLIC], **shared),
    }
    namespaces = [policy.namespace(f"tenant {number}") for number in range(tenants)]

    def send(conversation: int, turn: list[int]) -> None:
        for name, harness in random.sample(list(harnesses.items()), len(harnesses)):
            head = PUBLIC if "public" in name else []
            harness.serve(
                namespaces[conversation % tenants], head + [100 + conversation] * (STEM - len(head)) + turn
            )

    for conversation in range(conversations):
        send(conversation, [])
    gc.collect()
    gc.freeze()
    samples = {name: {operation: [] for operation in OPERATIONS} for name in harnesses}
    for name, harness in harnesses.items():
        for operation, method in OPERATIONS.items():
            setattr(harness.cache, method, timed(getattr(harness.cache, method), samples[name][operation]))
    medians, rng = defaultdict(lambda: defaultdict(list)), random.Random(0)
    for _ in range(ROUNDS):
        for _ in range(REQUESTS):
            send(rng.randrange(conversations), [rng.randrange(100)] * TURN)
        for name in harnesses:
            for operation, times in samples[name].items():
                medians[name][operation].append(statistics.median(times) / 1000)
                times.clear()
    return medians


def ratios(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    return {op: spread([a / b for a, b in zip(ours[op], theirs[op], strict=True)]) for op in OPERATIONS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--conversations", type=int, default=10_000, help="and as many tenants")
    count = parser.parse_args().conversations
    with tempfile.TemporaryDirectory() as folder:
        policy = Policy.load(open_policy(folder, "[guard]\ncheck_pages = false\nscrub = false\n").path)
        few, many = measure(policy, 10, count), measure(policy, count, count)
    to_python = {name: ratios(many[name], many["stock python"]) for name in many if name not in STOCK}
    save(
        "tree",
        {
            "conversations": count,
            "microseconds": {n: {o: spread(t) for o, t in ops.items()} for n, ops in many.items()},
            "to_stock_python": to_python,
            "to_stock_python_at_10_tenants": ratios(few["kvguard"], few["stock python"]),
            "public_to_stock_that_shares": ratios(
                many["kvguard, public prefix"], many["stock python, public prefix"]
            ),
            "to_stock_rust": ratios(many["kvguard"], many["stock rust"]),
            "many_tenants_to_10": ratios(many["kvguard"], few["kvguard"]),
            "targets": {"to_stock_python": 1.1, "match_with_public_prefix": 1.2, "many_tenants_to_10": 1.5},
        },
    )
    plot("tree", "time, as a multiple of stock's Python core", to_python, target=1.1)


if __name__ == "__main__":
    main()
