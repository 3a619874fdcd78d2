"""CPU time to load a policy and to derive a namespace from it, with 10 tenants and with 100,000.

python bench/policy.py        writes bench/out/policy.json
"""

import gc
import json
import platform
import statistics
import tempfile
import time
import timeit
import tomllib
from collections.abc import Callable
from pathlib import Path

from kvguard.policy import Policy
from kvguard.policy.edits import set_suspended
from kvguard.policy.files import create


def seconds(call: Callable[[], object], number: int, repeat: int) -> dict[str, float]:
    times = [total / number for total in timeit.repeat(call, gc.enable, time.process_time, repeat, number)]
    return {"median": statistics.median(times), "min": min(times), "max": max(times)}


def measure(tenants: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = create(folder, (f"t{number}" for number in range(tenants))).path
        policy = Policy.load(path)
        return {
            "parse_toml_only": seconds(lambda: tomllib.loads(path.read_text()), 1, 1),
            "load": seconds(lambda: Policy.load(path), 1, 3),
            "namespace": seconds(lambda: policy.namespace("t7", cache_salt="mine"), 10_000, 5),
            "edit": seconds(lambda: set_suspended(path, "t7", True), 1, 1),
        }


def main() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    report = json.dumps({"cpu": cpu, "seconds": {count: measure(count) for count in (10, 100_000)}}, indent=2)
    out = Path(__file__).parent / "out" / "policy.json"
    out.parent.mkdir(exist_ok=True)
    out.write_text(report + "\n")
    print(report)


if __name__ == "__main__":
    main()
