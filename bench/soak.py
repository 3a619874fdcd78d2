"""A soak on loopback, with disconnects, reloads, purges and injected faults throughout.

python bench/soak.py        50 tenants and 20,000 requests; then the cache alone, ten times as large

Every prompt begins either with tokens that mark its tenant, or with tokens that all tenants send. The tiny
model's answer depends on all of its context, so an answer that differs from the one computed alone shows that
a wrong page was read. Exits with 1 on such an answer, a hit across tenants, a false alarm or a lost page.

The server has byte checks, HiCache with encrypted storage, a reservation, a usage log, and public prefixes of
which one comes and goes. The last tenant is hostile.
"""

import argparse
import collections
import gc
import json
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from results import open_policy, plot, save

from kvguard import Policy
from kvguard.testing import Fault, Faults, Server, serve, tiny_model
from kvguard.testing.census import census
from kvguard.testing.server import bearer, greedy

POOL, CLIENTS, NEW_TOKENS, VARIANTS = 8192, 32, 3, 6
STEM = list(range(60, 84))
HOSTILE, ATTACKERS = 49, 4
SETTINGS = f"""
[guard]
check_bytes = true

[[public_prefixes]]
name = "stem"
token_ids = {STEM}
"""
FLAGS = (
    *("--skip-tokenizer-init", "--max-total-tokens", "2048", "--max-running-requests", "24"),
    *("--enable-hierarchical-cache", "--hicache-storage-backend", "file"),
)


def prompt_of(tenant: int, variant: int) -> list[int]:
    return [*STEM, *[100 + tenant] * 8, *[10 + variant] * (2 + 3 * variant)]


def megabytes(process: psutil.Process) -> int:
    return sum(p.memory_info().rss for p in (process, *process.children(recursive=True))) // 2**20


def attack(server: Server, key: str, done: threading.Event, seed: int) -> collections.Counter:
    """Guess the others' prompts, flood, ask for the whole pool, end others' requests, and send nonsense."""
    rng, outcomes = random.Random(seed), collections.Counter()
    for number in range(1_000_000):
        if done.wait(0.05):
            break
        guess = prompt_of(rng.randrange(HOSTILE), rng.randrange(VARIANTS))
        name, path, body = rng.choice(
            [
                ("guess", "/generate", greedy(guess, 1) | {"cache_salt": f"{seed} {number}"}),
                (
                    "flood",
                    "/generate",
                    greedy([], 2) | {"input_ids": [rng.choices(range(200, 500), k=30)] * 16},
                ),
                ("whole pool", "/generate", greedy(rng.choices(range(200, 500), k=1500), 1)),
                ("empty", "/generate", greedy([], 1)),
                ("bad token", "/generate", greedy([*STEM, 10**9], 1)),
                (
                    "logprobs",
                    "/generate",
                    greedy(guess, 1) | {"return_logprob": True, "logprob_start_len": 0},
                ),
                ("abort all", "/abort_request", {"abort_all": True}),
                ("abort by prefix", "/abort_request", {"rid": ""}),
                ("flush", "/flush_cache", None),
            ]
        )
        response = server.post(path, key, body)
        outcome = "violation" if "kv_ownership_violation" in response.text else response.status_code
        outcomes[f"{name}: {outcome}"] += 1
        if (
            name == "guess"
            and response.is_success
            and response.json()["meta_info"]["cached_tokens"] > len(STEM)
        ):
            outcomes["hit across tenants"] += 1
    return outcomes


def soak_server(folder: str, requests: int) -> dict:
    policy = open_policy(folder, SETTINGS)
    keys, hostile = list(policy.tenant_keys.values())[:HOSTILE], policy.tenant_keys[f"t{HOSTILE}"]
    text = 'usage_log = "usage.jsonl"\n' + policy.path.read_text()
    policy.path.write_text(text := text.replace("[tenants.t3]\n", "[tenants.t3]\nreserved_tokens = 128\n"))
    counts, memory, done = collections.Counter(), {}, threading.Event()
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": f"{folder}/stored"}
    with serve(tiny_model(vocab_size=512), *FLAGS, policy=policy.path, env=env, faults=True) as server:
        faults = Faults(server)
        right = {
            (tenant, variant): server.generate(
                key, prompt_of(tenant, variant), NEW_TOKENS, cache_salt=f"alone {variant}"
            )
            for tenant, key in enumerate(keys)
            for variant in range(VARIANTS)
        }
        if len({tuple(answer["output_ids"]) for (_, v), answer in right.items() if v == 0}) < len(keys) // 2:
            raise RuntimeError("answers do not depend on the marker, so a crossed one would not show")

        def send(number: int) -> str:
            rng = random.Random(number)
            tenant, variant = rng.randrange(len(keys)), rng.randrange(VARIANTS)
            if number % (requests // 10) == 0:
                memory[f"{number:,}"] = megabytes(psutil.Process(server.process.pid))
            if number % 50 == 0:
                body = greedy(prompt_of(tenant, variant), 30) | {"stream": True}
                with server.http.stream(
                    "POST", "/generate", json=body, headers=bearer(keys[tenant])
                ) as response:
                    next(response.iter_lines())
                return "disconnected"
            fresh = number % 50 == 1  # a neighbour's very prompt, in a namespace that has sent nothing
            body = greedy(prompt_of(tenant, variant), NEW_TOKENS) | {
                "cache_salt": str(number) if fresh else None
            }
            response = server.post("/generate", keys[tenant - fresh], body)
            if response.status_code != 200:
                return (
                    "violation"
                    if "kv_ownership_violation" in response.text
                    else f"HTTP {response.status_code}"
                )
            if fresh and response.json()["meta_info"]["cached_tokens"] > len(STEM):
                return "hit across tenants"
            return (
                "right" if response.json()["output_ids"] == right[tenant, variant]["output_ids"] else "wrong"
            )

        def disturb() -> collections.Counter:
            rng, made = random.Random(0), collections.Counter()
            while not done.wait(2):
                victim, other = (prompt_of(tenant, 0)[:32] for tenant in rng.sample(range(len(keys)), 2))
                kind = rng.choice(["foreign_page", "index", "swap", "foreign_write", "handed_in_use"])
                needs_other = kind not in ("index", "swap")
                faults.arm(
                    Fault(kind, victim, other * needs_other, step=rng.randrange(2), position=24, value=-1)
                )
                while not faults.fired() and not done.wait(0.1):
                    pass
                made["faults"] += bool(faults.fired())
                server.post(
                    "/kvguard/purge", policy.admin_key, {"tenant": f"t{rng.randrange(50)}"}
                ).raise_for_status()
                made["purges"] += 1
                cap = f"[tenants.t7]\nmax_cached_tokens = {64 + made['purges']}\n"
                other = f'[[public_prefixes]]\nname = "other"\ntoken_ids = {[5, 6, 7 + made["purges"] % 3]}\n'
                policy.path.write_text(text.replace("[tenants.t7]\n", cap) + other)
            return made

        start = time.monotonic()
        with ThreadPoolExecutor(CLIENTS + 1 + ATTACKERS) as pool:
            disturbance = pool.submit(disturb)
            attacks = [pool.submit(attack, server, hostile, done, seed) for seed in range(ATTACKERS)]
            try:
                counts.update(pool.map(send, range(requests)))
            finally:
                done.set()
        pages = faults.pool()
        time.sleep(5)  # SGLang ends a dropped stream, which then gets its line, only after 2 seconds
    with open(f"{folder}/events.jsonl") as log:
        events = collections.Counter(json.loads(line)["event"] for line in log)
    with open(f"{folder}/usage.jsonl") as log:
        billed = sum(json.loads(line)["tenant"] != f"t{HOSTILE}" for line in log)
    made, attacked = disturbance.result(), sum((one.result() for one in attacks), collections.Counter())
    counts["hit across tenants"] += attacked["hit across tenants"]
    return {
        "seconds": round(time.monotonic() - start),
        "answers": counts,
        "hostile": dict(sorted(attacked.items())),
        "requests_without_a_usage_line": requests + len(right) - billed,
        **made,
        "reloads": events["reload"],
        "incidents": events["incident"],
        "false_alarms": max(0, events["incident"] - made["faults"]),
        "pages": pages,
        "megabytes": memory,
    }


def soak_cache(folder: str, requests: int) -> dict:
    from kvguard.testing.oracle import OracleHarness

    policy = Policy.load(open_policy(folder).path)
    harness, rng = OracleHarness(policy, pool_tokens=10 * POOL), random.Random(0)
    counts, memory = collections.Counter(), {}
    for number in range(requests):
        tenant = rng.randrange(500)
        namespace = policy.namespace(f"tenant {tenant}")
        req = harness.request(namespace, prompt_of(tenant, rng.randrange(VARIANTS)) + [rng.randrange(9)] * 16)
        slots, faulty = harness.prefill(req), number % 500 == 499
        if faulty:
            harness.row(req)[0] = int(harness.row(req)[0]) % (10 * POOL) + 1
        harness.gate(req, slots)
        harness.forward(req, slots)
        harness.finish(req)
        failed = req.kvguard.incident is not None
        counts[
            "violation"
            if failed and faulty
            else "false alarm"
            if failed
            else "wrong"
            if req.read_wrong or req.read_foreign or faulty
            else "right"
        ] += 1
        if number % 700 == 0:
            harness.cache.purge([namespace.share])
        if faulty:
            harness.between_steps()
        if number % (requests // 10) == 0:
            gc.collect()
            memory[f"{number:,}"] = megabytes(psutil.Process())
    return {"answers": counts, "pages": census(harness.cache), "megabytes": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        runs = {"server": soak_server(one, requests), "cache": soak_cache(other, requests)}
    save("soak", runs)
    plot(
        "soak", "resident megabytes, by requests sent", {name: run["megabytes"] for name, run in runs.items()}
    )
    bad = [
        run["answers"][what]
        for run in runs.values()
        for what in ("wrong", "hit across tenants", "false alarm")
    ]
    bad += [run["pages"][what] for run in runs.values() for what in ("twice", "lost", "residue")]
    bad += [runs["server"]["pages"][what] for what in ("host_lost", "host_residue")]
    sys.exit(
        any(bad) or any(runs["server"][what] for what in ("false_alarms", "requests_without_a_usage_line"))
    )


if __name__ == "__main__":
    main()
