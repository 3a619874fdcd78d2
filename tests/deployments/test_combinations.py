"""Speculation, HiCache, storage and a public prefix on one server, beside a stock one that has none of them.

"glm" has sparse attention, a NEXTN draft and two attention groups. The draft of "eagle" has a host pool.
"""

import functools
import json
import types

import pytest
from traffic import (
    CHECK_BYTES,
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

PAGE, POOL = 64, 640
PUBLIC = prompt(0, PAGE + 1)
WHOLE = dict.fromkeys(("twice", "lost", "residue", "host_lost", "host_residue"), 0)
DRAFTS = "--speculative-eagle-topk 1 --speculative-num-steps 2 --speculative-num-draft-tokens 3"
TIERS = (
    "--enable-hierarchical-cache --hicache-ratio 4 --hicache-storage-backend file "
    "--hicache-storage-prefetch-policy wait_complete"
)
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
only_glm = pytest.mark.parametrize("site", ["glm"], indirect=True)


@pytest.fixture(scope="module", params=["glm", pytest.param("eagle", marks=pytest.mark.matrix)])
def site(request, tmp_path_factory):
    folder, sparse = tmp_path_factory.mktemp("policy"), request.param == "glm"
    public = f'\n[[public_prefixes]]\nname = "public"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(folder, {"acme": "", "globex": "", "filler": ""}, CHECK_BYTES + public)
    env = {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(folder / "stored")
    common = f"--page-size {PAGE} --max-total-tokens {POOL} --max-running-requests 4"
    if sparse:
        model, own = tiny_model("sparse"), "--tp-size 2 --attn-dp-size 2 --speculative-algorithm NEXTN"
        common += " --attention-backend dsa --kv-cache-dtype fp8_e4m3"
    else:
        model, draft = tiny_model(**FEW_HEADS), tiny_model("eagle_draft", **FEW_HEADS)
        own = f"--speculative-algorithm EAGLE --speculative-draft-model-path {draft}"
        common += " --attention-backend triton --dtype float16 --triton-attention-num-kv-splits 1"
    flags = f"{common} {own} {DRAFTS} {TIERS} --hicache-storage-backend-extra-config".split()
    guarded = serve(
        model, *flags, json.dumps({"prefetch_threshold": PAGE}), policy=policy.path, env=env, faults=True
    )
    stock = serve(model, *common.split(), "--skip-server-warmup", env=env)
    with started_together(guarded, stock) as (server, stock):
        replica = int(sparse)
        yield types.SimpleNamespace(
            server=server,
            stock=Stock(stock),
            stock_server=stock,
            policy=policy,
            replica=replica,
            faults=Faults(server, replica=replica),
            stored=folder / "stored",
            **policy.tenant_keys,
        )


@pytest.fixture(autouse=True)
def sound(site):
    """A test begins with the public prefix alone, and ends with no page lost or dirty and no false alarm."""
    flush(site)
    site.expected = len(events(site.policy, "incident"))
    yield
    assert site.faults.pool().items() >= WHOLE.items()
    assert len(events(site.policy, "incident")) == site.expected


def flush(site):
    site.faults.pool()
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    wait_until_pinned(site.server, site.policy.admin_key, PAGE)


def post(site, key, tokens, count=2, replica=None):
    body = greedy(tokens, count) | {"routed_dp_rank": site.replica if replica is None else replica}
    return site.server.post("/generate", key, body)


def hits(site, key, tokens, count=2, replica=None):
    """Return how many tokens each tier gave. The answer must be stock's."""
    answer = post(site, key, tokens, count, replica).raise_for_status().json()
    assert site.stock.agrees(tokens, answer["output_ids"])
    details = answer["meta_info"].get("cached_tokens_details") or {}
    return {tier: details[tier] for tier in ("device", "host", "storage") if details.get(tier)}


def empty_device(site, seed):
    for number in range(4):
        site.faults.pool()  # waits for the copies to the host
        post(site, site.filler, prompt(1000 * seed + number, 3 * PAGE + 2), 1).raise_for_status()
    site.faults.pool()


def assert_ended(site, reply):
    assert site.faults.fired()
    assert (reply.status_code, "kv_ownership_violation" in reply.text) == (500, True)
    site.expected += 1


def test_each_tier_serves_the_owner_alone_with_stocks_tokens(site):
    assert "the KV pool is as predicted" in site.server.log()
    tokens = PUBLIC + prompt(1, 2 * PAGE + 4)
    found = [hits(site, key, tokens, 4) for key in (site.acme, site.acme)]
    assert found == [{"device": PAGE}, {"device": 3 * PAGE}]
    empty_device(site, 1)
    assert hits(site, site.acme, tokens, 4) == {"device": PAGE, "host": 2 * PAGE}
    flush(site)
    assert hits(site, site.acme, tokens, 4) == {"device": PAGE, "storage": 2 * PAGE}
    assert hits(site, site.globex, tokens, 4) == {"device": PAGE}
    site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "acme"}).raise_for_status()
    assert hits(site, site.acme, tokens) == {"device": PAGE}


def test_churn_on_all_replicas_raises_no_false_alarm(site):
    prompts = [prompt(2, 2 * PAGE)[: seed % 3 * 50] + prompt(seed, 70) for seed in range(10, 18)]
    site.stock.learn(prompts, 3)
    keys = [site.acme, site.acme, site.globex]
    together(
        *(
            functools.partial(hits, site, keys[n % 3], p, 3, site.replica * (n > 2))
            for n, p in enumerate(prompts)
        )
    )


@only_glm
def test_accepted_and_rejected_drafts_give_stocks_tokens_across_a_pages_end(site):
    body = greedy(prompt(3, PAGE - 6), 14)
    body["sampling_params"]["logit_bias"] = {"0": 101, "101": 100}
    ours = site.server.post("/generate", site.acme, body).json()
    assert ours["output_ids"] == site.stock_server.post("/generate", None, body).json()["output_ids"]
    assert set(ours["output_ids"]) == {0, 101} and ours["meta_info"]["spec_verify_ct"] < 13


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "foreign_page", "step": 2, "count": PAGE},
        {"kind": "freed_in_use", "step": 2, "position": PAGE},
    ],
    ids=lambda fault: fault["kind"],
)
def test_a_fault_in_a_row_ends_one_request(site, fault):
    seed = 20 + len(fault["kind"])
    victim, other = prompt(seed, 70), prompt(seed + 50, 74)
    site.faults.arm(Fault(victim=victim, other=other * (fault["kind"] == "foreign_page"), **fault))
    site.faults.gather(2)
    _, ended = together(lambda: hits(site, site.acme, other, 5), lambda: post(site, site.globex, victim, 5))
    assert_ended(site, ended)
    hits(site, site.globex, victim, 3)


@only_glm
def test_another_tenants_indexer_keys_change_the_answer_and_are_caught_in_the_cache(site):
    victim, other = prompt(4, 2 * PAGE + 4), prompt(5, 2 * PAGE + 4)
    # The control. The keys change under a running request, which nothing can notice, and it caches them.
    site.faults.arm(Fault("foreign_index", victim, other, step=1))
    hits(site, site.acme, other)
    wrong = post(site, site.globex, victim, 6).raise_for_status().json()["output_ids"]
    assert site.faults.fired() and not site.stock.agrees(victim, wrong)

    victim, other = prompt(6, 2 * PAGE + 4), prompt(7, 2 * PAGE + 4)
    flush(site)
    site.expected = len(events(site.policy, "incident"))
    hits(site, site.globex, victim)
    site.faults.pool()
    site.faults.arm(Fault("foreign_index", victim, other, step=0))
    hits(site, site.acme, other)
    assert_ended(site, post(site, site.globex, victim))
    hits(site, site.globex, victim)


@only_glm
def test_kv_that_comes_back_from_the_host_without_its_indexer_keys_is_caught(site):
    victim = prompt(8, 2 * PAGE + 4)
    hits(site, site.acme, victim)
    empty_device(site, 2)
    site.faults.arm(Fault("host_index_lost", victim))
    assert_ended(site, post(site, site.acme, victim))
    hits(site, site.acme, victim)
