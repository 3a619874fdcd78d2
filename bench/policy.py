"""CPU time to load a policy, to edit it and to derive a namespace from it, with 10 tenants and with 100,000.

python bench/policy.py        writes bench/out/policy.json
"""

import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tomllib
from collections.abc import Callable
from pathlib import Path

from kvguard.policy import Policy
from kvguard.policy.files import create

ADDED = 5


def cpu_time() -> float:
    """This process's, and that of the commands which it has run."""
    return time.process_time() + os.times().children_user + os.times().children_system


def seconds(call: Callable[[], object], number: int, repeat: int) -> dict[str, float]:
    times = [total / number for total in timeit.repeat(call, gc.enable, cpu_time, repeat, number)]
    return {"median": statistics.median(times), "min": min(times), "max": max(times)}


def measure(tenants: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = create(folder, (f"t{number}" for number in range(tenants - ADDED))).path
        command = [sys.executable, "-m", "kvguard.cli", "tenant", "add", "--policy", path]
        names = (f"t{number}" for number in range(tenants - ADDED, tenants))
        add = seconds(
            lambda: subprocess.run([*command, next(names)], check=True, capture_output=True), 1, ADDED
        )
        policy = Policy.load(path)
        return {
            "parse_toml_only": seconds(lambda: tomllib.loads(path.read_text()), 1, 1),
            "load": seconds(lambda: Policy.load(path), 1, 3),
            "namespace": seconds(lambda: policy.namespace("t7", cache_salt="mine"), 10_000, 5),
            "tenant_add_command": add,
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
