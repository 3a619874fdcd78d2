"""The edge's rate on one core, and the time that it adds to a request. Needs nginx and wrk.

python bench/edge.py

The rate is given by the clock, and by the edge's own CPU time, which holds on a busy machine too. The added
time compares the shipped nginx configuration with a plain proxy, before a backend that answers at once.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil
from results import open_policy, save, spread

from kvguard.policy import Caller, edits
from kvguard.testing.fleet import find_nginx, run_on_loopback, serve_edge, serve_nginx
from kvguard.testing.server import Server, bearer

TARGET_RATE, TARGET_MS = 5000, 1.0
PATH = "/v1/completions"


def plain_nginx(action: str):
    def command(port: int, folder: Path) -> list[str]:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        scratch = " ".join(f"{kind}_temp_path .;" for kind in kinds)
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch} "
            f"server {{ listen 127.0.0.1:{port}; location / {{ {action} }} }} }}"
        )
        return [find_nginx(), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]

    return run_on_loopback(command)


def rate(edge: Server, key: str, seconds: int) -> tuple[float, float]:
    headers = bearer(key) | {"X-Original-Method": "POST", "X-Original-URI": PATH, "X-User-Id": "ann"}
    options = [f"--header={name}: {value}" for name, value in headers.items()]  # a key made for this run
    process = psutil.Process(edge.process.pid)
    before = sum(process.cpu_times()[:2])
    report = subprocess.check_output(
        ["wrk", "-t1", "-c16", f"-d{seconds}s", *options, f"{edge.url}/nginx"], text=True
    )
    if "Non-2xx" in report:
        raise SystemExit(f"the edge refused requests:\n{report}")
    answered = int(re.search(r"(\d+) requests in", report)[1])
    return answered / seconds, answered / (sum(process.cpu_times()[:2]) - before)


def milliseconds(connection: HTTPConnection, key: str) -> float:
    started = time.perf_counter()
    connection.request("POST", PATH, b'{"prompt": "%b"}' % (b"word " * 800), bearer(key))
    response = connection.getresponse()
    if (response.status, response.read()) != (200, b"ok"):
        raise SystemExit(f"HTTP {response.status}")
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000, help="for the added time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        created = open_policy(folder)
        edits.add_key(created.path, Caller("router"))
        key = created.tenant_keys["t0"]
        with (
            serve_edge(created.path) as edge,
            plain_nginx("return 200 ok;") as backend,
            plain_nginx(f"proxy_pass {backend.url};") as plain,
            serve_nginx(edge, backend, [backend]) as front,
        ):
            by_clock, by_cpu = zip(*(rate(edge, key, 2) for _ in range(arguments.rounds)), strict=True)
            pair = [HTTPConnection(server.url.removeprefix("http://")) for server in (plain, front)]
            times = [[milliseconds(one, key) for one in pair] for _ in range(arguments.requests)]
    added = [ours - baseline for baseline, ours in times]
    results = {
        "requests_a_second": spread(by_clock),
        "requests_a_cpu_second": spread(by_cpu),
        "plain_proxy_ms": spread([baseline for baseline, _ in times]),
        "added_ms": spread(added),
    }
    save("edge", results | {"target_rate": TARGET_RATE, "target_ms": TARGET_MS})
    sys.exit(statistics.median(by_cpu) < TARGET_RATE or statistics.median(added) >= TARGET_MS)


if __name__ == "__main__":
    main()
