"""Other pools and kinds of model, each in a real server beside a stock one."""

import base64
import functools
import io
import itertools
import types

import pytest
from PIL import Image
from traffic import CHECK_BYTES, Stock, events, eventually, make_policy, prompt, started_together, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

WHOLE = {"twice": 0, "lost": 0, "residue": 0}
TRITON = ("--attention-backend", "triton", "--dtype", "float16", "--triton-attention-num-kv-splits", "1")
DRAFTS = (
    "--speculative-eagle-topk",
    "1",
    "--speculative-num-steps",
    "2",
    "--speculative-num-draft-tokens",
    "3",
)
CHUNKS = ("--chunked-prefill-size", "128")
# A flood of short prompts then fills a hybrid's second pool before its first.
ROOMY = (*CHUNKS, "--max-total-tokens", "896")
HYBRIDS, SPECULATING = ["sliding_window", "mamba"], ["eagle", "eagle3"]
FAMILIES = {
    "eagle": ("gqa", (*TRITON, *DRAFTS, "--speculative-algorithm", "NEXTN")),
    "eagle3": ("sliding_window", (*TRITON, *DRAFTS, *CHUNKS, "--speculative-algorithm", "EAGLE3")),
    "sliding_window": (
        "sliding_window",
        (*TRITON, *ROOMY, "--page-size", "2", "--swa-full-tokens-ratio", "0.46"),
    ),
    "mamba": ("mamba", (*ROOMY, "--max-mamba-cache-size", "12", "--enable-mixed-chunk")),
    "int4": ("int4", ("--dtype", "float16")),
    "vision": ("vision", ()),
}
FAULTS = {
    "eagle": [
        {"kind": "freed_in_use", "step": 2, "position": 3},
        {"kind": "flipped_bit", "step": 0, "position": 3},
    ],
    # The oldest position that the step reads, which is outside the window of its first new slot.
    "eagle3": [{"kind": "foreign_window", "step": 2, "position": 41}],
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
PUBLIC = prompt(0, 64)
"""What is shared. With speculation the prefix has one token more, on which the last draft KV depends."""


@pytest.fixture(scope="module", params=FAMILIES)
def site(request, tmp_path_factory):
    family, flags = FAMILIES[request.param]
    if request.param in SPECULATING:
        flags += ("--speculative-draft-model-path", str(tiny_model(f"{request.param}_draft", **FEW_HEADS)))
    flags = ("--max-total-tokens", "512", "--max-running-requests", "4", *flags)
    env = {} if family in ("int4", "vision") else {"TRITON_INTERPRET": "1"}
    model = tiny_model(family, **FEW_HEADS if "triton" in flags else {})
    tenants, extra = {"acme": "", "globex": ""}, CHECK_BYTES * (request.param == "eagle")
    if request.param in HYBRIDS:
        tenants["reserving"] = "reserved_tokens = 256"
    if request.param in HYBRIDS + SPECULATING:
        public = PUBLIC + [7] * (request.param in SPECULATING)
        extra += f'\n[[public_prefixes]]\nname = "public"\ntoken_ids = {public}\n'
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants, extra)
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


def flush(site):
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    eventually(lambda: cached_tokens(site) == len(PUBLIC) * (site.name in HYBRIDS + SPECULATING))


def cached_tokens(site):
    return site.faults.pool()["cached"] * (2 if site.name == "sliding_window" else 1)


def hit(site, key, tokens, **fields):
    answer = site.server.generate(key, tokens, 2, **fields)
    assert site.stock.agrees(tokens, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


def test_the_owner_hits_a_neighbour_does_not_and_tokens_are_stocks(site):
    tokens = prompt(1, LENGTH)
    answers = [site.server.generate(key, tokens, NEW_TOKENS) for key in (site.acme, site.acme, site.globex)]
    first, again, neighbour = (answer["meta_info"]["cached_tokens"] for answer in answers)
    assert (first, neighbour) == (0, 0) and again >= 64
    assert all(site.stock.agrees(tokens, answer["output_ids"]) for answer in answers)
    if site.name in SPECULATING:
        assert answers[0]["meta_info"]["spec_verify_ct"]


def test_the_pool_is_the_one_that_was_predicted(site):
    assert "the KV pool is as predicted" in site.server.log()


def test_eviction_raises_no_false_alarm_and_leaves_no_residue(site):
    prompts = [prompt(1, LENGTH)[: seed % 2 * 66] + prompt(seed, 90) for seed in range(10, 16)]
    keys = itertools.cycle([site.acme, site.acme, site.globex])
    answers = together(*(functools.partial(site.server.generate, next(keys), p, 3) for p in prompts))
    site.stock.learn(prompts, 3)
    assert [at for at, p in enumerate(prompts) if not site.stock.agrees(p, answers[at]["output_ids"])] == []
    assert not events(site.policy, "incident")
    assert site.faults.pool().items() >= WHOLE.items()
    for name in ("acme", "globex"):
        site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": name}).raise_for_status()
    flush(site)
    assert site.faults.pool().items() >= WHOLE.items()


@pytest.mark.parametrize("site", SPECULATING, indirect=True)
def test_with_speculation_a_position_is_public_only_if_the_next_token_is_too(site):
    flush(site)
    tokens, leaving = [*PUBLIC, 7, *prompt(3, 4)], [*PUBLIC, 8, *prompt(3, 4)]
    assert [hit(site, key, tokens) for key in (site.acme, site.acme, site.globex)] == [64, 67, 64]
    shared = 63 if site.name == "eagle" else 0
    assert [hit(site, key, leaving) for key in (site.acme, site.globex)] == [shared, shared]
    assert not events(site.policy, "incident")


@pytest.mark.parametrize("site", ["eagle3"], indirect=True)
def test_a_window_slides_past_accepted_and_rejected_drafts(site):
    body = greedy(prompt(7, 30), 24)
    body["sampling_params"]["logit_bias"] = {"100": 100, "101": 100}
    ours = site.server.post("/generate", site.acme, body).json()
    assert ours["output_ids"] == site.stock_server.post("/generate", None, body).json()["output_ids"]
    assert set(ours["output_ids"]) == {100, 101} and ours["meta_info"]["spec_verify_ct"] < 22
    assert not events(site.policy, "incident")
    assert site.faults.pool().items() >= WHOLE.items()


@pytest.mark.parametrize("site", HYBRIDS, indirect=True)
def test_a_hybrid_shares_a_public_prefix_whole_or_not_at_all(site):
    flush(site)
    tokens = PUBLIC + prompt(3, 6)
    from_scratch = {"return_logprob": True, "logprob_start_len": 0}
    assert hit(site, site.acme, tokens, **from_scratch) == 0
    assert cached_tokens(site) == len(PUBLIC)
    assert [hit(site, key, tokens) for key in (site.acme, site.globex)] == [64, 64]
    assert [hit(site, key, PUBLIC[:40] + prompt(4, 4)) for key in (site.acme, site.globex)] == [0, 0]
    assert not events(site.policy, "incident")


@pytest.mark.parametrize("site", HYBRIDS, indirect=True)
def test_a_reservation_and_a_public_prefix_outlast_a_flood_of_the_second_pool(site):
    flush(site)
    tokens = prompt(5, LENGTH)
    assert [hit(site, key, tokens) for key in (site.reserving, site.acme)] == [0, 0]
    # More checkpoints than the Mamba pool has states, and more tokens than the window pool has room for.
    flood = [prompt(seed, 65) for seed in range(100, 112 if site.name == "mamba" else 108)]
    body = greedy([], 1) | {"input_ids": flood}
    site.server.post("/generate", site.globex, body).raise_for_status()
    assert hit(site, site.reserving, tokens) >= 64 and hit(site, site.acme, tokens) == 0
    assert hit(site, site.acme, PUBLIC + prompt(6, 2)) == 64
    site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "reserving"}).raise_for_status()
    assert hit(site, site.reserving, tokens) == 0
    assert not events(site.policy, "incident")
    assert site.faults.pool().items() >= WHOLE.items()


def test_each_fault_ends_one_request(site):
    victim, other = prompt(1, LENGTH), prompt(2, LENGTH + 4)
    for fault in EVERYWHERE + FAULTS.get(site.name, []):
        flush(site)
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


@pytest.mark.matrix
def test_a_mixed_step_reads_one_position_more_of_a_window_than_a_decode_step_and_it_is_checked(tmp_path):
    """SGLang's Triton kernels differ in that, so stock's own tokens depend on which of them a batch runs."""
    policy, model = make_policy(tmp_path, {"acme": ""}), tiny_model("sliding_window", **FEW_HEADS)
    key, env, flags = policy.tenant_keys["acme"], {"TRITON_INTERPRET": "1"}, (*TRITON, "--skip-server-warmup")
    mixing = ("--enable-mixed-chunk", "--chunked-prefill-size", "40")
    guarded = serve(model, *flags, *mixing, policy=policy.path, env=env, faults=True)
    with started_together(guarded, serve(model, *flags, env=env)) as (server, stock):
        for seed in range(40):
            tokens = prompt(seed, 40)
            first, decoded = stock.generate(None, tokens, 2)["output_ids"]
            (extended,) = stock.generate(None, [*tokens, first], 1)["output_ids"]
            if decoded != extended:
                break
        assert decoded != extended
        faults = Faults(server)

        def mixed(*fault):
            """The prompt fills the first step, so its second token comes beside the neighbour's prefill."""
            server.post("/flush_cache?timeout=60", policy.admin_key).raise_for_status()
            for one in fault:
                faults.arm(one)
            faults.gather(2)
            neighbour = functools.partial(server.generate, key, prompt(99, 20), 1)
            return together(lambda: server.post("/generate", key, greedy(tokens, 2)), neighbour)[0]

        assert server.generate(key, tokens, 2)["output_ids"] == [first, decoded]
        assert mixed().json()["output_ids"] == [first, extended]
        oldest = 40 + 1 - 32  # the window is 32 tokens, the step's own among them
        ended = mixed(Fault("window_index", tokens, step="extend", position=oldest, value=1))
        assert faults.fired() and "kv_ownership_violation" in ended.text
