"""The CPU time of a whole guarded server over a stock one's, for the same requests to SmolLM2.

python bench/end_to_end.py

Everything is on: keys, tickets, page checks, scrubbing, a public prefix, a reservation and expiry. No prompt
repeats, so all servers compute the same tokens. On a GPU, run bench/gpu.py instead.
"""

import argparse
import random
import tempfile

import abreast
from results import open_policy, plot, save

from kvguard.testing import Server, real_model
from kvguard.testing.server import greedy

TOKENS_IN, TOKENS_OUT, BATCHES = 32, 8, (1, 8, 32)
TARGET = 1 / 0.99
EVERYTHING = f"""
[tenants.reserving]
keys = ["sha256:{"0" * 64}"]
reserved_tokens = 64
idle_ttl = "10m"

[[public_prefixes]]
name = "unused"
token_ids = {list(range(10, 74))}
"""


def compare(servers: abreast.Servers, keys: list[str], batch: int, rounds: int) -> dict:
    def work(server: Server, number: int) -> None:
        """A batch goes as one request, so that every server runs the same steps."""
        draw = random.Random(f"{batch} {number}")
        prompts = [draw.choices(range(100, 30000), k=TOKENS_IN) for _ in range(batch)]
        body = greedy([], TOKENS_OUT) | {"input_ids": prompts}
        server.post("/generate", keys[number % len(keys)], body).raise_for_status()

    return abreast.compare(abreast.measure(servers, work, rounds), "all", batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="at a batch of 1, four times as many")
    parser.add_argument("--pages", nargs="+", default=["bfloat16", "fp8_e4m3"])
    options, results = parser.parse_args(), {}
    for pages in options.pages:
        with tempfile.TemporaryDirectory() as folder:
            policy = open_policy(folder, EVERYTHING)
            keys = list(policy.tenant_keys.values())
            with abreast.start(real_model(), "--kv-cache-dtype", pages, policy=policy.path) as servers:
                for batch in BATCHES:
                    rounds = options.rounds * (4 if batch == 1 else 1)
                    results[f"{pages}, {batch}"] = compare(servers, keys, batch, rounds)
    save("end_to_end", {"runs": results, "target": TARGET})
    plot("end_to_end", "CPU time over stock's, by pages and batch", abreast.bars(results), target=TARGET)


if __name__ == "__main__":
    main()
