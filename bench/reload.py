"""How soon a change among 100,000 tenants is in force on a real server, and how long it holds up a request.

python bench/reload.py        writes bench/out/reload.json

One client generates a token at a time, without a pause. Another asks every 20 ms with the key that the change
adds or takes away. The time runs from the file's write, so it includes the second for which a server lets a
file settle. The slowest request from then until 2 s after stands beside that of 3 s just before the change.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from results import save

from kvguard.policy import key_digest
from kvguard.policy.files import create
from kvguard.policy.schema import MAX_TENANTS
from kvguard.testing import Server, serve, tiny_model

ROUNDS = 5
QUIET_SECONDS, AFTER_SECONDS = 3, 2


class Traffic(threading.Thread):
    def __init__(self, server: Server, key: str) -> None:
        super().__init__()
        self.server, self.key, self.stopping = server, key, False
        self.requests: list[tuple[float, float]] = []

    def run(self) -> None:
        while not self.stopping:
            start = time.time()
            self.server.generate(self.key, [5, 6, 7, 8], 1)
            self.requests.append((start, time.time()))

    def milliseconds(self, start: float, end: float) -> list[float]:
        """Of the requests that overlap this time, once the last of them has ended."""
        while self.requests[-1][1] < end:
            if not self.is_alive():
                raise RuntimeError("a request failed")
            time.sleep(0.01)
        return [1000 * (ended - began) for began, ended in self.requests if began < end and ended > start]


def measure(traffic: Traffic, path: Path, change: Callable[[], str], status: int) -> dict[str, float]:
    """`change` returns a key, which gets this `status` once the change is in force."""
    quiet = traffic.milliseconds(now := time.time(), now + QUIET_SECONDS)
    key = change()
    written = path.stat().st_ctime
    while traffic.server.get("/v1/models", key).status_code != status:
        if time.time() > written + 120:
            raise TimeoutError("the change did not come into force")
        time.sleep(0.02)
    in_force = time.time()
    return {
        "in_force_s": round(in_force - written, 2),
        "slowest_ms": round(max(traffic.milliseconds(written, in_force + AFTER_SECONDS))),
        "baseline_slowest_ms": round(max(quiet)),
        "baseline_median_ms": round(statistics.median(quiet)),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        created = create(folder, (f"t{number}" for number in range(MAX_TENANTS - ROUNDS)))
        path, keys = created.path, created.tenant_keys

        def command(*arguments: str) -> str:
            line = [sys.executable, "-m", "kvguard.cli", *arguments, "--policy", path]
            return subprocess.run(line, check=True, capture_output=True, text=True).stdout.strip()

        def revoke(name: str) -> str:
            command("key", "revoke", key_digest(keys[name]))
            return keys[name]

        def remove(name: str) -> str:
            command("tenant", "remove", name)
            return keys[name]

        def rewrite(name: str, edit: Callable[[str], str]) -> str:
            """This tenant's key goes too."""
            scratch = path.with_suffix(".new")
            scratch.write_text(edit(path.read_text()).replace(f'"{key_digest(keys[name])}"', ""))
            os.replace(scratch, path)
            return keys[name]

        def limit_sessions(text: str) -> str:
            return text.replace("[defaults]\n", "[defaults]\nmax_sessions = 9\n")

        rounds = range(1, ROUNDS + 1)
        changes = {
            "key revoke": ([partial(revoke, f"t{n * 15_000}") for n in rounds], 401),
            "tenant add": ([partial(command, "tenant", "add", f"new{n}") for n in rounds], 200),
            "tenant remove": ([partial(remove, f"t{n * 15_000 + 1}") for n in rounds], 401),
            "new defaults": ([partial(rewrite, "t1", limit_sessions)], 401),
            "down to 5": ([partial(rewrite, "t2", lambda text: text.partition("[tenants.t5]")[0])], 401),
        }
        with serve(tiny_model(), policy=path) as server:
            gc.freeze()  # A collection in this process would look like a slow request.
            traffic = Traffic(server, keys["t0"])
            traffic.start()
            try:
                time.sleep(QUIET_SECONDS)
                results = {
                    name: [measure(traffic, path, change, status) for change in each]
                    for name, (each, status) in changes.items()
                }
            finally:
                traffic.stopping = True
                traffic.join()
    save("reload", results)


if __name__ == "__main__":
    main()
