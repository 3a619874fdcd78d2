"""Full batches with no fault, in which pages are shared, freed, evicted and reused under running steps."""

import functools
import random

from gpu_stages.answers import Tokens
from gpu_stages.model import prompt
from gpu_stages.servers import stream, streamed, together
from gpu_stages.site import Site
from kvguard.testing import Fault
from kvguard.testing.server import greedy


def churn(site: Site) -> None:
    sizes, server, rng = site.sizes, site.server, random.Random(0)
    before, replies = len(site.pair.incidents()), []
    stem, oldest = prompt(10, sizes.chunk), prompt(11, sizes.chunk + 1)

    def send(key: str, tokens: Tokens, count: int) -> dict:
        replies.append((tokens, reply := server.generate(key, tokens, count)))
        return reply["meta_info"]

    def hang_up(key: str, tokens: Tokens) -> None:
        events = stream(server, key, streamed(greedy(tokens, 4 * sizes.new_tokens)))
        next(events)
        events.close()

    send(site.acme, oldest, 1)
    whole = []
    for wave in range(sizes.waves):
        # Each wave has two equal prompts and a client that leaves. Together they need more than the pool.
        own = [rng.randrange(2 * sizes.chunk, 3 * sizes.chunk) for _ in range(sizes.batch - 1)]
        prompts = [stem + prompt(100 * (wave + 1) + at, length) for at, length in enumerate(own)]
        keys = [(site.acme, site.globex)[at % 2] for at in range(len(prompts))]
        site.faults.arm(Fault("none", prompts[0], step=1, retract=True))
        site.faults.gather(sizes.batch)
        counts = [rng.randint(3, sizes.new_tokens) for _ in prompts]
        calls = [functools.partial(send, *call) for call in zip(keys, prompts, counts, strict=True)]
        together(functools.partial(hang_up, keys[-1], prompts[-1]), *calls)
        whole.append(site.pool_is_whole())
    checks = {
        "some requests hit": any(reply["meta_info"]["cached_tokens"] for _, reply in replies),
        "some were retracted": any(reply["meta_info"]["num_retractions"] for _, reply in replies),
        "the oldest entry was evicted": send(site.acme, oldest, 1)["cached_tokens"] == 0,
        "the pool is whole": all(whole),
        "no false alarm": len(site.pair.incidents()) == before,
    }
    site.conclude("churn", checks, [(tokens, reply["output_ids"]) for tokens, reply in replies])
