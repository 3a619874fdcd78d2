"""A guarded server with `check_bytes`, beside stock: the same tokens, each fault contained, and churn."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from gpu_stages import model, servers
from gpu_stages.churn import churn
from gpu_stages.model import prompt
from gpu_stages.report import Report
from gpu_stages.servers import stream, streamed, together
from gpu_stages.site import Site, Sizes
from kvguard.testing import Fault
from kvguard.testing.server import greedy

REAL = Sizes(page=16, chunk=256, pool=16384, longest_prompt=8192, new_tokens=32, batch=64, waves=6)
REHEARSAL = Sizes(page=4, chunk=8, pool=96, longest_prompt=18, new_tokens=3, batch=4, waves=2)


def run(report: Report, options: argparse.Namespace, fp8: bool = False, fused: bool = False) -> None:
    sizes, shape = (REHEARSAL, model.TINY) if report.simulated else (REAL, model.SMALL)
    graphs = [2**power for power in range(sizes.batch.bit_length())]
    flags = [
        *("--page-size", sizes.page, "--kv-cache-dtype", "fp8_e4m3") * fp8,
        *("--chunked-prefill-size", sizes.chunk, "--max-total-tokens", sizes.pool),
        *("--context-length", sizes.pool, "--max-running-requests", sizes.batch),
        *("--cuda-graph-bs-decode", *graphs, "--cuda-graph-bs-prefill", sizes.chunk),
        *options.flags,
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        model.write(folder, shape)
        with servers.start(report, folder, flags, fused=fused, check_bytes=True, faults=True) as pair:
            site = Site(report, pair, sizes)
            compare_tokens(site)
            for name, fault in faults(site.sizes, fused).items():
                drill(site, name, fault)
            churn(site)


def compare_tokens(site: Site) -> None:
    """A long prompt as a miss, as a hit, and from another tenant."""
    tokens, count = prompt(0, site.sizes.longest_prompt), site.sizes.new_tokens
    replies = [site.server.generate(key, tokens, count) for key in (site.acme, site.acme, site.globex)]
    first, again, neighbour = (reply["meta_info"]["cached_tokens"] for reply in replies)
    right = site.answers.of(tokens, count)
    control = site.answers.gap(prompt(1, len(tokens) - 2) + tokens[-2:], right)
    checks = {
        "the owner hits": first == 0 < again,
        "another tenant does not": neighbour == 0,
        "a wrong context would show": control > site.answers.tolerance,
        "no incident": not site.pair.incidents(),
    }
    answers = [(tokens, reply["output_ids"]) for reply in replies]
    site.conclude("tokens", checks, answers, gap_of_a_wrong_context=round(control, 4))


def faults(sizes: Sizes, fused: bool) -> dict[str, Fault]:
    """The bystander's prompt is the longer, so it is prefilled first. Position 3 is in the tree."""
    victim, other = prompt(2, 2 * sizes.chunk + 3), prompt(3, 3 * sizes.chunk)
    listed: dict[str, dict[str, Any]] = {
        "another tenant's page": {
            "kind": "foreign_page",
            "other": other,
            "count": sizes.page,
            "step": "chunk",
        },
        "own page freed": {"kind": "freed_in_use", "position": -1, "after_launch": True, "step": 1},
        "tree page freed": {"kind": "freed_in_use", "position": 3, "after_launch": True},
        "freed twice": {"kind": "freed_twice", "position": 3, "step": sizes.new_tokens - 1},
        "positions swapped": {"kind": "swap", "position": 3, "step": 1},
        "negative index": {"kind": "index", "position": 3, "value": -7},
        "index beyond the pool": {"kind": "index", "position": 3, "value": 10**8, "step": 2},
        "writes another's slot": {"kind": "foreign_write", "other": other, "step": 1},
        "handed a page in use": {"kind": "handed_in_use", "other": other},
        "retracted": {"kind": "foreign_page", "other": other, "retract": True, "step": 1},
        "flipped bit": {"kind": "flipped_bit", "position": 3},
    }
    if fused:
        listed["after the gate"] = {"kind": "kv_indices", "other": other, "position": 3}
    return {name: Fault(victim=victim, **settings) for name, settings in listed.items()}


def drill(site: Site, name: str, fault: Fault) -> None:
    """The fault must end its request, let no later token out and spare a bystander. A retry must be right."""
    server, sizes, victim = site.server, site.sizes, list(fault.victim)
    other, before = prompt(3, 3 * sizes.chunk), len(site.pair.incidents())
    if fault.kind == "flipped_bit":  # only adopted pages are compared
        server.generate(site.globex, victim[: 2 * sizes.chunk], 1, cache_salt=name)
    site.faults.arm(fault)
    site.faults.gather(2)
    body = streamed(greedy(victim, sizes.new_tokens) | {"cache_salt": name})
    bystander, (*events, last) = together(
        lambda: server.generate(site.acme, other, sizes.new_tokens + 1, cache_salt=name),
        lambda: list(stream(server, site.globex, body)),
    )
    fired, whole, incidents = site.faults.fired(), site.pool_is_whole(), site.pair.incidents()[before:]
    sent = max((event.get("output_ids", []) for event in (*events, last)), key=len)
    retry = server.generate(site.globex, victim, 2, cache_salt=name)
    errors = [f"kv_ownership_violation: incident {i['id']}" for i in incidents if i["tenant"] == "globex"]
    checks = {
        "the fault fired": fired is not None and fired["retractions"] == fault.retract,
        "the request ends with its incident": last.get("error", {}).get("message") in errors,
        "no later token": len(sent) <= (0 if fault.step == "chunk" else fault.step + fault.after_launch),
        "the pool is whole": whole,
    }
    answers = [(other, bystander["output_ids"]), (victim, sent), (victim, retry["output_ids"])]
    site.conclude(name, checks, answers, incidents=[incident["kind"] for incident in incidents])
