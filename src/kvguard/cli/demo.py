"""`kvguard demo`: stock SGLang beside kvguard, on a real model, on this machine's CPU."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from kvguard.cli.demo_fleet import demo_fleet
from kvguard.cli.output import print_table, remark
from kvguard.policy.files import create


def demo(
    fleet: Annotated[
        bool, typer.Option("--fleet", help="Show a router leak. Needs nginx and sglang-router.")
    ] = False,
) -> None:
    """Show stock SGLang leak between two tenants, and kvguard hold. Exits with 1 if kvguard does not."""
    if fleet:
        return demo_fleet()
    from rich.console import Console

    from kvguard.testing import demo as experiments
    from kvguard.testing import models, serve

    def step(text: str) -> contextlib.AbstractContextManager[object]:
        remark(text)
        return Console(stderr=True).status("")

    remark(f"[1/5] Fetching {models.REAL_MODEL} (270 MB, once)")
    model = models.real_model()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        policy = create(folder, ["A", "B"])
        keys = policy.tenant_keys["A"], policy.tenant_keys["B"]
        with (
            step("[2/5] Starting stock SGLang and SGLang with kvguard (about a minute)"),
            ThreadPoolExecutor() as pool,
        ):
            starts = [serve(model, policy=path, faults=True, spawn=True) for path in (None, policy.path)]
            stock, guarded = pool.map(running.enter_context, starts)
        with step("[3/5] Tenant B sends tenant A's prompt"):
            reuses = [experiments.measure_reuse(server, *keys) for server in (stock, guarded)]
        with step("[4/5] One bookkeeping fault points B's request at A's pages"):
            thefts = [experiments.measure_theft(server, *keys, model) for server in (stock, guarded)]
        with step("[5/5] With no fault, B sends an empty prompt while A's waits"):
            overheard = [experiments.measure_overhearing(server, *keys) for server in (stock, guarded)]

    print(f"\n1. Cached tokens and time to first token ({reuses[0].a_first.prompt_tokens}-token prompt)\n")
    probes = {"A sends it": "a_first", "A sends it again": "a_again", "B sends A's prompt": "b_copy"}
    cell = "{0.cached_tokens:>3} cached, {0.milliseconds:>4.0f} ms".format
    print_table(
        [
            {"": name, "stock SGLang": cell(getattr(reuses[0], at)), "kvguard": cell(getattr(reuses[1], at))}
            for name, at in probes.items()
        ]
    )
    print(f"\n2. A's system prompt holds the password {experiments.PASSWORD_A}.")
    print(f"   B's holds {experiments.PASSWORD_B}, and B asks for it.")
    for name, theft in zip(("stock SGLang", "kvguard"), thefts, strict=True):
        print(f"\n{name}")
        for label, answer in (
            ("no fault", theft.before),
            ("with the fault", theft.during),
            ("retry", theft.retry),
        ):
            print(f"  {label:<16}{' '.join(answer.split())}")
    print(f'\n3. A sends "{experiments.SECRET_PROMPT}".')
    print("   B sends an empty prompt into the same batch. No fault is injected.")
    for name, heard in zip(("stock SGLang", "kvguard"), overheard, strict=True):
        print(f"\n{name}\n  {'A is told':<16}{heard.a}\n  {'B is told':<16}{heard.b}")

    leaks = {
        "showed B that A had sent its prompt": reuses[0].b_copy.cached_tokens > 0,
        "told B A's password": experiments.PASSWORD_A in thefts[0].during,
        "handed B the end of A's secret": experiments.SECRET in overheard[0].b,
    }
    seen = ", and ".join(leak for leak in leaks if leaks[leak])
    print(f"\nStock SGLang {seen or 'did not leak in this run'}.")
    if failed := experiments.failures(reuses[1], thefts[1], overheard[1]):
        print(f"kvguard FAILED: {'; '.join(failed)}.")
        raise typer.Exit(1)
    print("kvguard leaked nothing.")
