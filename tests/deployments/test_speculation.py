"""Qwen3.5 with its own MTP layer, and DSPARK. Each runs beside a stock server that does not speculate."""

import functools
import itertools
import types

import pytest
from traffic import (
    Stock,
    events,
    make_policy,
    prompt,
    started_together,
    together,
    wait_until_pinned,
)

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

WHOLE = {"twice": 0, "lost": 0, "residue": 0}
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
INTERPRET = {"TRITON_INTERPRET": "1"}
TRITON = ("--attention-backend", "triton", "--triton-attention-num-kv-splits", "1")
SMALL = ("--max-total-tokens", "320", "--max-running-requests", "2", "--chunked-prefill-size", "128")
PLAIN = ("--dtype", "float16", "--skip-server-warmup")
NEXTN = (
    *("--speculative-algorithm", "NEXTN", "--speculative-eagle-topk", "1", "--speculative-num-steps", "2"),
    *("--speculative-num-draft-tokens", "3", "--max-mamba-cache-size", "11", "--mamba-track-interval", "64"),
)
FAULTS = {
    "nextn": [{"kind": "foreign_state"}, {"kind": "foreign_save"}, {"kind": "foreign_draft_states"}],
    "dspark": [{"kind": "foreign_page", "count": 4}],
}
MORE_FAULTS = {
    "nextn": [{"kind": "foreign_page", "count": 4}, {"kind": "state_freed"}, {"kind": "state_index"}],
    "dspark": [{"kind": "freed_in_use", "position": 3}, {"kind": "index", "position": -1, "value": 10**8}],
}
PUBLIC = prompt(0, 64)


def launch(name):
    """Return the model, and the flags with which it speculates."""
    if name == "nextn":
        return tiny_model("qwen3_5", **FEW_HEADS), NEXTN
    draft = str(tiny_model("dspark_draft", **FEW_HEADS))
    flags = ("--speculative-algorithm", "DSPARK", "--speculative-draft-model-path", draft)
    return tiny_model("gqa", **FEW_HEADS), (*flags, "--page-size", "4")


@pytest.fixture(scope="module", params=FAULTS)
def site(request, tmp_path_factory):
    model, flags = launch(request.param)
    public = f'\n[[public_prefixes]]\nname = "public"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""}, public)
    guarded = serve(model, *PLAIN, *TRITON, *SMALL, *flags, policy=policy.path, env=INTERPRET, faults=True)
    with started_together(guarded, serve(model, *PLAIN, env=INTERPRET)) as (server, stock):
        wait_until_pinned(server, policy.admin_key, len(PUBLIC))
        yield types.SimpleNamespace(
            name=request.param,
            server=server,
            stock=Stock(stock),
            stock_server=stock,
            faults=Faults(server),
            policy=policy,
            **policy.tenant_keys,
        )


def hit(site, key, tokens, count=1):
    answer = site.server.generate(key, tokens, count)
    assert site.stock.agrees(tokens, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


def two_tokens(tokens, count):
    """A request for tokens 100 and 101 alone, of which either draft guesses some."""
    body = greedy(tokens, count)
    body["sampling_params"]["logit_bias"] = {"100": 100, "101": 100}
    return body


def test_accepted_drafts_are_stocks_tokens_and_are_cached_for_their_owner_alone(site):
    """The output crosses position 64, so a Mamba checkpoint is saved from a draft state."""
    assert "the KV pool is as predicted" in site.server.log()
    body = two_tokens(prompt(7, 60), 8)
    ours = site.server.post("/generate", site.acme, body).json()
    assert ours["output_ids"] == site.stock_server.post("/generate", None, body).json()["output_ids"]
    counts = ours["meta_info"]
    assert 0 < counts["spec_num_correct_drafts"] < counts["spec_num_proposed_drafts"]
    tokens = prompt(7, 60) + ours["output_ids"]
    assert [hit(site, key, tokens) for key in (site.acme, site.globex)] == [64, 0]
    assert site.faults.pool().items() >= WHOLE.items()


def test_churn_behind_a_public_prefix_raises_no_false_alarm_and_leaves_no_residue(site):
    """Both tenants go on from the prefix with the same token, and their entries do not all fit."""
    prompts = [[*PUBLIC, 7, *prompt(seed, 66)] for seed in range(10, 14)]
    site.stock_server.generate(None, [*PUBLIC, 7], 1)  # so that stock too computes the prefix only once
    site.stock.learn(prompts, 3)
    keys = itertools.cycle([site.acme, site.globex])
    assert together(*(functools.partial(hit, site, next(keys), p, 3) for p in prompts)).count(64) >= 2
    assert not events(site.policy, "incident")
    for name in ("acme", "globex"):
        site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": name}).raise_for_status()
    pool = site.faults.pool()
    assert pool.items() >= WHOLE.items()
    assert pool["cached"] * (4 if site.name == "dspark" else 1) == len(PUBLIC)


@pytest.mark.parametrize("faults", [FAULTS, pytest.param(MORE_FAULTS, marks=pytest.mark.matrix)])
def test_a_fault_in_a_speculative_step_ends_one_request(site, faults):
    victim, other = prompt(1, 10), prompt(2, 12)
    site.stock.learn([victim, other], 4)
    for fault in faults[site.name]:
        named = other * fault["kind"].startswith("foreign")
        site.faults.arm(Fault(victim=victim, other=named, step=1, **fault))
        site.faults.gather(2)
        _, ended = together(
            functools.partial(hit, site, site.acme, other, 4),
            functools.partial(site.server.post, "/generate", site.globex, greedy(victim, 4)),
        )
        assert site.faults.fired(), fault
        assert (ended.status_code, "kv_ownership_violation" in ended.text) == (500, True), fault
        assert site.faults.pool().items() >= WHOLE.items(), fault
    hit(site, site.globex, victim, 3)


def test_options_of_one_request_leave_its_neighbour_alone(site):
    drawing = {"temperature": 1, "top_k": 5, "frequency_penalty": 1, "max_new_tokens": 3}
    for fields in (
        {"sampling_params": {"max_new_tokens": 0}},
        {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0},
        {"sampling_params": drawing},
    ):
        site.faults.gather(2)
        _, odd = together(
            functools.partial(hit, site, site.acme, prompt(2, 12), 3),
            functools.partial(site.server.post, "/generate", site.globex, greedy(prompt(3, 9), 3) | fields),
        )
        assert odd.status_code == 200, fields


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("guard", "flags"),
    [("check_pages = false", ()), ("", ("--page-size", "4"))],
)
def test_draft_states_are_zeroed_without_page_checks_and_with_larger_pages(tmp_path, guard, flags):
    policy = make_policy(tmp_path, {"acme": "", "globex": ""}, f"\n[guard]\n{guard}\n")
    acme, globex = policy.tenant_keys.values()
    model, speculating = launch("nextn")
    flags = (*PLAIN, *TRITON, *SMALL, *speculating, *flags)
    with serve(model, *flags, policy=policy.path, env=INTERPRET, faults=True) as server:
        answers = [server.generate(key, prompt(1, 70), 3) for key in (acme, acme, globex)]
        assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [0, 64, 0]
        assert answers[0]["output_ids"] == answers[1]["output_ids"]
        assert Faults(server).pool().items() >= WHOLE.items()
