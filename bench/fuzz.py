"""The long run of the request fuzzer, on tiny models. Exits with 1 on any finding.

python bench/fuzz.py                          50,000 requests over all set-ups
python bench/fuzz.py --only vision --seed 7   one of them, again
"""

import argparse
import secrets
import sys
import time

import sglang
from results import save

from kvguard.testing import tiny_model
from kvguard.testing.fuzz import check_requests, target

CHUNKED = ("--chunked-prefill-size", "256", "--enable-mixed-chunk", "--page-size", "4")
NARROW = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.4}  # for speed
# Each set-up's part of the requests, its model, its flags and its environment.
SETUPS = {
    "plain": (0.4, NARROW, (), {}),
    "retraction": (0.2, NARROW, CHUNKED, {"SGLANG_TEST_RETRACT": "1"}),
    "vision": (0.2, {"family": "vision"}, (), {}),
    "embedding": (0.2, NARROW | {"num_labels": 32}, ("--is-embedding",), {}),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--only", choices=SETUPS, nargs="+", default=list(SETUPS))
    args = parser.parse_args()
    results = {}
    for name in args.only:
        part, model, flags, env = SETUPS[name]
        with target(tiny_model(**model), *flags, env=env) as server:
            began = time.monotonic()
            try:
                result = dict(check_requests(server, round(part * args.requests), args.seed))
            except AssertionError as findings:
                print(findings, file=sys.stderr)
                result = {"failed": True}
            retractions = server.server.log().count("#retracted_reqs")
        results[name] = result | {"retractions": retractions, "seconds": round(time.monotonic() - began)}
        print(name, results[name], file=sys.stderr, flush=True)
    save(f"fuzz-{sglang.__version__}", {"sglang": sglang.__version__, "seed": args.seed, **results})
    return any("failed" in result for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
