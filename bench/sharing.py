"""What does sharing one server save? Replays a production trace three ways, in the same cache memory.

python bench/sharing.py conversation_trace.jsonl        the trace of Qin et al., "Mooncake", FAST 2025

The trace names no tenants. Requests with the same second block are one conversation, and each conversation
is dealt to a tenant, the nth largest of whom gets 1/n as many as the largest. Block 0 is a system prompt.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict

from replay import BLOCK, SCALE
from results import open_policy, plot, save

from kvguard import Policy
from kvguard.testing.harness import Harness

OWN, SALTED, GUARDED = "a server for each", "salts alone", "kvguard"
Requests = list[tuple[str, list[int]]]


def deal(trace: list[dict], tenants: int) -> Requests:
    draw, weights = random.Random(0), [1 / rank for rank in range(1, tenants + 1)]
    owners = defaultdict(lambda: f"tenant {draw.choices(range(tenants), weights)[0]}")
    requests = []
    for request in trace:
        tokens = [name for name in request["hash_ids"] for _ in range(BLOCK // SCALE)]
        requests.append(
            (owners[tuple(request["hash_ids"][:2])], tokens[: -(-request["input_length"] // SCALE)])
        )
    return requests


def computed(requests: Requests, policy: Policy, cache_tokens: int, guarded: bool) -> int | None:
    """Return the prompt tokens that one server computes, or None if a prompt does not fit into it."""
    harness = Harness(
        policy if guarded else None,
        pool_tokens=cache_tokens // SCALE,
        public=[[0] * (BLOCK // SCALE)] * guarded,
        context_len=max(len(tokens) for _, tokens in requests) + 2,
        salted=True,
    )
    total = 0
    for tenant, tokens in requests:
        if (cached := harness.serve(policy.namespace(tenant), tokens)) is None:
            return None
        total += len(tokens) - cached
    return total * SCALE


def compare(requests: Requests, policy: Policy, tenants: int, cache_tokens: int) -> dict[str, int | None]:
    by_tenant = defaultdict(list)
    for request in requests:
        by_tenant[request[0]].append(request)
    own = [computed(part, policy, cache_tokens // tenants, False) for part in by_tenant.values()]
    return {
        OWN: None if None in own else sum(own),
        SALTED: computed(requests, policy, cache_tokens, False),
        GUARDED: computed(requests, policy, cache_tokens, True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=argparse.FileType())
    parser.add_argument("--tenants", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[1_370_000, 10_000_000, 68_500_000])
    arguments = parser.parse_args()
    trace, runs = [json.loads(line) for line in arguments.trace], {}
    with tempfile.TemporaryDirectory() as folder:
        # Neither of these changes a hit.
        policy = Policy.load(open_policy(folder, "[guard]\ncheck_pages = false\nscrub = false\n").path)
        for tenants in arguments.tenants:
            requests = deal(trace, tenants)
            for size in arguments.cache_tokens:
                runs[f"{tenants} tenants, {size / 1e6:g}M"] = compare(requests, policy, tenants, size)
    sent = sum(len(tokens) for _, tokens in requests) * SCALE
    save("sharing", {"prompt_tokens": sent, "computed_tokens": runs})
    series = {
        way: {name: (run[way] or 0) / 1e6 for name, run in runs.items()} for way in (OWN, SALTED, GUARDED)
    }
    plot("sharing", "millions of prompt tokens computed; 0 where a prompt does not fit", series)


if __name__ == "__main__":
    main()
