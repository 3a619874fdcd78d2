"""`kvguard demo --fleet`: two guarded replicas behind a stock router, and behind nginx and the edge."""

import asyncio
import contextlib
import importlib.util
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import typer

from kvguard.cli.output import remark
from kvguard.errors import KvguardError
from kvguard.policy import Caller, edits
from kvguard.policy.files import create

if TYPE_CHECKING:
    from kvguard.audit import Finding

_MODEL = "tiny"
_PROMPT_TOKENS = 200


def demo_fleet() -> None:
    from kvguard.audit import Verdict
    from kvguard.testing import fleet, serve, tiny_model

    if fleet.find_nginx() is None or importlib.util.find_spec("sglang_router") is None:
        raise KvguardError("this demo needs nginx, and `pip install sglang-router`")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        policy = create(folder, ["A", "B"])
        router_key = edits.add_key(policy.path, Caller("router"))
        keys = policy.tenant_keys["A"], policy.tenant_keys["B"]
        remark("[1/3] Starting two replicas with kvguard, on a tiny random model (about a minute)")
        starts = [serve(tiny_model(), "--served-model-name", _MODEL, policy=policy.path) for _ in range(2)]
        with ThreadPoolExecutor() as pool:
            replicas = list(pool.map(running.enter_context, starts))
        remark("[2/3] B looks for A's prompts through sglang-router, with its defaults")
        with fleet.serve_router(replicas, None) as router:
            stock = asyncio.run(_probe(router.url, *keys))
        remark("[3/3] The same through nginx, kvguard's edge and sglang-router")
        with fleet.serve_fleet(replicas, policy.path, router_key) as ours:
            guarded = asyncio.run(_probe(ours.front.url, *keys))

    print("\nNo replica shares its cache. B sends the opening of a prompt, and then all of it.")
    print("Its own cache hits tell B whether both went to one replica.")
    for name, finding in (("sglang-router's defaults", stock), ("behind the edge", guarded)):
        print(f"\n{name}: {finding.verdict}\n  {finding.evidence}")
    told = "told B which prompts A had sent" if stock.verdict is Verdict.LEAK else "did not leak in this run"
    print(f"\nThe stock set-up {told}.")
    if guarded.verdict is not Verdict.ISOLATED:
        print("kvguard FAILED: its routing was not shown to be blind.")
        raise typer.Exit(1)
    print("Behind the edge, routing told B nothing.")


async def _probe(url: str, key_a: str, key_b: str) -> "Finding":
    from kvguard import audit
    from kvguard.audit import client, routes, routing, statistics

    settings = audit.Settings(url, audit.Caller(key_a), audit.Caller(key_b), prompt_tokens=_PROMPT_TOKENS)
    route, plan = routes.Route("/v1/completions", _MODEL), statistics.Plan.of(settings, 1)
    async with contextlib.aclosing(client.Client(settings)) as http:
        return await routing.check_routing(http, route, routing.CHECK, plan, lambda: None)
