"""MiniMax M3's and DeepSeek V4's pools, each in a real server beside a stock one. Both have stand-ins."""

import contextlib
import functools
import itertools
import types

import pytest
from traffic import CHECK_BYTES, Stock, events, eventually, make_policy, prompt, together

from kvguard.sglang.versions import IS_1_0
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

WHOLE = {"twice": 0, "lost": 0, "residue": 0}
ENV = {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
SMALL = ("--max-total-tokens", "3072", "--max-running-requests", "4", "--chunked-prefill-size", "512")
FLAGS = {
    "minimax": (*SMALL, "--page-size", "128"),
    "deepseek_v4": (*SMALL, "--swa-full-tokens-ratio", "0.84"),
}
BUFFERS = {"minimax": 9, "deepseek_v4": 8}
EAGLE = ("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1")
REPLICAS = (
    "--tp-size",
    "2",
    *(("--attn-dp-size", "2") if IS_1_0 else ("--dp-size", "2", "--enable-dp-attention")),
)
LAUNCHES = {
    "minimax": ("minimax", ()),
    "v4_eagle": (
        "deepseek_v4",
        (*EAGLE, "--speculative-num-steps", "2", "--speculative-num-draft-tokens", "3"),
    ),
    "v4": ("deepseek_v4", ()),
    "v4_dspark": ("deepseek_v4", ("--speculative-algorithm", "DSPARK")),
    "v4_replicas": (
        "deepseek_v4",
        (*REPLICAS, "--max-running-requests", "8", "--chunked-prefill-size", "1024"),
    ),
}
IN_CI = ("minimax", "v4_eagle")
IN_PAGES = [
    {"kind": "foreign_page", "step": 1, "count": 256},
    {"kind": "freed_in_use", "step": 1, "position": 3},
]
FAULTS = {
    "minimax": IN_PAGES
    + [
        {"kind": "wiped_buffer", "step": 0, "value": buffer} for buffer in (5, 6, 7, 8)
    ],  # a V, all of the index
    "deepseek_v4": [
        *IN_PAGES,
        {"kind": "foreign_window", "step": 1, "position": -3},
        # The last position of the adopted page, whose ring completes the first new entry of ratio 4.
        {"kind": "foreign_window", "step": 0, "position": 255},
        {"kind": "window_freed", "step": 1, "position": -3},
        {"kind": "foreign_row", "step": 1},
    ],
}
LENGTH, NEW_TOKENS = 382, 5
"""The second decode step completes an entry of each ratio, from what the prefill has left in the rings."""
PUBLIC = prompt(0, 257)


@pytest.fixture(scope="module")
def stock_of():
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(family):
            flags = (*FLAGS[family], "--skip-server-warmup")
            return stack.enter_context(
                serve(tiny_model(family), *flags, env=ENV, faults=True, stand_ins=True)
            )

        yield start


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.matrix] * (name not in IN_CI)) for name in LAUNCHES],
)
def site(request, stock_of, tmp_path_factory):
    family, flags = LAUNCHES[request.param]
    extra = CHECK_BYTES * (family == "minimax") + f'\n[[public_prefixes]]\nname = "p"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""}, extra)
    stock = stock_of(family)
    with serve(
        tiny_model(family), *FLAGS[family], *flags, policy=policy.path, env=ENV, faults=True, stand_ins=True
    ) as server:
        yield types.SimpleNamespace(
            family=family,
            speculates="--speculative-algorithm" in flags,
            server=server,
            stock=Stock(stock),
            stock_server=stock,
            faults=Faults(server),
            replicas=2 if "--tp-size" in flags else 1,
            policy=policy,
            **policy.tenant_keys,
        )


def flush(site):
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    eventually(lambda: all(pool["cached"] for pool in pools(site)))  # the public prefix


def pools(site):
    return together(*(Faults(site.server, replica=replica).pool for replica in range(site.replicas)))


def is_whole(site, **more):
    return all(pool.items() >= (WHOLE | more).items() for pool in pools(site))


def send(site, key, tokens, count, replica=0, **sampling):
    body = greedy(tokens, count) | ({"routed_dp_rank": int(replica)} if site.replicas > 1 else {})
    body["sampling_params"] |= sampling
    return site.server.post("/generate", key, body)


def output(site, *args, **options):
    return send(site, *args, **options).raise_for_status().json()["output_ids"]


def hit(site, key, tokens):
    answer = send(site, key, tokens, NEW_TOKENS).raise_for_status().json()
    assert site.stock.agrees(tokens, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


@pytest.mark.parametrize("family", FLAGS)
def test_on_stock_every_buffer_bears_on_the_answer(stock_of, family):
    """Otherwise the stand-ins would agree with stock whatever kvguard did to that buffer."""
    server, tokens = stock_of(family), prompt(1, LENGTH)

    def logprobs(fault):
        server.post("/flush_cache?timeout=60", None).raise_for_status()
        Faults(server).arm(fault)
        answer = server.generate(None, tokens, 3, return_logprob=True)
        assert Faults(server).fired()
        return answer["meta_info"]["output_token_logprobs"]

    right = logprobs(Fault("none", tokens))
    wiped = [logprobs(Fault("wiped_buffer", tokens, step=1, value=n)) for n in range(BUFFERS[family])]
    assert logprobs(Fault("none", tokens)) == right  # which leaves a sound cache for the other tests
    assert [number for number, answer in enumerate(wiped) if answer == right] == []


def test_the_owner_hits_a_neighbour_does_not_and_tokens_are_stocks(site):
    assert "the KV pool is as predicted" in site.server.log()
    flush(site)
    keys = site.acme, site.acme, site.globex
    assert [hit(site, key, prompt(1, LENGTH)) for key in keys] == [0, 256, 0]
    assert [hit(site, key, PUBLIC + prompt(2, 260)) for key in keys] == [256, 512, 256]
    assert not events(site.policy, "incident")


@pytest.mark.parametrize("site", ["v4_eagle"], indirect=True)
def test_a_chat_in_deepseeks_own_encoding_hits_for_its_sender_alone(site):
    body = {"model": "m", "messages": [{"role": "user", "content": "word " * 270}], "max_tokens": 1}
    answers = [
        site.server.post("/v1/chat/completions", key, body) for key in (site.acme, site.acme, site.globex)
    ]
    details = [
        answer.raise_for_status().json()["usage"].get("prompt_tokens_details") or {} for answer in answers
    ]
    assert [each.get("cached_tokens", 0) for each in details] == [0, 256, 0]


def test_eviction_raises_no_false_alarm_and_leaves_no_residue(site):
    prompts = [prompt(1, 256)[: seed % 2 * 256] + prompt(seed, 380 + seed * 15) for seed in range(10)]
    keys = itertools.cycle([site.acme, site.acme, site.globex])
    # A second replica gets fewer, so that its batches are padded, or idle.
    outputs = together(
        *(functools.partial(output, site, next(keys), p, 3, at % 5 == 0) for at, p in enumerate(prompts))
    )
    site.stock.learn(prompts, 3)
    assert [at for at, p in enumerate(prompts) if not site.stock.agrees(p, outputs[at])] == []
    assert is_whole(site)
    for name in ("acme", "globex"):
        site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": name}).raise_for_status()
    assert is_whole(site, cached=2 if site.family == "minimax" else 1)
    assert not events(site.policy, "incident")


def test_decoding_goes_on_into_a_new_page_past_accepted_and_rejected_drafts(site):
    body = greedy(prompt(7, 758), 20)
    body["sampling_params"]["logit_bias"] = {"100": 100, "101": 100}
    ours = send(site, site.acme, body["input_ids"], 20, **body["sampling_params"]).json()
    assert ours["output_ids"] == site.stock_server.post("/generate", None, body).json()["output_ids"]
    if site.speculates:
        assert set(ours["output_ids"]) == {100, 101}
        assert 7 < ours["meta_info"]["spec_verify_ct"] < 19
    assert not events(site.policy, "incident")
    assert is_whole(site)


def test_each_fault_ends_one_request(site):
    victim, other = prompt(1, LENGTH), prompt(2, LENGTH + 2)
    for fault in FAULTS[site.family]:
        flush(site)
        output(site, site.globex, victim[:260], 1)
        site.faults.arm(Fault(victim=victim, other=other * fault["kind"].startswith("foreign"), **fault))
        site.faults.gather(2)
        bystander, ended = together(
            lambda: output(site, site.acme, other, 8),
            lambda: send(site, site.globex, victim, 8),
        )
        assert site.faults.fired(), fault
        assert (ended.status_code, "kv_ownership_violation" in ended.text) == (500, True), fault
        assert site.stock.agrees(other, bystander), fault
        assert is_whole(site), fault
        assert site.stock.agrees(victim, output(site, site.globex, victim, 3)), fault


@pytest.mark.matrix
@pytest.mark.parametrize("family", FLAGS)
def test_without_page_checks_namespaces_stay_apart_and_pages_are_scrubbed(stock_of, family, tmp_path):
    policy = make_policy(tmp_path, {"acme": "", "globex": ""}, "\n[guard]\ncheck_pages = false\n")
    acme, globex = policy.tenant_keys.values()
    model, stock = tiny_model(family), Stock(stock_of(family))
    with serve(model, *FLAGS[family], policy=policy.path, env=ENV, faults=True, stand_ins=True) as server:
        site = types.SimpleNamespace(server=server, stock=stock, replicas=1)
        assert [hit(site, key, prompt(1, LENGTH)) for key in (acme, acme, globex)] == [0, 256, 0]
        assert is_whole(site)


@pytest.mark.matrix
def test_a_variant_that_is_not_known_keeps_namespaces_apart_and_says_what_is_given_up(tmp_path):
    policy = make_policy(tmp_path, {"acme": "", "globex": ""}, "\n[guard]\ncheck_pages = false\n")
    acme, globex = policy.tenant_keys.values()
    flags = (*FLAGS["deepseek_v4"], "--json-model-override-args", '{"sliding_window": 64}')
    with serve(tiny_model("deepseek_v4"), *flags, policy=policy.path, env=ENV, stand_ins=True) as server:
        answers = [server.generate(key, prompt(1, LENGTH), 2) for key in (acme, acme, globex)]
        assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [0, 256, 0]
        assert "the KV pool is as predicted" in server.log() and "cannot be scrubbed" in server.log()
