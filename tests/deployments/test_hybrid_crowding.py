"""Hybrids whose second pool is small, or whose server is never idle."""

import concurrent.futures
import contextlib
import types

import pytest
from traffic import events, eventually, make_policy, prompt, together

from kvguard import Policy
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

pytestmark = pytest.mark.long

WHOLE = {"twice": 0, "lost": 0, "residue": 0}
TRITON = "--attention-backend triton --dtype float16 --triton-attention-num-kv-splits 1"
FLAGS = {
    "sliding_window": f"{TRITON} --swa-full-tokens-ratio 0.19",  # 389 tokens, for a window of 32
    "mamba": "--max-mamba-cache-size 24 --enable-mixed-chunk",
}
only_windows = pytest.mark.parametrize("site", ["sliding_window"], indirect=True)
only_mamba = pytest.mark.parametrize("site", ["mamba"], indirect=True)


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""})
    flags = f"{FLAGS[request.param]} --max-total-tokens 2048 --max-running-requests 3"
    flags += " --chunked-prefill-size 128 --skip-server-warmup"
    model = tiny_model(request.param, num_attention_heads=2, num_key_value_heads=1)
    with serve(
        model, *flags.split(), policy=policy.path, env={"TRITON_INTERPRET": "1"}, faults=True
    ) as server:
        text = policy.path.read_text()
        yield types.SimpleNamespace(
            server=server, faults=Faults(server), policy=policy, text=text, **policy.tenant_keys
        )


def status(site):
    return site.server.get("/kvguard/status", site.policy.admin_key).json()


def publish(site, *prefixes):
    """Return once all are pinned."""
    tables = (f'[[public_prefixes]]\nname = "p{at}"\ntoken_ids = {ids}\n' for at, ids in enumerate(prefixes))
    site.policy.path.write_text(site.text + "\n" + "".join(tables))
    wanted = Policy.load(site.policy.path).fingerprint
    eventually(lambda: status(site)["policy"]["fingerprint"] == wanted)
    eventually(lambda: all(prefix["ready"] for prefix in status(site)["public_prefixes"].values()))


def hits(site, tokens):
    return site.server.generate(site.acme, tokens, 1)["meta_info"]["cached_tokens"]


@contextlib.contextmanager
def busy(site, tokens):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        body = greedy(tokens, 1000) | {"rid": f"busy-{tokens[0]}"}
        running = threads.submit(site.server.post, "/generate", site.globex, body)
        try:
            yield
            assert not running.done()
        finally:
            site.server.post("/abort_request", site.globex, {"rid": body["rid"]})


@only_windows
def test_a_prompt_that_may_not_be_cached_still_slides_its_window(site):
    """It is longer than the window pool, and computes public positions itself."""
    publish(site, public := prompt(1, 64))
    tokens = public + prompt(2, 400)
    body = greedy(tokens, 3) | {"return_logprob": True, "logprob_start_len": 0}
    reply = site.server.http.post(
        "/generate", json=body, headers={"Authorization": f"Bearer {site.acme}"}, timeout=90
    )
    cached = site.server.generate(site.acme, tokens, 3)
    assert cached["meta_info"]["cached_tokens"] == len(public)
    assert reply.json()["output_ids"] == cached["output_ids"]
    assert not events(site.policy, "incident") and site.faults.pool().items() >= WHOLE.items()


@only_windows
def test_a_prefix_that_ends_inside_a_long_node_locks_one_window_of_it(site):
    """The spare room is counted on that."""
    publish(site, long := prompt(3, 128))
    publish(site, long, long[:96])
    assert [hits(site, prefix + prompt(4, 2)) for prefix in (long, long[:96])] == [128, 96]
    assert site.faults.pool()["locked_windows"] <= 2 * 32


@only_mamba
def test_a_prefix_that_branches_off_a_cached_one_is_pinned_on_a_busy_server(site):
    publish(site, first := prompt(5, 128))
    second = first[:64] + prompt(6, 64)
    with busy(site, prompt(7, 4)):
        publish(site, first, second)
        assert hits(site, second + prompt(8, 2)) == 128


@only_mamba
def test_a_prefix_that_would_be_cut_off_the_grid_is_pinned_on_a_busy_server(site):
    """The neighbour's token takes one place in each mixed step, so SGLang would cut at 127 and 191."""
    with busy(site, prompt(9, 4)):
        publish(site, public := prompt(10, 192))
        assert hits(site, public + prompt(11, 2)) == 192
    assert not events(site.policy, "incident")


@only_mamba
def test_a_sessions_turn_that_waits_is_not_failed_with_its_neighbour(site):
    publish(site)
    session = site.server.post("/open_session", site.acme, {"capacity_of_str_len": 100}).json()
    tokens, victim = prompt(12, 66), prompt(13, 70)
    (stop,) = site.server.generate(site.acme, tokens, 1)["output_ids"]
    turn = greedy(tokens, 600) | {"session_params": {"id": session}}
    turn["sampling_params"] |= {"ignore_eos": False, "stop_token_ids": [stop]}
    site.faults.arm(Fault("state_index", victim, step=3, value=10**6))
    site.faults.gather(2)
    ended, waited = together(  # the pool has no room for both
        lambda: site.server.post("/generate", site.acme, greedy(victim, 1800)),
        lambda: site.server.post("/generate", site.acme, turn),
    )
    assert site.faults.fired() and ended.status_code == 500
    assert waited.raise_for_status().json()["meta_info"]["cached_tokens"] == 64
    assert len(events(site.policy, "incident")) == 1
