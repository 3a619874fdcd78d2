"""Every server argument is classified, and one that kvguard cannot guard stops the start."""

import argparse
import collections
import json
import logging
import os
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from sglang.srt import runtime_context
from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvguard import UnguardedError
from kvguard.sglang import versions
from kvguard.sglang.attention import registration
from kvguard.sglang.flags import features, launch, support
from kvguard.sglang.flags.choices import CHOICES
from kvguard.sglang.flags.guarded import FEATURES, GUARDED
from kvguard.sglang.flags.harmless import HARMLESS
from kvguard.sglang.flags.refused import REFUSALS
from kvguard.testing import tiny_model

ONLY_IN = {
    "0.5": """
        disable_fast_image_processor disable_outlines_disk_cache enable_dp_attention
        enable_flashinfer_allreduce_fusion enable_pdmux lora_eviction_policy max_loaded_loras
        max_loras_per_batch pdmux_config_path show_time_cost sm_group_num smg_grpc_mode smg_http_sidecar_port
        triton_attention_reduce_in_fp32
        SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP
        SGLANG_DSPARK_DEFER_CONTEXT_KV
        =compressed =nsa =tokenspeed_mla schedule_policy=priority
    """,
    "1.0": """
        _max_running_requests_explicitly_set _moe_runner_backend_explicitly_set
        _speculative_moe_runner_backend_explicitly_set allow_local_media_files allow_private_media_hosts
        allowed_local_media_paths checkpoint_prepare_on_startup cp_kv_layout cuda_graph_persistence
        cuda_graph_persistence_config decode_state_free_radix_default dense_dwdp_size
        device_lora_eviction_policy disable_mamba_decode_tracking disable_multimodal
        disable_normalize_embedding disaggregation_decode_first_token_stream
        disaggregation_decode_radix_cache_prompt_only disaggregation_max_top_logprobs_num
        elastic_ep_retiree_lifecycle elastic_ep_reuse_cuda_graph enable_dsa_fp4_indexer enable_flashindexer
        enable_flashmla_prefill_token_packing enable_fp4_indexer enable_hi_engram
        enable_prefill_weight_versions enable_token_space_processor enable_uniboost_gamma_ada engram_config
        gc_freeze_on_idle_secs hi_engram_config hicache_storage_head_partition hicache_storage_key_scheme
        hicache_storage_layer_partition hybrid_cache_checkpoints_level indexer_kv_cache_dtype
        inkling2_loop_num_passes inkling2_loop_share_cache inkling2_tool_call_author_name_mode
        layernorm_sp_min_tokens lm_head_vp_size log_schedule_decisions max_device_loras max_host_loras
        max_running_requests_cap media_url_timeout moe_ascend_ops_config paged_experts_enable_disk
        paged_experts_host_memory_gb prefill_delayer_fill_ratio prefill_delayer_kv_high_watermark
        prefill_delayer_mode prefill_delayer_stall_ticks prefill_delayer_ttft_ticks shared_experts_dwdp_size
        shortest_prefill_aging_factor speculative_dflash_draft_kv_ring speculative_dfly_block_size
        speculative_dspark_lm_head_dtype training_free_loop uniboost_gamma uocr_doc_page_window uocr_doc_split
        uocr_max_page_tokens watermark_algorithm watermark_context_history_size watermark_keys
        watermark_ngram_len watermark_num_candidates watermark_skip_first_ngram_calls weight_cache_transport
        SGLANG_ADMIN_API_KEY
        =DFLY =ernie55 =fast_file =fp4_e4m3_block16 =int8 =joint_lru =kvcr =layer_first_kv_split =mistral =mlu
        =page_unified =state_cost =uniboost =unlimited_ocr_v2
    """,
}
"""Names and values that one version lacks. A value without a name stands for every argument that lists it."""
ABSENT = set(ONLY_IN["0.5" if versions.IS_1_0 else "1.0"].split())
FIELDS = set(ServerArgs.__struct_fields__)
EAGLE = "--speculative-algorithm EAGLE"
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def _contained(monkeypatch):
    """SGLang's parser replaces the log handlers, and its resolution sets environment variables."""
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(sys, "argv", ["sglang"])
    registration.register()
    with mock.patch.dict(os.environ):
        yield


def parse(line="", model="dummy"):
    """For the model "dummy", SGLang skips the resolution that needs a model or a GPU."""
    words = shlex.split(line)
    while words and not words[0].startswith("-"):
        name, _, os.environ[name] = words.pop(0).partition("=")
    sys.argv[1:] = ["--model-path", str(model), "--device", "cpu", "--radix-cache-backend", "kvguard", *words]
    return prepare_server_args(sys.argv[1:])


def found(server_args):
    return {obstacle.feature: obstacle.passed for obstacle in features.obstacles(server_args)}


def options():
    parser = argparse.ArgumentParser()
    with envs.SGLANG_KV_CANARY_ENABLE_TOKEN_ORACLE.override(True):  # which adds a sampling backend
        ServerArgs.add_cli_args(parser)
    return parser._actions


def skip_if_absent(line):
    names = {word.removeprefix("--").partition("=")[0].strip(",").replace("-", "_") for word in line.split()}
    if names & ABSENT:
        pytest.skip(f"SGLang {versions.VERSION} has no {names & ABSENT}")


def test_the_tables_list_exactly_this_versions_arguments():
    """A misspelt or renamed one would read as switched off."""
    unclassified, missing = FIELDS - features.CLASSIFIED, features.CLASSIFIED - FIELDS
    assert unclassified == set()
    assert missing == {name for name in ABSENT if name.islower() and "=" not in name}
    assert not set(ONLY_IN["0.5"].split()) & set(ONLY_IN["1.0"].split())


def test_every_other_name_in_the_tables_is_sglangs():
    conditions = [when for row in (*FEATURES, *REFUSALS) for when in row.when + getattr(row, "only_with", ())]
    names = {when.name for when in conditions} | launch._SHOWN | set(features._UNDO_CHOICE)
    names |= {name for derived, causes in launch._DERIVED_FROM.items() for name in (derived, *causes)}
    variables = set(filter(str.isupper, names))
    assert names - variables <= features.CLASSIFIED
    assert {name for name in variables if not hasattr(envs, name)} == variables & ABSENT


def test_no_argument_is_in_two_classes():
    harmless, guarded = (" ".join(table.values()).split() for table in (HARMLESS, GUARDED))
    assert [name for name, count in collections.Counter(harmless + guarded).items() if count > 1] == []
    conditions = {when.name for row in REFUSALS for when in row.when + row.only_with}
    assert conditions & set(harmless) == set()
    assert set(CHOICES) | {when.name for feature in FEATURES for when in feature.when} <= set(guarded)


def test_every_option_sets_a_field_or_is_rejected_by_sglang():
    others = [option for option in options() if option.dest not in FIELDS]
    assert {option.dest for option in others if not getattr(option, "error_message", None)} == {
        "help",
        "config",
    }


@pytest.mark.parametrize("name", sorted(CHOICES.keys() - ABSENT))
def test_the_tables_list_exactly_this_versions_values(name):
    offered = {option.dest: set(option.choices or ()) for option in options()}
    offered["speculative_algorithm"] = set(SpeculativeAlgorithm.__members__)
    offered["speculative_draft_attention_backend"] = offered["attention_backend"]
    assert set(ATTENTION_BACKENDS) <= offered["attention_backend"]  # a model can choose any of these
    accepted, refused = CHOICES[name].accepted, CHOICES[name].refused
    assert offered[name] == {v for v in accepted + refused if not {f"={v}", f"{name}={v}"} & ABSENT}
    for value in accepted + refused:
        server_args = ServerArgs(model_path="dummy", radix_cache_backend="kvguard")
        server_args.resolve_once()
        declare_resolution(server_args, "test", **{name: value})
        assert len(found(server_args)) == (value in refused), value
        assert "Unknown value" not in found(server_args)


def test_only_what_was_passed_counts_as_given():
    """The parser and the fields each have their defaults, and an unknown argument must pass at either."""
    given = set(filter(launch.Launch(parse("--dtype float32", tiny_model())).is_given, FIELDS))
    assert {name for name in given if name[0] != "_"} == {"device", "dtype", "radix_cache_backend"}


def test_the_docs_are_printed_from_the_tables():
    assert support.as_markdown() + "\n" == (Path(__file__).parents[2] / "docs/support.md").read_text()


@pytest.mark.parametrize(
    ("line", "on"),
    [
        ("", ["Overlap scheduler", "Chunked and mixed prefill"]),
        (
            "--disable-overlap-schedule --chunked-prefill-size -1 --page-size 16 --tp 2",
            ["Paged KV", "Tensor parallelism"],
        ),
        (
            "--disable-overlap-schedule --chunked-prefill-size -1 --tp 2 --attn-dp-size 2",
            ["Tensor parallelism", "Attention data parallelism"],
        ),
    ],
)
def test_guarded_features_pass_and_are_named(line, on):
    server_args = parse(line, tiny_model())
    features.check(server_args)
    assert features.in_force(server_args) == on


UNNAMED = {"Attention data parallelism with drafts on the triton backend": " --attention-backend triton"}
"""Flags that a refusal needs too, and that its name stands for."""
REFUSED = {
    "SGLang's own keys": [f"--api-key {SECRET}", f"--admin-api-key {SECRET}"],
    "Logging of key headers": [
        "SGLANG_LOG_REQUEST_HEADERS=x-trace,Authorization",
        "SGLANG_LOG_REQUEST_HEADERS=X-Api-Key",
    ],
    "Rust server": ["SGLANG_RUST_SERVER=1"],
    "Native gRPC": ["--grpc-port 50051"],
    "gRPC with other features": [
        "--smg-grpc-mode, with --disaggregation-mode decode",
        "--smg-grpc-mode, with --enable-http2",
    ],
    "Sidecar": ["--sidecar my.module"],
    "Ray": ["--use-ray"],
    "Custom logit processors": ["--enable-custom-logit-processor"],
    "Chat templates from requests": ["--trust-request-chat-template"],
    "Tool server": [f"--tool-server http://user:{SECRET}@localhost"],
    "Outlines grammars": ["--grammar-backend outlines"],
    "Trusted media hashes": ["--trust-mm-content-hashes"],
    "Separate encoder servers": [
        *("--encoder-only", "--language-only", "--enable-mm-global-cache", "--enable-prefix-mm-cache")
    ],
    "Sessions that keep KV": ["--enable-streaming-session", "--enable-session-radix-cache"],
    "Pipeline parallelism with other features": [
        f"{stages} 2, with {other}"
        for stages in ("--pp-size", "--pipeline-parallel-size", "--pp-s")
        for other in ("--enable-hierarchical-cache", "--dp-size 2", "--enable-lora")
    ],
    "Distributed-weight data parallelism": ["--dwdp-size 2"],
    "Attention data parallelism with other features": [
        f"--attn-dp-size 2, with {other}"
        for other in (
            "--is-embedding",
            "--enable-lora",
            "--enable-return-routed-experts",
        )
    ],
    "Attention data parallelism with drafts on the triton backend": [
        "--attn-dp-size 2, with --speculative-num-steps 2"
    ],
    "Prefill context parallelism": ["--attn-cp-size 2"],
    "Decode context parallelism with other features": ["--dcp-size 2, with --enable-hierarchical-cache"],
    "Elastic expert parallelism": ["--elastic-ep-backend mooncake"],
    "Other KV layouts": [
        *("--enable-unified-memory", "--enable-page-major-kv-layout", "--enable-hisparse"),
        *("--enable-kv-cache-sharding", "--enable-dsa-cache-layer-split"),
    ],
    "Embeddings without a KV pool": ["--prefill-only-disable-kv-cache"],
    "Pool resized after start": ["SGLANG_ENABLE_POST_CAPTURE_KV_SIZING=true"],
    "Memory saver": ["--enable-memory-saver"],
    "Mixed prefill without overlap between prefills": [
        "SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP=1, with --enable-mixed-chunk"
    ],
    "Multiplexed prefill": ["--enable-pdmux"],
    "Diffusion language models": ["--dllm-algorithm LowConfidence"],
    "N-gram speculation": ["--speculative-algorithm NGRAM"],
    "Other speculative decoding": ["--speculative-algorithm STANDALONE", "--speculative-algorithm PLUGIN"],
    "EAGLE's variants": [
        f"{flag}, with {EAGLE}"
        for flag in ("--speculative-adaptive", "--enable-multi-layer-eagle", "--enable-mixed-chunk")
    ],
    "DSPARK with other features": [
        f"{flag}, with --speculative-algorithm DSPARK"
        for flag in ("--attn-dp-size 2", "--disaggregation-mode decode", "--enable-hierarchical-cache")
    ],
    "DSPARK's shared budget": ["SGLANG_RAGGED_VERIFY_MODE=compact, with --speculative-algorithm DSPARK"],
    "DSPARK's deferred writes": ["SGLANG_DSPARK_DEFER_CONTEXT_KV=1, with --speculative-algorithm DSPARK"],
    "Other KV transfer backends": ["--disaggregation-transfer-backend mori"],
    "Release of unacknowledged pages": ["SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE=false"],
    "Caches on a decode server": [
        "--disaggregation-decode-enable-radix-cache",
        "--disaggregation-decode-enable-offload-kvcache",
    ],
    "Host pool on a decode server": [
        "--disaggregation-decode-retraction-backup host_pool",
        "--disaggregation-decode-host-receive-threshold 0.0",
    ],
    "Staged KV transfers": ["SGLANG_DISAGG_STAGING_BUFFER=1"],
    "Prefill before the handshake": [
        "--optimistic-prefill-attempts 1",
        "--disaggregation-decode-allocation-policy prefill_complete",
    ],
    "Prefill/decode role switch": ["--enable-pd-role-switch"],
    "HiCache on a decode server": [
        "--enable-hierarchical-cache, with --disaggregation-mode decode",
        "--hicache-storage-backend file, with --disaggregation-mode decode",
    ],
    "Other HiCache storage": ["--hicache-storage-backend hf3fs"],
    "Storage shared across topologies": ["--hicache-storage-key-scheme unified"],
    "HiCache as a buffer": ["--hicache-host-memory-mode buffer_only"],
    "External KV stores": ["--enable-lmcache", "--enable-flexkv", "--enable-unified-cache-external-linker"],
}
"""Each is a command line, and also how the refusal must name it."""


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal.name)
def test_a_refusal_names_the_flag_and_the_reason(refusal, subtests):
    for passed in REFUSED[refusal.name]:
        with subtests.test(passed), mock.patch.dict(os.environ):
            skip_if_absent(passed)
            with pytest.raises(UnguardedError) as error:
                features.check(parse(passed.replace(", with", "") + UNNAMED.get(refusal.name, "")))
            named = f"{passed.split()[0]} <hidden>" if SECRET in passed else passed
            line = f"- {named} ({refusal.name}): {refusal.why}. {refusal.remedy}."
            assert str(error.value).splitlines() == ["kvguard refuses to start:", line]


def test_all_obstacles_are_listed_at_once():
    server_args = parse(
        "--dwdp-size=2 --use-ray --enable-lmcache --enable-flexkv --radix-cache-backend other"
    )
    assert found(server_args) == {
        "Unguarded radix cache": "--radix-cache-backend other",
        "Ray": "--use-ray",
        "Distributed-weight data parallelism": "--dwdp-size 2",
        "External KV stores": "--enable-lmcache and --enable-flexkv",
    }
    with pytest.raises(UnguardedError) as error:
        features.check(server_args)
    assert len(str(error.value).splitlines()) == 5


def test_a_policy_needs_the_backend():
    with pytest.raises(UnguardedError, match=r"KVGUARD_POLICY.*without --radix-cache-backend kvguard"):
        features.check(ServerArgs(model_path="dummy"))


def test_a_key_of_a_config_file_and_a_keyword_are_named_as_such(tmp_path):
    (tmp_path / "server.yaml").write_text(f"dwdp-size: 2\napi-key: {SECRET}\ngrammar-backend: xgrammar\n")
    keys = "SGLang's own keys"
    assert found(parse(f"--config {tmp_path}/server.yaml --grammar-backend outlines")) == {
        keys: "api-key: <hidden> in the --config file",
        "Distributed-weight data parallelism": "dwdp-size: 2 in the --config file",
        "Outlines grammars": "--grammar-backend outlines",
    }
    keywords = ServerArgs(model_path="dummy", radix_cache_backend="kvguard", dwdp_size=2, api_key=SECRET)
    assert found(keywords) == {keys: "api_key=<hidden>", "Distributed-weight data parallelism": "dwdp_size=2"}


def test_a_users_text_stays_on_one_short_line():
    (passed,) = found(parse(f"--sidecar 'a\n- \x1b[2J\u202e{'b' * 5000}'")).values()
    assert passed.startswith(r"--sidecar 'a\n- \x1b[2J\u202ebbb") and len(passed) < 120


@pytest.mark.parametrize(
    ("line", "passed"),
    [
        (
            "--tp 2 --dp 2 --enable-dp-attention --is-embedding",
            "--enable-dp-attention, from which SGLang derives attn_dp_size=2, with --is-embedding",
        ),
        (
            f"SGLANG_ADMIN_API_KEY={SECRET}",
            "SGLANG_ADMIN_API_KEY=<hidden>, from which SGLang derives admin_api_key=<hidden>",
        ),
        (
            "--disaggregation-mode prefill --disaggregation-decode-allocation-policy prefill_complete",
            "--disaggregation-decode-allocation-policy prefill_complete",
        ),
    ],
)
def test_a_derived_setting_is_traced_to_what_was_passed(line, passed):
    skip_if_absent(line)
    assert list(found(parse(line, tiny_model())).values()) == [passed]


def test_the_resolved_value_decides():
    """SGLang reads NEXTN as EAGLE, and algorithms in any case."""
    draft = f"--speculative-draft-model-path {tiny_model('eagle_draft')} --attention-backend triton"
    assert found(parse(f"--speculative-algorithm NEXTN {draft}", tiny_model())) == {}
    flag = "--speculative-algorithm eagle3"
    passed = found(parse(f"{flag} {draft} --speculative-adaptive", tiny_model()))
    assert list(passed) == ["EAGLE's variants"]
    assert f"{flag}, which SGLang resolves to EAGLE3" in passed.popitem()[1]


def test_a_setting_that_the_model_implies_blames_no_flag_and_its_remedy_works(tmp_path, monkeypatch):
    """On Hopper, SGLang serves EmbeddingGemma without a KV pool."""
    model = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = {"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"], "num_hidden_layers": 2}
    (model / "config.json").write_text(json.dumps(config | {"use_bidirectional_attention": True}))
    hopper = mock.Mock(wraps=model_hook.get_platform(), is_cuda=True, is_sm90=True)
    monkeypatch.setattr(model_hook, "get_platform", lambda: hopper)
    (obstacle,) = features.obstacles(parse("--attention-backend fa3", model))
    assert obstacle.passed.startswith("prefill_only_disable_kv_cache=True, which SGLang chose for this model")
    remedy = obstacle.remedy.removeprefix("Pass ").partition(":")[0]
    features.check(parse(f"--attention-backend fa3 {remedy}", model))


def test_a_change_after_the_arguments_were_published_is_seen():
    server_args = parse()
    features.check(server_args)
    with runtime_context.get_context().override_server_args(radix_cache_backend="kvguard"):
        published = runtime_context.get_context().server_args
        features.check(published)
        runtime_context.get_context().override("test", grammar_backend="outlines")
        assert list(found(published)) == ["Outlines grammars"]
        features.check(server_args)


class LaterServerArgs(ServerArgs):
    """As a later SGLang might have them."""

    share_kv: bool | None = None
    peer_token: str | None = None
    peers: list[str] = msgspec.field(default_factory=list)

    @staticmethod
    def add_cli_args(parser):
        ServerArgs.add_cli_args(parser)
        parser.add_argument("--share-kv", action="store_true", default=None)
        parser.add_argument("--peer-token")
        parser._option_string_actions["--schedule-policy"].choices = None
        parser._option_string_actions["--hicache-storage-backend"].choices = None


@pytest.fixture
def later(monkeypatch):
    monkeypatch.setattr("sglang.srt.server_args.ServerArgs", LaterServerArgs)
    monkeypatch.setenv(versions.OVERRIDE, versions.VERSION)


@pytest.mark.usefixtures("later")
class TestALaterSglang:
    def test_an_unknown_argument_passes_at_its_default(self):
        server_args = parse()
        declare_resolution(server_args, "test", share_kv=False)
        features.check(server_args)

    @pytest.mark.parametrize(
        ("line", "obstacle", "entry"),
        [
            ("--share-kv", "--share-kv (Unknown argument)", "share_kv"),
            (f"--peer-token {SECRET}", "--peer-token <hidden> (Unknown argument)", "peer_token"),
            ("--schedule-policy new", "--schedule-policy new (Unknown value)", "schedule_policy=new"),
        ],
    )
    def test_what_is_unknown_stops_the_start_until_it_is_reviewed(self, line, obstacle, entry, caplog):
        os.environ[features.REVIEWED] = "*,share,schedule_policy,schedule_policy=other"
        with pytest.raises(UnguardedError) as error:
            features.check(parse(line))
        assert f"\n- {obstacle}: " in str(error.value)
        assert str(error.value).endswith(f"add {entry} to {features.REVIEWED}.")
        os.environ[features.REVIEWED] = f"other, {entry}"
        features.check(parse(line))
        assert entry in caplog.text and SECRET not in caplog.text + str(error.value)

    def test_an_unknown_argument_that_sglang_sets_stops_the_start(self):
        server_args = parse()
        declare_resolution(server_args, "test", share_kv=True)
        assert found(server_args)["Unknown argument"].startswith("share_kv=True, which SGLang chose")

    def test_no_review_lifts_a_refusal(self):
        os.environ[features.REVIEWED] = "use_ray,grammar_backend=outlines,hicache_storage_backend=new"
        line = "--use-ray --grammar-backend outlines --hicache-storage-backend new"
        assert list(found(parse(line))) == ["Ray", "Outlines grammars", "Other HiCache storage"]
