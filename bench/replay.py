"""Replays a production trace through SGLang's radix cache, with no model: what does isolation cost in hits?

python bench/replay.py conversation_trace.jsonl        the trace of Qin et al., "Mooncake", FAST 2025

The trace names no tenants, so a request's second block stands for its tenant. Block 0 is a system prompt.
"""

import argparse
import json
import sys
import tempfile

from results import open_policy, plot, save

from kvguard import Policy
from kvguard.testing.harness import Harness

BLOCK = 512
SCALE = 64  # real tokens for each one here
TARGET = 0.99


def replay(requests: list[dict], policy: Policy, cache_tokens: int, mode: str) -> dict[str, float]:
    block = BLOCK // SCALE
    harness = Harness(
        None if mode == "unsalted" else policy,
        pool_tokens=cache_tokens // SCALE,
        public=[[0] * block] if mode == "block 0 public" else [],
        context_len=max(request["input_length"] for request in requests) // SCALE + 2,
    )
    public = block * (mode == "block 0 public")
    hit = total = across = 0
    seen = set()
    for request in requests:
        tokens = [name for name in request["hash_ids"] for _ in range(block)]
        tokens = tokens[: -(-request["input_length"] // SCALE)]
        tenant = f"tenant {request['hash_ids'][:2]}"
        cached = harness.serve(policy.namespace(tenant), tokens)
        hit, total = hit + cached, total + len(tokens)
        across += tenant not in seen and cached > public
        seen.add(tenant)
    return {
        "hit_percent": round(100 * hit / total, 3),
        "tenants": len(seen),
        "first_requests_with_a_private_hit": across,
        "ownership_violations": harness.guard.incidents.counts.total() if harness.guard else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=argparse.FileType())
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[1_370_000, 10_000_000])
    arguments = parser.parse_args()
    requests = [json.loads(line) for line in arguments.trace]
    modes = ("unsalted", "salted", "block 0 public")
    with tempfile.TemporaryDirectory() as folder:
        policy = Policy.load(open_policy(folder).path)
        runs = {
            f"{n:,} tokens": {m: replay(requests, policy, n, m) for m in modes}
            for n in arguments.cache_tokens
        }
    kept = {size: run[modes[2]]["hit_percent"] / run[modes[0]]["hit_percent"] for size, run in runs.items()}
    save("replay", {"runs": runs, "share_of_unsalted_hits": kept, "target": TARGET})
    plot(
        "replay",
        "prompt tokens hit, %",
        {m: {s: r[m]["hit_percent"] for s, r in runs.items()} for m in modes},
    )
    sys.exit(min(kept.values()) < TARGET)


if __name__ == "__main__":
    main()
