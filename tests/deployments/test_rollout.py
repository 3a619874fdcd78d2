"""Prefixes that change, and `on_violation = "log"`, with other pools, with a draft, and on several ranks."""

import types

import pytest
from traffic import events, eventually, make_policy, prompt, together

from kvguard import Policy
from kvguard.testing import Fault, Faults, serve, tiny_model

pytestmark = [pytest.mark.long, pytest.mark.matrix]

TRITON = ("--attention-backend", "triton", "--dtype", "float16", "--triton-attention-num-kv-splits", "1")
DRAFTS = ("--speculative-algorithm", "NEXTN", "--speculative-eagle-topk", "1", "--speculative-num-steps", "2")
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
SETUPS = {
    "sliding_window": ("sliding_window", (*TRITON, "--page-size", "2", "--swa-full-tokens-ratio", "0.6")),
    "mamba": ("mamba", ("--max-mamba-cache-size", "16")),
    "eagle": ("gqa", (*TRITON, *DRAFTS, "--speculative-num-draft-tokens", "3")),
    "two ranks": ("gqa", ("--tp-size", "2")),
    "hicache": ("gqa", ("--enable-hierarchical-cache", "--page-size", "4")),
}
FAULTS = {
    "sliding_window": {"kind": "foreign_window", "step": 1, "position": -3},
    "mamba": {"kind": "state_index", "step": 1, "value": 2},
    "eagle": {"kind": "foreign_page", "step": 1, "count": 12},
    "two ranks": {"kind": "foreign_page", "step": 1, "count": 12},
}


@pytest.fixture(scope="module", params=SETUPS)
def site(request, tmp_path_factory):
    family, flags = SETUPS[request.param]
    flags += ("--max-total-tokens", "1024", "--max-running-requests", "2", "--chunked-prefill-size", "128")
    if request.param == "eagle":
        flags += ("--speculative-draft-model-path", str(tiny_model("eagle_draft", **FEW_HEADS)))
    env = {"TRITON_INTERPRET": "1"} if "triton" in flags or family == "mamba" else {}
    env |= {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if "--tp-size" in flags else {}
    model = tiny_model(family, **FEW_HEADS if "triton" in flags else {})
    # A faulty request reads whatever was left in a page, which stock SGLang does not zero.
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"a": "", "b": ""}, "\n[guard]\nscrub = false\n")

    def start(policy=None):
        return serve(model, *flags, "--skip-server-warmup", policy=policy, env=env, faults=True)

    with start(policy.path) as server:
        yield types.SimpleNamespace(
            name=request.param,
            server=server,
            start=start,
            policy=policy,
            text=policy.path.read_text(),
            ranks=range(2 if "--tp-size" in flags else 1),
            **policy.tenant_keys,
        )


def status(site):
    return site.server.get("/kvguard/status", site.policy.admin_key).json()


def put(site, more):
    """Returns why the server refused the policy, if it did."""
    site.policy.path.write_text(site.text + more)
    wanted = Policy.load(site.policy.path).fingerprint
    eventually(lambda: (now := status(site)["policy"])["error"] or now["fingerprint"] == wanted)
    return status(site)["policy"]["error"]


def is_whole(site):
    pools = together(*(Faults(site.server, rank).pool for rank in site.ranks))
    return all(pool["twice"] == pool["lost"] == 0 for pool in pools)


def test_a_fault_that_is_only_logged_gives_the_answer_that_it_gives_on_stock(site):
    victim, other = prompt(1, 20), prompt(2, 66 if site.name == "mamba" else 20)
    refusal = put(site, 'on_violation = "log"\n')
    if site.name == "hicache":
        assert "--enable-hierarchical-cache" in refusal and status(site)["on_violation"] == "abort"
        site.policy.path.write_text(site.text)
        eventually(lambda: status(site)["policy"]["error"] is None)
        return

    def answer(server):
        injectors = [Faults(server, rank) for rank in site.ranks]
        for faults in injectors:
            faults.arm(Fault(victim=victim, other=other, **FAULTS[site.name]))
        server.generate(site.a, other, 2)
        meta = server.generate(site.b, victim, 5, return_logprob=True)["meta_info"]
        assert all(faults.fired() for faults in injectors)
        return [logprob for logprob, *_ in meta["output_token_logprobs"]]

    with site.start() as stock:
        theirs = answer(stock)
    assert answer(site.server) == pytest.approx(theirs, abs=1e-4)
    assert {event["on_violation"] for event in events(site.policy, "incident")} == {"log"}
    assert is_whole(site)
    again = site.server.generate(site.b, victim, 5, return_logprob=True)["meta_info"]["output_token_logprobs"]
    assert [logprob for logprob, *_ in again] != pytest.approx(theirs, abs=1e-4)


def test_a_prefix_is_added_changed_and_removed(site):
    draft, incidents = [7] * (site.name == "eagle"), len(events(site.policy, "incident"))
    first, second, tails = prompt(3, 64) + draft, prompt(4, 64) + draft, iter(range(10, 20))

    def hits(key, prefix):
        return site.server.generate(key, prefix + prompt(next(tails), 4), 1)["meta_info"]["cached_tokens"]

    for prefix, gone in ((first, None), (second, first)):
        assert put(site, f'[[public_prefixes]]\nname = "p"\ntoken_ids = {prefix}\n') is None
        eventually(
            lambda: status(site)["public_prefixes"].get("p") == {"tokens": 64, "ready": True, "hits": 0}
        )
        assert (hits(site.a, prefix), status(site)["public_prefixes"]["p"]["hits"]) == (64, 1)
        assert gone is None or hits(site.b, gone) == 0
    assert put(site, "") is None
    eventually(lambda: not status(site)["public_prefixes"])
    assert hits(site.b, second) == 0
    assert is_whole(site) and len(events(site.policy, "incident")) == incidents
