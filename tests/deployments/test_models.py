"""Other pools and kinds of model, each in a real server beside a stock one."""

import base64
import functools
import io
import itertools
import types

import pytest
from PIL import Image
from traffic import CHECK_BYTES, Stock, events, make_policy, prompt, started_together, together

from kvguard.sglang.versions import IS_1_0
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

WHOLE = {"twice": 0, "lost": 0, "residue": 0}
TRITON = ("--attention-backend", "triton", "--dtype", "float16", "--triton-attention-num-kv-splits", "1")
EAGLE = (
    *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"),
    *("--speculative-num-steps", "2", "--speculative-num-draft-tokens", "3"),
)
FAMILIES = {
    "eagle": ("gqa", (*TRITON, *EAGLE)),
    "sliding_window": ("sliding_window", TRITON),
    "mamba": ("mamba", ("--max-mamba-cache-size", "24")),
    "int4": ("int4", ("--dtype", "float16")),
    "vision": ("vision", ()),
}
FAULTS = {
    "eagle": [
        {"kind": "freed_in_use", "step": 2, "position": 3},
        {"kind": "flipped_bit", "step": 0, "position": 3},
    ],
    "sliding_window": [
        {"kind": "foreign_window", "step": 2, "position": -3},
        {"kind": "window_index", "step": 0, "position": -1, "value": 10**8},
        {"kind": "window_freed", "step": 2, "position": -3},
    ],
    "mamba": [
        {"kind": "foreign_state", "step": 2},
        {"kind": "state_index", "step": 1, "value": 10**6},
        {"kind": "state_freed", "step": 2},
        {"kind": "foreign_checkpoint", "step": 0},
    ],
}
EVERYWHERE = [{"kind": "foreign_page", "step": 2, "count": 8}]
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
"""Triton's interpreter runs an attention kernel once for each head."""
LENGTH, NEW_TOKENS = 70, 5


@pytest.fixture(scope="module", params=FAMILIES)
def site(request, tmp_path_factory):
    family, flags = FAMILIES[request.param]
    if IS_1_0 and family in ("sliding_window", "mamba"):
        pytest.skip("on this SGLang hybrids start only with check_pages = false")
    if request.param == "eagle":
        flags += ("--speculative-draft-model-path", str(tiny_model("eagle_draft", **FEW_HEADS)))
    flags += ("--max-total-tokens", "512", "--max-running-requests", "4")
    env = {} if family in ("int4", "vision") else {"TRITON_INTERPRET": "1"}
    model = tiny_model(family, **FEW_HEADS if "triton" in flags else {})
    policy = make_policy(
        tmp_path_factory.mktemp("policy"),
        {"acme": "", "globex": ""},
        CHECK_BYTES * (request.param == "eagle"),
    )
    guarded = serve(model, *flags, policy=policy.path, env=env, faults=True)
    with started_together(guarded, serve(model, *flags, "--skip-server-warmup", env=env)) as (server, stock):
        yield types.SimpleNamespace(
            name=request.param,
            server=server,
            stock=Stock(stock),
            stock_server=stock,
            faults=Faults(server),
            policy=policy,
            **policy.tenant_keys,
        )


def test_the_owner_hits_a_neighbour_does_not_and_tokens_are_stocks(site):
    tokens = prompt(1, LENGTH)
    answers = [site.server.generate(key, tokens, NEW_TOKENS) for key in (site.acme, site.acme, site.globex)]
    first, again, neighbour = (answer["meta_info"]["cached_tokens"] for answer in answers)
    assert (first, neighbour) == (0, 0) and again >= 64
    assert all(site.stock.agrees(tokens, answer["output_ids"]) for answer in answers)
    if site.name == "eagle":
        assert answers[0]["meta_info"]["spec_verify_ct"]


def test_the_pool_is_the_one_that_was_predicted(site):
    assert "the KV pool is as predicted" in site.server.log()


def test_eviction_raises_no_false_alarm_and_leaves_no_residue(site):
    prompts = [prompt(1, LENGTH)[: seed % 2 * 66] + prompt(seed, 90) for seed in range(10, 16)]
    keys = itertools.cycle([site.acme, site.acme, site.globex])
    answers = together(*(functools.partial(site.server.generate, next(keys), p, 3) for p in prompts))
    site.stock.learn(prompts, 3)
    assert all(site.stock.agrees(p, a["output_ids"]) for p, a in zip(prompts, answers, strict=True))
    assert not events(site.policy, "incident")
    assert site.faults.pool().items() >= WHOLE.items()
    for name in ("acme", "globex"):
        site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": name}).raise_for_status()
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    assert site.faults.pool().items() >= (WHOLE | {"cached": 0}).items()


def test_each_fault_ends_one_request(site):
    victim, other = prompt(1, LENGTH), prompt(2, LENGTH + 4)
    for fault in EVERYWHERE + FAULTS.get(site.name, []):
        site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
        site.server.generate(site.globex, victim[:66], 1)
        site.faults.arm(Fault(victim=victim, other=other * fault["kind"].startswith("foreign"), **fault))
        site.faults.gather(2)
        bystander, ended = together(
            lambda: site.server.generate(site.acme, other, NEW_TOKENS),
            lambda: site.server.post("/generate", site.globex, greedy(victim, NEW_TOKENS)),
        )
        assert site.faults.fired(), fault
        assert (ended.status_code, "kv_ownership_violation" in ended.text) == (500, True), fault
        assert site.stock.agrees(other, bystander["output_ids"]), fault
        assert site.faults.pool().items() >= WHOLE.items(), fault
        assert site.stock.agrees(victim, site.server.generate(site.globex, victim, 3)["output_ids"]), fault


@pytest.mark.parametrize("site", ["vision"], indirect=True)
def test_an_image_hits_for_its_sender_alone(site):
    def ask(server, key, colour):
        file = io.BytesIO()
        Image.new("RGB", (112, 112), colour).save(file, "PNG")
        image = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return server.generate(key, "<|vision_start|><|image_pad|><|vision_end|>Describe.", image_data=image)

    sent = [(site.acme, "red"), (site.acme, "red"), (site.globex, "red"), (site.acme, "blue")]
    answers = [ask(site.server, key, colour) for key, colour in sent]
    first, again, neighbour, changed = (answer["meta_info"]["cached_tokens"] for answer in answers)
    assert (first, neighbour) == (0, 0) and changed <= 1 and again > 16
    assert [a["output_ids"] for a in answers] == [
        ask(site.stock_server, None, c)["output_ids"] for _, c in sent
    ]
    assert answers[0]["output_ids"] != answers[3]["output_ids"]


def test_without_page_checks_a_hybrid_keeps_namespaces_apart_and_says_what_is_given_up(tmp_path):
    policy = make_policy(tmp_path, {"acme": "", "globex": ""}, "\n[guard]\ncheck_pages = false\n")
    acme, globex = policy.tenant_keys.values()
    model = tiny_model("sliding_window", **FEW_HEADS)
    with serve(model, *TRITON, policy=policy.path, env={"TRITON_INTERPRET": "1"}) as server:
        answers = [server.generate(key, prompt(1, 40), 2) for key in (acme, acme, globex)]
        assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [0, 39, 0]
        (given_up,) = server.get("/kvguard/status", policy.admin_key).json()["given_up"]
        assert "check_pages is off" in given_up and given_up in server.log()
        assert "the KV pool is as predicted" in server.log()
