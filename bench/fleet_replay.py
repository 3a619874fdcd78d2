"""Replays a production trace over simulated replicas: what does blind routing cost in hits and in balance?

python bench/fleet_replay.py conversation_trace.jsonl        the trace of Qin et al., "Mooncake", FAST 2025

The trace names no tenants, so a request's second block stands for its tenant. Block 0 is a system prompt.
Each replica is an LRU cache of blocks. Routing keys and the hashed placement are kvguard's own code.
"""

import argparse
import json
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable

from results import open_policy, plot, save

from kvguard import Policy
from kvguard.serving.identity.routing import routing_key
from kvguard.serving.placement import Placement

BLOCK = 512
TARGET = 0.95
SHARED, STICKY, HASHED = "cache-aware, one shared cache", "kvguard, router", "kvguard, hashed"


class Replica:
    def __init__(self, tokens: int) -> None:
        self.capacity, self.blocks, self.computed = tokens // BLOCK, OrderedDict(), 0

    def match(self, blocks: list) -> int:
        return next((at for at, block in enumerate(blocks) if block not in self.blocks), len(blocks))

    def serve(self, blocks: list, length: int) -> int:
        hit = min(self.match(blocks) * BLOCK, length)
        self.computed += length - hit
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return hit


def choosers(replicas: list[Replica]) -> dict[str, Callable[[str, list], Replica]]:
    table: dict[str, int] = {}
    placement = Placement(len(replicas))

    def longest_match(key: str, blocks: list) -> Replica:
        """Better than a real router, which has to guess what each replica still holds."""
        return max(replicas, key=lambda replica: (max(replica.match(blocks), 1), -replica.computed))

    def fewest_keys(key: str, blocks: list) -> Replica:
        """`--policy manual --assignment-mode min_group`, as it is meant: new keys are dealt out evenly."""
        return replicas[table.setdefault(key, len(table) % len(replicas))]

    def home(key: str, blocks: list) -> Replica:
        placement.give_back(key, chosen := placement.take(key))
        return replicas[chosen]

    return {SHARED: longest_match, STICKY: fewest_keys, HASHED: home}


def replay(requests: list[dict], policy: Policy, count: int, tokens: int, mode: str) -> dict[str, float]:
    replicas = [Replica(tokens) for _ in range(count)]
    choose, hit = choosers(replicas)[mode], 0
    for replica in replicas:
        replica.blocks[0] = None  # each computes the system prompt at its start
    for request in requests:
        name, blocks = f"tenant {request['hash_ids'][:2]}", request["hash_ids"]
        if mode != SHARED:
            salt = policy.namespace(name).salt
            blocks = [blocks[0], *((salt, block) for block in blocks[1:])]
        key = routing_key(policy.keyring, policy.tenant(name), None, None)
        hit += choose(key, blocks).serve(blocks, request["input_length"])
    loads = [replica.computed for replica in replicas]
    return {
        "hit_percent": round(100 * hit / sum(request["input_length"] for request in requests), 2),
        "busiest_over_mean": round(max(loads) * count / sum(loads), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=argparse.FileType())
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--cache-tokens", type=int, default=1_370_000, help="for each replica")
    arguments = parser.parse_args()
    requests, modes = [json.loads(line) for line in arguments.trace], (SHARED, STICKY, HASHED)
    with tempfile.TemporaryDirectory() as folder:
        policy = Policy.load(open_policy(folder).path)
        runs = {
            f"{n} replicas": {m: replay(requests, policy, n, arguments.cache_tokens, m) for m in modes}
            for n in arguments.replicas
        }
    kept = {
        f"{size}, {mode}": round(run[mode]["hit_percent"] / run[SHARED]["hit_percent"], 4)
        for size, run in runs.items()
        for mode in (STICKY, HASHED)
    }
    save("fleet_replay", {"runs": runs, "share_of_cache_aware_hits": kept, "target": TARGET})
    hits = {mode: {size: run[mode]["hit_percent"] for size, run in runs.items()} for mode in modes}
    plot("fleet_replay", "prompt tokens hit, %", hits)
    sys.exit(min(kept.values()) < TARGET)


if __name__ == "__main__":
    main()
