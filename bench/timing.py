"""What one tenant of a kvguard server learns about another from times and hits.

    python bench/timing.py

Starts its own server on the tiny model, and writes bench/out/timing.json. Every figure is an AUC with its
95% interval: 0.5 tells the observer nothing, 1 tells it all.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import random
import statistics
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

from results import save

from kvguard.audit import Caller, Settings
from kvguard.audit.client import Client
from kvguard.audit.reuse import Trials
from kvguard.audit.routes import Route, cached_tokens, fresh_prompt
from kvguard.audit.statistics import CONFIDENCE, compare_times
from kvguard.policy.files import create
from kvguard.testing import serve, tiny_model

ROUTE = Route("/generate", None)
POOL_TOKENS = 8192
RESERVED_TOKENS = 2000
TARGET = (0.47, 0.53)


def summarise(present: list[float], absent: list[float], *, lower_when_present: bool) -> dict[str, Any]:
    sides = (present, absent) if lower_when_present else (absent, present)
    return dataclasses.asdict(compare_times(*sides, CONFIDENCE)) | {
        "trials": len(present),
        "quartiles_with": statistics.quantiles(present),
        "quartiles_without": statistics.quantiles(absent),
    }


async def in_pairs(
    observe: Callable[[bool], Awaitable[float]], pairs: int
) -> tuple[list[float], list[float]]:
    """Observe with and without the neighbour's act, in random order within each pair."""
    seen: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(pairs):
        for acts in random.sample([True, False], 2):
            seen[acts].append(await observe(acts))
    return seen[True], seen[False]


async def content(client: Client, count: int) -> dict[str, Any]:
    """Did the neighbour send this prompt? The audit's own trial, without its early stop."""
    trials = Trials()
    while len(trials) < count:
        await trials.add(client, ROUTE)
    seconds, (own_hits, cross_hits) = trials.seconds, trials.reported_hits()
    cross = summarise(seconds.b_same, seconds.b_fresh, lower_when_present=True)
    control = summarise(seconds.a_repeat, seconds.a_first, lower_when_present=True)
    return {
        "prompt_tokens": client.settings.prompt_tokens,
        "cross": cross | {"reported_hits": cross_hits},
        "control": control | {"reported_hits": own_hits},
        "target": TARGET,
        "met": TARGET[0] <= cross["auc"] <= TARGET[1] and control["low"] > TARGET[1],
    }


async def load(client: Client, observer: Caller, neighbour: Caller, pairs: int) -> dict[str, Any]:
    """Is the neighbour decoding one request? Seconds to the observer's first token."""

    async def observe(busy: bool) -> float:
        if not busy:
            return (await ROUTE.ask(client, observer, fresh_prompt(64))).seconds
        sampling = {"max_new_tokens": 24, "ignore_eos": True}
        body = {"text": fresh_prompt(64), "stream": True, "sampling_params": sampling}
        async with client.stream(neighbour, ROUTE.path, body) as response:
            lines = response.raise_for_status().aiter_lines()
            await anext(lines)
            seconds = await observe(False)
            async for _ in lines:
                pass
        return seconds

    return summarise(*await in_pairs(observe, pairs), lower_when_present=False)


async def pressure(
    client: Client, observer: Caller, neighbour: Caller, pairs: int, prompts: int = 1
) -> dict[str, Any]:
    """Did the neighbour fill the cache? Tokens that the observer still finds of its first 1,000."""

    async def observe(floods: bool) -> float:
        prompt = fresh_prompt(1000)
        await ROUTE.ask(client, observer, prompt)
        for _ in range(prompts - 1):
            await ROUTE.ask(client, observer, fresh_prompt(1000))
        for _ in range(10 if floods else 0):
            await ROUTE.ask(client, neighbour, fresh_prompt(1000))
        return cached_tokens(await ROUTE.ask(client, observer, prompt))

    return summarise(*await in_pairs(observe, pairs), lower_when_present=True)


async def measure(url: str, keys: dict[str, str], options: argparse.Namespace) -> dict[str, Any]:
    neighbour, observer, reserved = (Caller(keys[name]) for name in ("neighbour", "observer", "reserved"))
    async with contextlib.aclosing(Client(Settings(url, neighbour, observer))) as client:
        return {
            "content": await content(client, options.trials),
            "load": await load(client, observer, neighbour, options.load_pairs),
            "pressure_within_fair_share": await pressure(client, observer, neighbour, options.pressure_pairs),
            "pressure": await pressure(client, observer, neighbour, options.pressure_pairs, prompts=5),
            "pressure_reserved": await pressure(client, reserved, neighbour, options.pressure_pairs),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000, help="hit trials, and as many miss trials")
    parser.add_argument("--load-pairs", type=int, default=100)
    parser.add_argument("--pressure-pairs", type=int, default=30)
    options = parser.parse_args()
    if min(options.trials, options.load_pairs, options.pressure_pairs) < 2:
        parser.error("each count must be 2 or more")

    with tempfile.TemporaryDirectory() as folder:
        created = create(folder, ["neighbour", "observer", "reserved"])
        with created.path.open("a") as policy:  # it ends with the last tenant's table
            policy.write(f"reserved_tokens = {RESERVED_TOKENS}\nmax_cached_tokens = {RESERVED_TOKENS}\n")
        with serve(tiny_model(), "--max-total-tokens", str(POOL_TOKENS), policy=created.path) as server:
            results = asyncio.run(measure(server.url, created.tenant_keys, options))

    save("timing", results)


if __name__ == "__main__":
    main()
