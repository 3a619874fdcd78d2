"""Servers on the simulated device, and the traffic that is recorded on them.

Run as a script, this records a prefill and a decode server. They need a network namespace of their own.
"""

import contextlib
import functools
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import simulated_cuda
from simulated_cuda import judge, trace
from traffic import CHECK_BYTES, events, make_policy, started_together, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.ports import free_port
from kvguard.testing.server import greedy

PAGE, CHUNK, POOL = 4, 16, 128
WHOLE = {"twice": 0, "lost": 0, "residue": 0}
_VOCABULARY = 5120  # enough for the text of SGLang's warm-up request
_FLAGS = (
    *("--dtype", "float16", "--kv-cache-dtype", "fp8_e4m3", "--sampling-backend", "pytorch"),
    *("--attention-backend", "triton", "--triton-attention-num-kv-splits", "1"),
    *("--page-size", PAGE, "--chunked-prefill-size", CHUNK, "--max-total-tokens", POOL),
    *("--context-length", POOL, "--max-running-requests", 4),
    *("--cuda-graph-bs-decode", 1, 2, 4, "--cuda-graph-bs-prefill", CHUNK),
)


def model(family="gqa"):
    """The interpreter's time goes by the number of heads and the size of the vocabulary."""
    return tiny_model(family, num_attention_heads=2, num_key_value_heads=1, vocab_size=_VOCABULARY)


def prompt(seed, length):
    return random.Random(seed).choices(range(100, _VOCABULARY), k=length)


def serve_simulated(folder, *flags, family="gqa", env=None, **options):
    environment = simulated_cuda.environment(folder) | (env or {})
    return serve(model(family), *map(str, _FLAGS + flags), env=environment, gpu=True, **options)


class Recording(NamedTuple):
    """A scheduler's trace from its start, and the steps of one stretch of traffic."""

    entries: list
    steps: list
    ready_at: int
    """How long the trace was when the server was ready, after SGLang's own warm-up request."""


class Guarded:
    def __init__(self, server, policy, folder):
        self.server, self.policy, self._folder = server, policy, folder
        self.faults = Faults(server)
        self.acme, self.globex = policy.tenant_keys.values()
        self.ready_at = len(self.entries())

    def incidents(self):
        return events(self.policy, "incident")

    def entries(self):
        """Wait until the scheduler is idle, check its pool, and return its trace."""
        assert self.faults.pool().items() >= WHOLE.items()
        (entries,) = (e for e in map(trace.read, self._folder.glob("*.trace")) if trace.Mark("serving") in e)
        return entries

    def record(self, traffic):
        since, incidents = len(self.entries()), self.incidents()
        traffic(self)
        entries = self.entries()
        assert self.incidents() == incidents
        return Recording(entries, judge.steps(entries, since), self.ready_at)

    def send(self, *requests):
        """Queue (prompt, new tokens) pairs at one moment, longest first, and return the answers."""
        self.faults.gather(len(requests))
        return together(
            *(functools.partial(self.server.generate, self.acme, *request) for request in requests)
        )


@contextlib.contextmanager
def guarded(folder, *flags, policy=None, **options):
    policy = policy or make_policy(
        folder, {"acme": "", "globex": ""}, CHECK_BYTES * ("family" not in options)
    )
    with serve_simulated(folder, *flags, policy=policy.path, faults=True, **options) as server:
        yield Guarded(server, policy, folder)


def decode(site):
    """From an empty pool, so that no step evicts."""
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    site.send((prompt(20, 6), 9), (prompt(21, 6), 9))


def churn(site):
    """Duplicates that are freed under a running step, a retraction, evictions and a hit."""
    first, last = prompt(30, 2 * PAGE), prompt(31, 2 * CHUNK + 3)
    twins = site.send((first, 3), (first, 6))
    assert [answer["meta_info"]["cached_tokens"] for answer in twins] == [0, 0]
    site.faults.arm(Fault("none", prompt(32, 24), step=2, retract=True))
    crowd = site.send((prompt(32, 24), 5), (prompt(33, 22), 6))
    assert crowd[0]["meta_info"]["num_retractions"] == 1
    site.send(*[(prompt(seed, 30), seed - 32) for seed in (34, 35, 36)], (last, 6))
    again = site.send((first, 2), (prompt(36, 30), 2))
    assert [answer["meta_info"]["cached_tokens"] > 0 for answer in again] == [False, True]


def load_back(site):
    """While one request decodes, others are written to the host, evicted and loaded back."""
    prompts = [prompt(seed, 2 * CHUNK + 1) for seed in range(40, 44)]
    site.send(*[(tokens, 2 + at) for at, tokens in enumerate(prompts)])
    site.send((prompt(44, 5 * CHUNK), 8), (prompt(45, CHUNK), 2))
    answers = site.send((prompt(46, 3 * CHUNK), 8), *[(tokens, 2) for tokens in prompts[:2]])
    assert any((answer["meta_info"]["cached_tokens_details"] or {}).get("host") for answer in answers)


def record_once(name, folder):
    if name == "hicache":
        with guarded(folder, "--enable-hierarchical-cache", "--hicache-ratio", 4) as site:
            return site.record(load_back)
    if name == "window":
        with guarded(folder, "--cuda-graph-bs-decode", 2, family="sliding_window") as site:
            return site.record(decode)
    flags = ("--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", model("eagle_draft"))
    flags += (
        "--speculative-eagle-topk",
        1,
        "--speculative-num-steps",
        1,
        "--speculative-num-draft-tokens",
        2,
    )
    with guarded(folder, *flags, "--cuda-graph-bs-decode", 1) as site:
        site.faults.arm(Fault("index", prompt(60, 6), step=2, position=3, value=-1))
        assert (
            "kv_ownership_violation"
            in site.server.post("/generate", site.acme, greedy(prompt(60, 6), 8)).text
        )
        return Recording(site.entries(), [], site.ready_at)


def record_pair_in_namespace(folder):
    """Return a recording for "prefill" and one for "decode"."""
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    isolated += ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh", sys.executable]
    try:
        subprocess.run([*isolated, "-c", "import mooncake.engine"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs Mooncake, unshare and ip: {error}"
        )
    path = [str(Path(__file__).parents[1] / "server"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    subprocess.run([*isolated, __file__, folder], env=environment, check=True)
    return {
        role: Recording(*parts) for role, parts in pickle.loads((folder / "recordings").read_bytes()).items()
    }


def record_pair(folder):
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        raise SystemExit("Mooncake listens on every interface, so there must be none but loopback")
    policy, port = make_policy(folder, {"acme": "", "globex": ""}, CHECK_BYTES), free_port()
    flags = ("--disaggregation-transfer-backend", "mooncake_tcp", "--disaggregation-bootstrap-port", port)
    flags += ("--num-reserved-decode-tokens", 4)
    options = {"policy": policy, "env": {"KVGUARD_PREFILL_SERVERS": f"127.0.0.1:{port}"}}
    roles = ("prefill", "decode")
    model()  # built once, before two threads ask for it
    servers = [guarded(folder / role, *flags, "--disaggregation-mode", role, **options) for role in roles]

    def send(site, tokens, new_tokens, room):
        meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
        return site.server.generate(site.acme, tokens, new_tokens, **meeting)

    with started_together(*servers) as sites:
        # The decode server has room for two. While the first runs, each other gets the pages of the last.
        stem, sizes = prompt(50, 2 * CHUNK), [(12, 36), (8, 2), (8, 2), (8, 2)]
        requests = [(stem + prompt(room, own), new, room) for room, (own, new) in enumerate(sizes, 1)]
        for site in sites:
            site.faults.gather(len(requests))
        together(*(functools.partial(send, site, *request) for site in sites for request in requests))
        traces = [site.entries() for site in sites]
        assert not sites[0].incidents()
    return {
        role: (entries, judge.steps(entries, site.ready_at), site.ready_at)
        for role, site, entries in zip(roles, sites, traces, strict=True)
    }


if __name__ == "__main__":
    Path(sys.argv[1], "recordings").write_bytes(pickle.dumps(record_pair(Path(sys.argv[1]))))
