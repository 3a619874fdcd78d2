"""`--attention-backend kvguard` in SGLang: stock's tokens, a fault after the gate, and its refusals."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from kvguard.errors import UnguardedError
from kvguard.policy.files import create
from kvguard.sglang.attention import registration
from kvguard.sglang.attention.support import check_model, check_options
from kvguard.testing import Fault, Faults, Server, serve, tiny_model
from kvguard.testing.server import greedy

FLAGS = ("--dtype", "float16", "--kv-cache-dtype", "fp8_e4m3", "--triton-attention-num-kv-splits", "2")
PAGE_SIZES = {"gqa": 4, "mla": 1}
NEW_TOKENS = 4
FIRST = list(range(1000, 1041))
PUBLIC = list(range(7000, 7012))
# A prefill, an extend over its cached pages, and a single token.
PROMPTS = [FIRST, [*FIRST[:36], *range(2000, 2007)], [3000]]


@dataclass
class Fused:
    server: Server
    keys: dict[str, str]
    stock_answers: list[dict]


def answers(server, key):
    return [server.generate(key, prompt, NEW_TOKENS, return_logprob=True) for prompt in PROMPTS]


@pytest.fixture(scope="module", params=PAGE_SIZES)
def fused(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    env = {"TRITON_INTERPRET": "1"}
    model, flags = tiny_model(request.param), (*FLAGS, "--page-size", str(PAGE_SIZES[request.param]))
    with serve(model, *flags, "--attention-backend", "triton", "--skip-server-warmup", env=env) as stock:
        stock_answers = answers(stock, None)
    made = create(folder, ["acme", "globex"])
    with made.path.open("a") as policy:
        policy.write(f'\n[[public_prefixes]]\nname = "shared"\ntoken_ids = {PUBLIC}\n')
    with serve(
        model, *flags, "--attention-backend", "kvguard", policy=made.path, env=env, faults=True
    ) as server:
        yield Fused(server, made.tenant_keys, stock_answers)


@pytest.mark.long
def test_tokens_equal_the_triton_backends(fused):
    ours = answers(fused.server, fused.keys["acme"])
    assert [answer["meta_info"]["cached_tokens"] for answer in ours] == [0, 36, 0]
    assert [answer["output_ids"] for answer in ours] == [
        answer["output_ids"] for answer in fused.stock_answers
    ]
    for pair in zip(ours, fused.stock_answers, strict=True):
        mine, theirs = ([entry[0] for entry in a["meta_info"]["output_token_logprobs"]] for a in pair)
        assert mine == pytest.approx(theirs, abs=0.05)


@pytest.mark.long
def test_public_pages_pass_for_every_tenant(fused):
    first, second = (fused.server.generate(key, [*PUBLIC, 8000, 8001], 2) for key in fused.keys.values())
    assert first["meta_info"]["cached_tokens"] == second["meta_info"]["cached_tokens"] == len(PUBLIC)
    assert first["output_ids"] == second["output_ids"]


@pytest.mark.long
@pytest.mark.parametrize("step", [0, 2], ids=["extend", "decode"])
def test_fault_after_the_gate_ends_only_its_request(fused, step):
    server, acme, globex = fused.server, fused.keys["acme"], fused.keys["globex"]
    victim, other = (list(range(start + 100 * step, start + 100 * step + 14)) for start in (4000, 5000))
    faults = Faults(server)

    def right_answer(key, prompt):
        # Under another salt, so that nothing which the fault could spoil is shared. FP8 rounds a cached
        # prefix, so the same part is cached as in the real request.
        for salt in (None, "control"):
            server.generate(key, prompt[:8], 1, cache_salt=salt)
        return server.generate(key, prompt, NEW_TOKENS, cache_salt="control")["output_ids"]

    expected = {acme: right_answer(acme, victim), globex: right_answer(globex, other)}
    faults.arm(Fault("kv_indices", victim=victim, other=other, step=step, position=5))
    faults.gather(2)
    with ThreadPoolExecutor(2) as pool:
        ended = pool.submit(server.post, "/generate", acme, greedy(victim, NEW_TOKENS))
        bystander = pool.submit(server.generate, globex, other, NEW_TOKENS)

    assert faults.fired()
    assert ended.result().status_code == 500
    assert "kv_ownership_violation" in ended.result().text
    assert bystander.result()["output_ids"] == expected[globex]
    retry = server.generate(acme, victim, NEW_TOKENS)
    if step == 0:
        assert retry["meta_info"]["cached_tokens"] <= 8, "what the faulty step wrote must not be cached"
    assert retry["output_ids"] == expected[acme]
    census = faults.pool()
    assert census["lost"] == census["twice"] == census["residue"] == 0


@pytest.mark.parametrize("policy", [None, "check_pages = false"])
def test_backend_does_not_start_without_page_checks(policy, tmp_path, monkeypatch):
    monkeypatch.delenv("KVGUARD_POLICY", raising=False)
    if policy is not None:
        path = create(tmp_path, ["acme"]).path
        path.write_text(f"{path.read_text()}\n[guard]\n{policy}\n")
        monkeypatch.setenv("KVGUARD_POLICY", str(path))
    registration.register()
    with pytest.raises(UnguardedError, match="check_pages = true"):
        ATTENTION_BACKENDS["kvguard"](SimpleNamespace())


@pytest.mark.parametrize(
    ("changes", "kv_dtype", "cause"),
    [
        ({"attn_type": AttentionType.ENCODER_ONLY}, torch.float16, "encoder_only attention"),
        ({"is_cross_attention": True}, torch.float16, "cross attention"),
        ({"xai_temperature_len": 1024}, torch.float16, "xai_temperature_len"),
        ({"sinks": torch.zeros(4)}, torch.float16, "attention sinks"),
        ({"qk_head_dim": 32}, torch.float16, "head sizes 32"),
        ({}, torch.float8_e5m2, "float8_e5m2"),
    ],
)
def test_unsupported_model_is_refused_at_the_start(changes, kv_dtype, cause):
    model = torch.nn.Sequential(*(RadixAttention(4, 64, 0.125, 2, layer_id) for layer_id in range(2)))
    check_model(model, torch.float16, torch.float16, torch.device("cpu"))
    vars(model[1]).update(changes)
    with pytest.raises(UnguardedError, match=cause):
        check_model(model, torch.float16, kv_dtype, torch.device("cpu"))


@pytest.mark.parametrize(
    "option", [{"sinks": torch.zeros(4)}, {"xai_temperature_len": 8}, {"added_next_year": 0}], ids=str
)
def test_kernel_argument_that_would_be_ignored_is_refused(option):
    unset = {"sinks": None, "xai_temperature_len": -1, "added_next_year": False, "has_mla": True}
    check_options(unset)
    with pytest.raises(UnguardedError, match=f"does not support {next(iter(option))}"):
        check_options(unset | option)
