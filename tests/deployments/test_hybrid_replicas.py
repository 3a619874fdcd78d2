"""Attention data parallelism on hybrids: idle replicas and padding rows must leave the second pool alone."""

import functools
import types

import pytest
from traffic import Stock, events, make_policy, prompt, started_together, together

from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

WHOLE = {"twice": 0, "lost": 0, "residue": 0}
TRITON = ("--attention-backend", "triton", "--triton-attention-num-kv-splits", "1")
PLAIN = ("--dtype", "float16", "--skip-server-warmup")
REPLICAS = (
    *("--tp-size", "2", "--attn-dp-size", "2", "--max-total-tokens", "256"),
    *("--max-running-requests", "4", "--chunked-prefill-size", "256"),
)
DRAFTS = "--speculative-eagle-topk 1 --speculative-num-steps 1 --speculative-num-draft-tokens 2"
"""Without graphs, the Triton backend cannot pad a second drafting step."""
FAMILIES = {"windows": "sliding_window", "states": "qwen3_5", "eagle3": "sliding_window", "nextn": "qwen3_5"}
FAULTS = {
    "sliding_window": {"kind": "foreign_window", "position": -3},
    "qwen3_5": {"kind": "foreign_state"},
}
HEADS = {"sliding_window": {}, "qwen3_5": {"linear_num_key_heads": 2, "linear_num_value_heads": 2}}
"""On a CPU, SGLang pads heads that the ranks cannot split."""
FLAGS = {
    "sliding_window": (*TRITON, "--swa-full-tokens-ratio", "0.9"),
    "qwen3_5": ("--max-mamba-cache-size", "24"),
}


def speculation(name):
    if name == "eagle3":
        draft = tiny_model("eagle3_draft", num_attention_heads=2, num_key_value_heads=2)
        return f"{DRAFTS} --speculative-algorithm EAGLE3 --speculative-draft-model-path {draft}".split()
    if name == "nextn":
        return [*TRITON, *f"{DRAFTS} --speculative-algorithm NEXTN --mamba-track-interval 64".split()]
    return []


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.matrix] * (name != "windows")) for name in FAMILIES],
)
def site(request, tmp_path_factory):
    family, drafts = FAMILIES[request.param], speculation(request.param)
    model = tiny_model(family, num_attention_heads=2, num_key_value_heads=2, **HEADS[family])
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""})
    flags = (*PLAIN, *FLAGS[family])
    env = {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    guarded = serve(model, *flags, *REPLICAS, *drafts, policy=policy.path, env=env, faults=True)
    # A verifying step reads one position more of a window than a decode step, so there stock speculates too.
    stock = serve(model, *flags, *drafts * (request.param == "eagle3"), env=env)
    with started_together(guarded, stock) as (server, stock):
        yield types.SimpleNamespace(
            name=request.param,
            family=family,
            server=server,
            stock=Stock(stock),
            faults=[Faults(server, replica=replica) for replica in (0, 1)],
            policy=policy,
            **policy.tenant_keys,
        )


def hit(site, key, replica, tokens, count=1):
    answer = site.server.generate(key, tokens, count, routed_dp_rank=replica)
    assert site.stock.agrees(tokens, answer["output_ids"])
    return answer["meta_info"]["cached_tokens"]


def assert_whole(site):
    assert all(pool.items() >= WHOLE.items() for pool in together(*(one.pool for one in site.faults)))


@pytest.mark.matrix
def test_the_owner_hits_on_its_replica_while_the_other_is_idle(site):
    tokens = prompt(1, 65)
    sent = [(site.acme, 0), (site.acme, 0), (site.globex, 0), (site.acme, 1)]
    own = 63 if site.name == "eagle3" else 64  # its keys are pairs of tokens
    assert [hit(site, key, replica, tokens, 2) for key, replica in sent] == [0, own, 0, 0]
    assert_whole(site)


@pytest.mark.matrix
def test_churn_on_uneven_replicas_raises_no_false_alarm(site):
    """Replica 0 evicts, and has more rows in each step than replica 1, which is therefore padded."""
    prompts = [prompt(seed, length) for seed, length in enumerate((70, 9, 66, 80, 20), 10)]
    site.stock.learn(prompts, 3)
    keys = (site.acme, site.globex)
    for faults in site.faults:  # SGLang does not convert a step that saves Mamba checkpoints
        faults.decode_as_extend(site.name == "windows")
    together(
        *(
            functools.partial(hit, site, keys[at % 2], int(len(tokens) < 64), tokens, 3)
            for at, tokens in enumerate(prompts)
        )
    )
    assert not events(site.policy, "incident")
    assert_whole(site)
    for faults in site.faults:
        faults.decode_as_extend(False)


def test_a_fault_in_the_second_pool_ends_one_request(site):
    victim, other = prompt(2, 10), prompt(3, 12)
    site.stock.learn([victim, other], 4)
    site.faults[1].arm(Fault(victim=victim, other=other, step=2, **FAULTS[site.family]))
    site.faults[1].gather(2)
    ended, *_ = together(
        lambda: site.server.post("/generate", site.globex, greedy(victim, 4) | {"routed_dp_rank": 1}),
        lambda: hit(site, site.acme, 1, other, 4),
        lambda: hit(site, site.globex, 0, victim, 4),
    )
    assert site.faults[1].fired()
    assert (ended.status_code, "kv_ownership_violation" in ended.text) == (500, True)
    assert [incident["replica"] for incident in events(site.policy, "incident")] == [1]
    assert_whole(site)
    hit(site, site.globex, 1, victim, 2)
