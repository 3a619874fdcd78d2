"""Decode context parallelism: two ranks that each hold every other position of a page."""

import functools
import itertools
import types

import pytest
from traffic import CHECK_BYTES, Stock, events, eventually, make_policy, prompt, started_together, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

PUBLIC, PAGE = prompt(0, 64), 4
TRITON = ("--attention-backend", "triton", "--dtype", "float16", "--triton-attention-num-kv-splits", "1")
MODELS = {
    "mla": ("mla", {}, ()),
    "mamba": ("mamba_layers", {"num_key_value_heads": 1}, (*TRITON, "--max-mamba-cache-size", "16")),
}


@pytest.fixture(scope="module", params=["mla", pytest.param("mamba", marks=pytest.mark.matrix)])
def site(request, tmp_path_factory):
    family, config, flags = MODELS[request.param]
    mamba = request.param == "mamba"
    extra = f'\n[[public_prefixes]]\nname = "p"\ntoken_ids = {PUBLIC}\n' + CHECK_BYTES * (not mamba)
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""}, extra)
    flags += ("--max-total-tokens", "160", "--max-running-requests", "4", "--skip-server-warmup")
    split = ("--tp-size", "2", "--dcp-size", "2", "--page-size", str(PAGE // 2))
    model, env = tiny_model(family, **config), {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    guarded = serve(model, *flags, *split, policy=policy.path, env=env, faults=True, timeout=200)
    with started_together(guarded, serve(model, *flags, "--max-total-tokens", "512", env=env)) as (
        server,
        stock,
    ):
        site = types.SimpleNamespace(server=server, stock=Stock(stock), policy=policy, **policy.tenant_keys)
        site.faults, site.mamba = [Faults(server, rank) for rank in (0, 1)], mamba
        eventually(lambda: cached_tokens(site) == len(PUBLIC))
        yield site


def cached_tokens(site):
    """Both ranks are whole: each has zeroed its own half of every freed page, and of no other."""
    first, second = together(*(faults.pool for faults in site.faults))
    assert all((pool["twice"], pool["lost"], pool["residue"]) == (0, 0, 0) for pool in (first, second))
    return first["cached"] * PAGE if first == second else None


def hit(site, key, tokens):
    answer = site.server.generate(key, tokens, 3)
    assert site.stock.agrees(tokens, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


def test_the_owner_hits_a_neighbour_does_not_and_tokens_are_those_of_one_rank(site):
    tokens = PUBLIC + prompt(1, 65)
    assert [hit(site, key, tokens) for key in (site.acme, site.acme, site.globex)] == [64, 128, 64]
    assert "the KV pool is as predicted" in site.server.log()


def test_eviction_raises_no_false_alarm_and_leaves_no_residue(site):
    prompts = [PUBLIC * (seed % 2) + prompt(seed, 45) for seed in range(10, 15)]
    keys = itertools.cycle([site.acme, site.globex])
    answers = together(*(functools.partial(site.server.generate, next(keys), p, 3) for p in prompts))
    site.stock.learn(prompts, 3)
    assert all(site.stock.agrees(p, answer["output_ids"]) for p, answer in zip(prompts, answers, strict=True))
    assert not events(site.policy, "incident")
    for name in ("acme", "globex"):
        site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": name}).raise_for_status()
    assert cached_tokens(site) == len(PUBLIC)


@pytest.mark.parametrize(
    ("rank", "kind"),
    [
        (1, "foreign_page"),
        *(
            pytest.param(*case, marks=pytest.mark.matrix)
            for case in ((0, "foreign_write"), (1, "freed_in_use"))
        ),
    ],
)
def test_a_fault_on_one_rank_ends_one_request(site, rank, kind):
    victim, other = prompt(kind, 13), prompt(f"{kind}'s neighbour", 17)
    site.faults[rank].arm(Fault(kind, victim, other, step=2, count=PAGE))
    for faults in site.faults:
        faults.gather(2)
    bystander, ended = together(
        lambda: site.server.generate(site.acme, other, 5),
        lambda: site.server.post("/generate", site.globex, greedy(victim, 5)),
    )
    assert site.faults[rank].fired()
    assert (ended.status_code, events(site.policy, "incident")[-1]["rank"]) == (500, rank)
    assert site.stock.agrees(other, bystander["output_ids"])
    assert cached_tokens(site)
    hit(site, site.globex, victim)
