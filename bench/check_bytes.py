"""What `check_bytes` costs on a CPU, in memory and in time.

python bench/check_bytes.py

First the checksums alone, beside a copy of the same pages. Then the time to first token on SmolLM2, beside a
guarded server without `check_bytes`. A CPU runs the torch version of the kernel; bench/gpu.py times Triton's.
"""

import argparse
import contextlib
import random
import tempfile
import time
from collections.abc import Callable

import torch
from paired import Ratio
from results import open_policy, save

from kvguard.pages.checksum import Checksums
from kvguard.testing import real_model, serve

BUFFERS, TOKEN_BYTES = 64, 2048  # Llama 3 8B in BF16


def seconds(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    call()
    return clock() - began


def checksums_alone(tokens: int, pairs: int) -> dict:
    torch.set_num_threads(1)
    buffers = [
        torch.randint(2**31, (tokens + 1, TOKEN_BYTES // 4), dtype=torch.int32) for _ in range(BUFFERS)
    ]
    checksums, pages = Checksums(buffers), 1 + torch.randperm(tokens)
    copies = [buffer[pages] for buffer in buffers]

    def compare() -> bool:
        return bool(checksums.check(pages[None].int(), torch.tensor([0]), [tokens], 1)[:, :, 0].any())

    calls = {
        "record": lambda: checksums.record(pages),
        "compare": compare,
        "copy": lambda: [
            torch.index_select(b, 0, pages, out=c) for b, c in zip(buffers, copies, strict=True)
        ],
    }
    turns = [
        {name: seconds(call, time.process_time) for name, call in calls.items()} for _ in range(pairs + 1)
    ]
    times = {name: [turn[name] for turn in turns[1:]] for name in calls}
    intact = not compare()
    buffers[-1][-1, -1] ^= 1
    if not intact or not compare():
        raise RuntimeError("the comparison does not tell a flipped bit from none")
    return {
        "bytes_read_a_token": sum(buffer[0].nbytes for buffer in buffers),
        "table_bytes_a_page": checksums.recorded.nbytes / len(buffers[0]),
        "milliseconds": {name: round(1e3 * sum(spent) / pairs, 1) for name, spent in times.items()},
        "to_copy": {name: Ratio.of(times[name], times["copy"]).as_json() for name in ("record", "compare")},
    }


def served(tokens: int, pairs: int) -> dict:
    rng, sites = random.Random(0), {}
    times = {(case, checked): [] for case in ("miss", "hit") for checked in (False, True)}
    with contextlib.ExitStack() as stack:
        for checked in (False, True):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            policy = open_policy(folder, "[guard]\ncheck_bytes = true\n" * checked)
            server = stack.enter_context(
                serve(real_model(), "--kv-cache-dtype", "bfloat16", policy=policy.path)
            )
            if server.get("/kvguard/status", policy.admin_key).json()["check_bytes"] != checked:
                raise RuntimeError("the server does not run the policy that it was given")
            sites[checked] = server, policy.tenant_keys["t0"]
        for number in range(pairs + 1):
            prompt = rng.choices(range(100, 30000), k=tokens)
            for case in ("miss", "hit"):
                for checked in (False, True)[:: 1 if number % 2 else -1]:
                    server, key = sites[checked]
                    began = time.perf_counter()
                    cached = server.generate(key, prompt, 1)["meta_info"]["cached_tokens"]
                    times[case, checked].append(time.perf_counter() - began)
                    if (cached == tokens - 1) != (case == "hit"):
                        raise RuntimeError(f"a {case} found {cached} tokens in the cache")
    return {
        case: {
            "milliseconds_without": round(1e3 * sum(times[case, False][1:]) / pairs, 1),
            "with_to_without": Ratio.of(times[case, True][1:], times[case, False][1:]).as_json(),
        }
        for case in ("miss", "hit")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=256, choices=range(2, 8001), metavar="N")
    parser.add_argument("--pairs", type=int, default=20, choices=range(2, 1001), metavar="N")
    options = parser.parse_args()
    sizes = options.tokens, options.pairs
    save(
        "check_bytes", {"tokens": options.tokens, "alone": checksums_alone(*sizes), "served": served(*sizes)}
    )


if __name__ == "__main__":
    main()
