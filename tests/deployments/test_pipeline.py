"""Pipeline parallelism. A stage that fell out of step with the others would hang or stop the server."""

import contextlib
import functools
import itertools
import json
import os
import types

import pytest
from traffic import Stock, events, eventually, make_policy, prompt, started_together, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import bearer, greedy

pytestmark = pytest.mark.long

PUBLIC = prompt(0, 64)
UNTIED = {"tie_word_embeddings": False}
LAYOUTS = {
    "two_stages": ("gqa", UNTIED, 2, 1, ()),
    "three_stages": (
        *("gqa", UNTIED | {"num_hidden_layers": 3}, 3, 1),
        ("--page-size", "16", "--pp-async-batch-depth", "1"),
    ),
    "mamba": ("mamba_layers", {}, 2, 2, ("--max-mamba-cache-size", "16")),
}
POOL = 768
SLOW_STOP = r"(?s)(?=(.|..|...)+[\x01\x02])"
SLOW_TO_MATCH = "root ::= s\ns ::= s s s s | s s | [a-z]"

PLUGIN = """
def register():
    from sglang.srt.runtime_context import get_parallel
    from kvguard.serving.fairness.grammars import TriedCompiler

    def compile(compiler, method, *args, real=TriedCompiler._compile, **kwargs):
        if "only the first stage" in repr((args, kwargs)) and get_parallel().pp_rank:
            raise ValueError("too slow here")
        return real(compiler, method, *args, **kwargs)

    TriedCompiler._compile = compile

    from sglang.srt.models.granitemoehybrid import GraniteMoeHybridForCausalLM as Granite

    def load_weights(model, weights, real=Granite.load_weights):
        own = {tuple(name.split(".")[:3]) for name, _ in model.named_parameters()}
        return real(model, [pair for pair in weights if tuple(pair[0].split(".")[:3]) in own])

    Granite.load_weights = load_weights
"""
"""Makes one grammar fail on the later stages, as one that is near a limit in time can.

It also keeps other stages' weights from Granite's loader, which would stop at the first.
"""


def with_plugin(folder):
    (folder / "late_failure.py").write_text(PLUGIN)
    (record := folder / "late_failure-0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: late-failure\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nlate_failure = late_failure:register\n")
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


@pytest.fixture(
    scope="module",
    params=[
        "two_stages",
        *(pytest.param(name, marks=pytest.mark.matrix) for name in ("three_stages", "mamba")),
    ],
)
def site(request, tmp_path_factory):
    family, config, stages, ranks, flags = LAYOUTS[request.param]
    tenants = {"acme": "", "globex": "", "expiring": 'idle_ttl = "1s"', "small": "max_running_tokens = 100"}
    extra = f'\n[[public_prefixes]]\nname = "p"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants, extra)
    common = ("--max-total-tokens", str(POOL), "--max-running-requests", "4", "--skip-server-warmup")
    flags += (*common, "--pp-size", str(stages), "--tp-size", str(ranks), "--chunked-prefill-size", "64")
    env = {"TRITON_INTERPRET": "1"} if family != "gqa" else {}
    ours = env | {"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0101"[: stages * ranks])}
    ours["PYTHONPATH"] = with_plugin(tmp_path_factory.mktemp("plugin"))
    model = tiny_model(family, **config)
    guarded = serve(model, *flags, policy=policy.path, env=ours, faults=True, timeout=200)
    with started_together(guarded, serve(model, *common, env=env)) as (server, stock):
        site = types.SimpleNamespace(server=server, stock=Stock(stock), policy=policy, **policy.tenant_keys)
        site.faults = [Faults(server, rank) for rank in range(stages * ranks)]
        site.page, site.mamba = 16 if "--page-size" in flags else 1, family != "gqa"
        eventually(lambda: cached_tokens(site) == len(PUBLIC))
        yield site


def cached_tokens(site):
    """Every rank of every stage is whole, and has cached as much as the others."""
    first, *rest = together(*(faults.pool for faults in site.faults))
    assert all((pool["twice"], pool["lost"], pool["residue"]) == (0, 0, 0) for pool in (first, *rest))
    return first["cached"] * site.page if all(pool == first for pool in rest) else None


def flush(site):
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    eventually(lambda: cached_tokens(site) == len(PUBLIC))


def hit(site, key, tokens, count=3):
    answer = site.server.generate(key, tokens, count)
    assert site.stock.agrees(tokens, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


def generate(site, **params):
    params = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True} | params
    return site.server.post("/generate", site.acme, {"text": "The old dog", "sampling_params": params})


@contextlib.contextmanager
def streaming(site, key, tokens, count):
    """Give the chunks of a request that has begun to decode. Leaving the block ends it."""
    body = greedy(tokens, count) | {"stream": True}
    with site.server.http.stream("POST", "/generate", json=body, headers=bearer(key)) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        yield itertools.chain([next(chunks)], chunks)


def test_the_owner_hits_a_neighbour_does_not_and_tokens_are_stocks(site):
    tokens = PUBLIC + prompt(1, 129)
    assert [hit(site, key, tokens) for key in (site.acme, site.acme, site.globex)] == [64, 192, 64]


def test_churn_raises_no_false_alarm(site):
    count, new = (8, 3) if site.mamba else (10, 12)
    prompts = [prompt(1, 70)[: seed % 2 * 66] + prompt(seed, 110) for seed in range(10, 10 + count)]
    keys = itertools.cycle([site.acme, site.acme, site.globex])
    answers = together(*(functools.partial(site.server.generate, next(keys), p, new) for p in prompts))
    site.stock.learn(prompts, new)
    assert all(site.stock.agrees(p, answer["output_ids"]) for p, answer in zip(prompts, answers, strict=True))
    assert not events(site.policy, "incident")
    assert len(PUBLIC) < cached_tokens(site) <= POOL


def test_a_fault_on_any_stage_ends_one_request_on_all(site):
    victim, other, last = prompt(2, 140), prompt(3, 30), len(site.faults) - 1
    cases = [
        (0, {"kind": "foreign_page", "step": 2, "count": 8}),
        (last, {"kind": "foreign_page", "step": "chunk", "count": 8}),
        (1, {"kind": "freed_in_use", "step": 1, "position": 2}),
        (last, {"kind": "handed_in_use", "step": 1}),
    ]
    if site.mamba:  # whose prefill takes seconds in Triton's interpreter
        victim, cases = victim[:8], [(last, {"kind": "foreign_state", "step": 1})]
    for rank, fault in cases:
        if not site.mamba:
            flush(site)
        site.faults[rank].arm(Fault(victim=victim, other=other, **fault))
        with streaming(site, site.acme, other, 8 if site.mamba else 16) as chunks:
            ended = site.server.post("/generate", site.globex, greedy(victim, 5))
            *_, bystander = chunks
        assert site.faults[rank].fired(), fault
        incident = events(site.policy, "incident")[-1]
        assert (ended.status_code, incident["rank"]) == (500, rank), fault
        assert f"kv_ownership_violation: incident {incident['id']}" in ended.text
        assert site.stock.agrees(other, bystander["output_ids"]), fault
        assert cached_tokens(site), fault
        hit(site, site.globex, victim)


@pytest.mark.parametrize("rank", [0, -1])
def test_stages_plan_alike_when_one_alone_has_lost_its_free_pages(site, rank):
    flush(site)
    hit(site, site.acme, cached := prompt(4, 129))
    before = len(events(site.policy, "incident"))
    site.faults[rank].arm(Fault("free_pages_lost", victim := prompt(5, 32), step=0))
    response = site.server.post("/generate", site.globex, greedy(victim, 4))
    assert site.faults[rank].fired()
    if response.status_code == 200:
        assert site.stock.agrees(victim, response.json()["output_ids"])
    else:  # its next page was one that this stage lacked
        assert "kv_ownership_violation" in response.text
    assert cached_tokens(site) and len(events(site.policy, "incident")) == before + 1
    hit(site, site.acme, cached)


def test_what_has_a_limit_in_time_ends_on_all_stages_or_on_none(site):
    whole = generate(site).json()["text"]
    stopped = generate(site, stop_regex=r"\w\s\w+$").json()
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": r"\w\s\w+$"}
    assert generate(site, regex="yes|no", ignore_eos=False).json()["text"] in ("yes", "no")
    assert "too costly to compile" in generate(site, regex="only the first stage").text
    if not site.mamba:
        assert "stop_regex" in generate(site, stop_regex=SLOW_STOP).text
        endless = {"ebnf": SLOW_TO_MATCH, "max_new_tokens": 600, "min_new_tokens": 600}
        assert "too long to match" in generate(site, **endless).text
    assert generate(site).json()["text"] == whole


def test_sessions_are_replaced_and_expire_on_all_stages(site):
    def turn(session, seed, **params):
        body = greedy(prompt(seed, 4), 2) | {"session_params": {"id": session, **params}}
        return site.server.post("/generate", site.acme, body)

    def opened(**fields):
        return site.server.post("/open_session", site.acme, {"capacity_of_str_len": 999, **fields}).json()

    session = opened()
    first = turn(session, 1).json()["meta_info"]["id"]
    second = turn(session, 2, rid=first).json()["meta_info"]["id"]
    assert turn(session, 3, rid=first, replace=True).json()["meta_info"]["prompt_tokens"] == 10
    assert turn(session, 4, rid=second).status_code == 400
    brief = opened(timeout=0.01)
    eventually(lambda: turn(brief, 5).status_code == 400)
    assert cached_tokens(site)


def test_a_tenants_limit_spans_the_microbatches(site):
    """Each request takes 62 of the tenant's 100 tokens, so the second begins when the first has ended."""
    body = greedy([], 12) | {"input_ids": [prompt(6, 50), prompt(7, 50)], "stream": True}
    with site.server.http.stream("POST", "/generate", json=body, headers=bearer(site.small)) as response:
        order = [
            json.loads(line[6:])["index"] for line in response.iter_lines() if line.startswith("data: {")
        ]
    assert [index for index, _ in itertools.groupby(order)] == [0, 1]


def test_expiry_and_a_purge_reach_every_stage(site):
    flush(site)
    for key in (site.acme, site.globex, site.expiring):
        hit(site, key, prompt(8, 64), 1)
    eventually(lambda: cached_tokens(site) == len(PUBLIC) + 2 * 64)
    receipt = site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "acme"}).json()
    assert [replica["tiers"]["device"]["zeroed_tokens"] for replica in receipt["replicas"]] == [64]
    assert cached_tokens(site) == len(PUBLIC) + 64
