"""Throughput and latency beside stock SGLang, as ratios of paired runs.

Prefill and decode are timed apart. A decode run's prompts are cached, so it takes seconds and not a minute,
which leaves time for enough pairs.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paired import Ratio

from gpu_stages import model, servers
from gpu_stages.report import Report
from gpu_stages.servers import Pair, stream, streamed
from kvguard.testing import Server
from kvguard.testing.server import greedy

BATCHES = (1, 2, 4, 8, 16, 32, 64)
# SGLang prefills one such prompt a step, so a larger batch only repeats the same steps.
LARGEST_PREFILL = 4
_SECONDS_TO_END = 20


class Workload(NamedTuple):
    phase: str
    batch: int
    tokens_in: int
    tokens_out: int


class Run(NamedTuple):
    throughput: float
    """Tokens a second: a prefill's prompts, or a decode's output from when all requests have a token."""
    latency: float
    first_token: float
    """These two are in seconds from the sending, and the mean of the batch."""
    least_cached: int


def run(report: Report, options: argparse.Namespace, target: float | None = None, **arm: bool) -> None:
    """`arm` says how the second server differs from stock: see `servers.start`."""
    tokens_in, tokens_out, shape = (8, 4, model.TINY) if report.simulated else (8192, 128, model.LARGE)
    batches = sorted(set(options.batches or ((2,) if report.simulated else BATCHES)))
    workloads = [Workload("decode", batch, tokens_in, tokens_out) for batch in reversed(batches)]
    # Last, when the pool is full, so that each prefill evicts and scrubs.
    workloads += [Workload("prefill", batch, tokens_in, 1) for batch in batches if batch <= LARGEST_PREFILL]
    pool = (batches[-1] + 2) * (tokens_in + tokens_out)
    flags = [
        *("--dtype", "bfloat16") * (not report.simulated),
        *("--kv-cache-dtype", "fp8_e4m3", "--max-total-tokens", pool, "--max-running-requests", batches[-1]),
        *("--context-length", tokens_in + tokens_out + 16, "--chunked-prefill-size", tokens_in),
        *("--cuda-graph-bs-decode", *batches, "--cuda-graph-bs-prefill", min(64, tokens_in)),
        *("--stream-interval", 32, *options.flags),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        if options.model is None:
            model.write(folder, shape)
        else:
            folder.symlink_to(options.model.resolve(strict=True))
        report.note(model=options.model.name if options.model else shape._asdict())
        with servers.start(report, folder, flags, **arm) as pair:
            seeds = itertools.count(max(batches))
            for left, workload in zip(range(len(workloads), 0, -1), workloads, strict=True):
                add_ratios(report, workload, measure(report, pair, workload, seeds, left), target)
            if arm.get("guarded", True):
                add_checked(report, pair)


def measure(
    report: Report, pair: Pair, workload: Workload, seeds: Iterator[int], workloads_left: int
) -> list[tuple[Run, Run]]:
    """Return pairs of our run and stock's. The clock decides their number, and never their results."""

    def both(ours_first: bool) -> tuple[Run, Run]:
        chosen = (
            range(workload.batch) if workload.phase == "decode" else itertools.islice(seeds, workload.batch)
        )
        prompts = [model.prompt(seed, workload.tokens_in) for seed in chosen]
        body = streamed(greedy([], workload.tokens_out) | {"input_ids": prompts})
        order = 1 if ours_first else -1
        key = pair.policy.tenant_keys["acme"]
        return tuple(
            [send(server, key, body, workload) for server in (pair.ours, pair.stock)[::order]][::order]
        )

    for _ in range(1 if report.simulated else 2):  # fills the cache, then compiles what a hit needs
        both(True)
    began, pairs = time.monotonic(), []
    share = 0 if report.simulated else (report.seconds_left() - _SECONDS_TO_END) / workloads_left
    fewest = 2 if report.simulated else 4
    while len(pairs) < fewest or (time.monotonic() - began) * (1 + 2 / len(pairs)) < share:
        pairs += [both(False), both(True)]  # stock, ours, ours, stock: a steady drift cancels
    return pairs


def send(server: Server, key: str, body: bytes, workload: Workload) -> Run:
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    infos: dict[int, dict] = {}
    began, early_tokens = time.perf_counter(), 0
    for event in stream(server, key, body):
        if "meta_info" not in event:
            raise RuntimeError(f"a timed request failed: {event}")
        index = event["index"]
        last[index], infos[index] = time.perf_counter() - began, event["meta_info"]
        if index not in first:
            first[index] = last[index]
            early_tokens = sum(info["completion_tokens"] for info in infos.values())
    if [info["completion_tokens"] for info in infos.values()] != [workload.tokens_out] * workload.batch:
        raise RuntimeError("a timed request did not get all its tokens")
    if workload.phase == "prefill":
        throughput = workload.batch * workload.tokens_in / max(last.values())
    elif later_tokens := workload.batch * workload.tokens_out - early_tokens:
        throughput = later_tokens / (max(last.values()) - max(first.values()))
    else:
        raise RuntimeError("all tokens came at once, so the decode cannot be timed")
    cached = min(info["cached_tokens"] for info in infos.values())
    return Run(throughput, statistics.fmean(last.values()), statistics.fmean(first.values()), cached)


def add_ratios(
    report: Report, workload: Workload, pairs: list[tuple[Run, Run]], target: float | None
) -> None:
    ours, stock = ({name: [getattr(p[side], name) for p in pairs] for name in Run._fields} for side in (0, 1))
    ratios = {name: Ratio.of(ours[name], stock[name]) for name in ("throughput", "latency", "first_token")}
    hits = {cached >= workload.tokens_in // 2 for cached in ours["least_cached"] + stock["least_cached"]}
    throughput = ratios["throughput"]
    result = {
        "what": workload.phase,
        **workload._asdict(),
        "right": hits == {workload.phase == "decode"},  # or the two servers did different work
        **{name: ratio.as_json() for name, ratio in ratios.items()},
        "runs": {"ours": ours, "stock": stock},
    }
    line = f"{workload.phase:<8}batch {workload.batch:<3}throughput {throughput}, "
    line += f"{throughput.pairs} pairs resolve {throughput.resolves:.2%}; "
    line += f"latency {ratios['latency']}; first token {ratios['first_token']}"
    report.add(result, line, None if target is None else throughput.at_least(target))


def add_checked(report: Report, pair: Pair) -> None:
    """A server that checked nothing would look fast."""
    pages = sum(replica["pages_checked"] for replica in pair.status()["replicas"])
    incidents = len(pair.incidents())
    result = {"what": "checks", "right": pages > 0 and not incidents, "pages": pages, "incidents": incidents}
    report.add(result, f"{pages} pages checked, {incidents} incidents")
