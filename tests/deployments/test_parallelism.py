"""Two replicas of two tensor-parallel ranks each."""

import types

import pytest
import torch
import transformers
from traffic import CHECK_BYTES, events, eventually, make_policy, prompt, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

PUBLIC = prompt(0, 32)
PLACES = [(replica, rank) for replica in (0, 1) for rank in (0, 1)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tenants = {"acme": "", "globex": "epoch = 0", "expiring": 'idle_ttl = "3s"'}
    extra = f'\n[[public_prefixes]]\nname = "p"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants, extra + CHECK_BYTES)
    flags = ("--tp-size", "2", "--dp-size", "2", "--max-total-tokens", "1024")
    flags += ("--load-balance-method", "round_robin")
    env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1|0|1"}
    with serve(tiny_model(), *flags, policy=policy.path, env=env, faults=True, timeout=850) as server:
        faults = {place: Faults(server, rank=place[1], replica=place[0]) for place in PLACES}
        yield types.SimpleNamespace(server=server, policy=policy, keys=policy.tenant_keys, faults=faults)


def on_both(site, name, tokens, count=1):
    """Replicas take requests in turn."""
    answers = [site.server.generate(site.keys[name], tokens, count) for _ in range(2)]
    assert {answer["meta_info"]["dp_rank"] for answer in answers} == {0, 1}
    return answers


def hits(site, name, tokens):
    return [answer["meta_info"]["cached_tokens"] for answer in on_both(site, name, tokens)]


def cached_pages(site):
    """Every rank is whole, and agrees with its replica's other rank."""
    pools = together(*(site.faults[place].pool for place in PLACES))
    assert all((pool["twice"], pool["lost"], pool["residue"]) == (0, 0, 0) for pool in pools)
    assert pools[0] == pools[1] and pools[2] == pools[3]
    return [pools[0]["cached"], pools[2]["cached"]]


def unguarded(tokens, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    output = model.generate(
        torch.tensor([tokens]), do_sample=False, max_new_tokens=count, min_new_tokens=count
    )
    return output[0, len(tokens) :].tolist()


def test_the_owner_hits_on_each_replica_and_a_neighbour_on_none(site):
    tokens = PUBLIC + prompt(1, 40)
    assert [hits(site, name, tokens) for name in ("acme", "acme", "globex")] == [[32, 32], [71, 71], [32, 32]]


def test_eviction_raises_no_false_alarm_and_answers_are_the_models(site):
    prompts = [prompt(seed, 300) for seed in range(10, 20)]
    answers = together(*(lambda p=p: site.server.generate(site.keys["acme"], p, 5) for p in prompts))
    assert [answer["output_ids"] for answer in answers] == [unguarded(p, 5) for p in prompts]
    assert max(cached_pages(site)) <= 1024
    assert not events(site.policy, "incident")


@pytest.mark.parametrize(
    ("rank", "fault"),
    [
        (1, {"kind": "foreign_page", "step": 2, "count": 8}),
        (0, {"kind": "foreign_page", "step": 0, "count": 8}),
        (1, {"kind": "handed_in_use", "step": 1}),
        (1, {"kind": "freed_in_use", "step": 3, "position": 2}),
    ],
)
def test_a_fault_on_one_rank_ends_the_request_on_all(site, rank, fault):
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    other, victim = prompt(2, 40), prompt(3, 30)
    site.faults[0, rank].arm(Fault(victim=victim, other=other, **fault))
    on_both(site, "acme", other)
    responses = [site.server.post("/generate", site.keys["globex"], greedy(victim, 6)) for _ in range(2)]
    assert site.faults[0, rank].fired()
    spared, ended = sorted(responses, key=lambda response: response.status_code)
    incident = events(site.policy, "incident")[-1]
    assert (ended.status_code, incident["rank"]) == (500, rank)
    assert f"kv_ownership_violation: incident {incident['id']}" in ended.text
    cached_pages(site)
    retries = on_both(site, "globex", victim, 6)
    assert [answer["output_ids"] for answer in (spared.json(), *retries)] == [unguarded(victim, 6)] * 3
    assert hits(site, "acme", other) == [39, 39]


def test_a_flipped_bit_in_one_ranks_public_prefix_reaches_no_tenant(site):
    victim = PUBLIC + prompt(4, 8)
    site.faults[0, 1].arm(Fault("flipped_bit", victim, step=0, position=3))
    responses = [site.server.post("/generate", site.keys["globex"], greedy(victim, 6)) for _ in range(2)]
    assert site.faults[0, 1].fired()
    assert sorted(response.status_code for response in responses) == [200, 500]
    assert events(site.policy, "incident")[-1].items() >= {"kind": "bytes", "rank": 1, "position": 3}.items()
    cached_pages(site)
    answers = on_both(site, "acme", victim, 6)
    assert [answer["output_ids"] for answer in answers] == [unguarded(victim, 6)] * 2
    assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [len(PUBLIC)] * 2


def test_expiry_purge_and_reload_act_alike_everywhere(site):
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    eventually(lambda: cached_pages(site) == [32, 32])
    for name, length in (("acme", 50), ("globex", 60), ("expiring", 70)):
        on_both(site, name, prompt(4, length))
    assert hits(site, "expiring", prompt(4, 70)) == [69, 69]
    eventually(
        lambda: (
            site.server.get("/kvguard/status", site.policy.admin_key).json()["tenants"]["expiring"][
                "cache_tokens"
            ]
            == 0
        )
    )
    assert cached_pages(site) == [32 + 50 + 60] * 2

    receipt = site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "acme"}).json()
    assert [replica["tiers"]["device"]["zeroed_tokens"] for replica in receipt["replicas"]] == [50, 50]
    assert cached_pages(site) == [32 + 60] * 2

    site.policy.path.write_text(site.policy.path.read_text().replace("epoch = 0", "epoch = 1"))
    eventually(lambda: events(site.policy, "reload"))
    assert cached_pages(site) == [32, 32]
    assert hits(site, "globex", prompt(4, 60)) == [0, 0]
