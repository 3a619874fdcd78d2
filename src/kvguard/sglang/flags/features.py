"""The one table of SGLang's features: each is guarded, or it stops the start.

`make docs/support.md` prints that page from it.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvguard.errors import UnguardedError
from kvguard.sglang.names import BACKEND

Settings = Callable[[str], Any]
"""Gives a server argument's resolved value, or None where this SGLang has no such argument."""


@dataclass(frozen=True)
class Feature:
    name: str
    flag: str
    is_on: Callable[[Settings], object]
    refused: str | None = None
    """Why it cannot be guarded."""
    tested: str | None = None
    """How its guard was tested."""


def _any_of(*flags: str) -> tuple[str, Callable[[Settings], bool]]:
    names = [flag.removeprefix("--").replace("-", "_") for flag in flags]
    return ", ".join(flags), lambda setting: any(setting(name) for name in names)


def _above_one(*flags: str) -> tuple[str, Callable[[Settings], bool]]:
    names = [flag.removeprefix("--").replace("-", "_") for flag in flags]
    label = ", ".join(f"{flag} above 1" for flag in flags)
    return label, lambda setting: any((setting(name) or 1) > 1 for name in names)


def _other_than(flag: str, *values: object) -> tuple[str, Callable[[Settings], bool]]:
    name = flag.removeprefix("--").replace("-", "_")
    return flag, lambda setting: setting(name) not in (None, *values)


def _variable(name: str) -> tuple[str, Callable[[Settings], bool]]:
    return name, lambda _: os.environ.get(name, "").lower() not in ("", "0", "false", "no", "n")


def _logs_key_headers(_: Settings) -> bool:
    headers = os.environ.get("SGLANG_LOG_REQUEST_HEADERS", "").lower()
    return "authorization" in headers or "x-api-key" in headers


def _releases_unacknowledged(_: Settings) -> bool:
    waits = os.environ.get("SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE", "1")
    return waits.lower() not in ("1", "true", "yes", "y")


def _is_eagle(setting: Settings) -> bool:
    return str(setting("speculative_algorithm")).upper() == "EAGLE"


def _varies_eagle(setting: Settings) -> bool:
    return any(map(setting, ("speculative_adaptive", "enable_multi_layer_eagle", "enable_mixed_chunk")))


def _combines_movers(setting: Settings) -> bool:
    hicache = setting("enable_hierarchical_cache") or setting("hicache_storage_backend")
    disaggregated = setting("disaggregation_mode") not in (None, "null")
    return sum(map(bool, (hicache, disaggregated, setting("speculative_algorithm")))) > 1


_SEALED_BACKENDS = ("file", "dynamic")
_NO_FRONT = "requests would reach the scheduler without passing kvguard's authentication"
_MOVES_PAGES = "it places or moves KV in ways that the ledger does not follow"
_OUTER_TIER = "it keeps KV outside the radix cache, where kvguard can neither tag nor encrypt it"

FEATURES: tuple[Feature, ...] = (
    Feature(
        "Overlap scheduler",
        "on by default",
        lambda setting: not setting("disable_overlap_schedule"),
        tested="real server, on and off, with faults",
    ),
    Feature("Paged KV", *_above_one("--page-size"), tested="real server, pages of 1, 16 and 64, with faults"),
    Feature(
        "FP8 pages",
        "--kv-cache-dtype fp8_e4m3, fp8_e5m2",
        lambda setting: str(setting("kv_cache_dtype")).startswith("fp8"),
        tested="real server with faults (e4m3); real pools (e5m2)",
    ),
    Feature(
        "Chunked and mixed prefill",
        "--chunked-prefill-size, --enable-mixed-chunk",
        lambda setting: (setting("chunked_prefill_size") or 0) > 0,
        tested="real server, with faults",
    ),
    Feature(
        "Cache-aware scheduling",
        *_other_than("--schedule-policy", "fcfs"),
        tested="real server and two-run property (lpm)",
    ),
    Feature("Embedding models", *_any_of("--is-embedding"), tested="real server"),
    Feature("LoRA", *_any_of("--enable-lora", "--lora-paths"), tested="real server"),
    Feature("Stored responses", *_any_of("--enable-response-store"), tested="real server"),
    Feature("Tokenizer workers", *_above_one("--tokenizer-worker-num"), tested="real server, two workers"),
    Feature(
        "Fused attention",
        "--attention-backend kvguard",
        lambda setting: setting("attention_backend") == BACKEND,
        tested="real server in Triton's interpreter, with faults",
    ),
    Feature("Tensor parallelism", *_above_one("--tp-size"), tested="real server, two ranks, fault on one"),
    Feature("Data parallelism", *_above_one("--dp-size"), tested="real server, two replicas, with a fault"),
    Feature(
        "Prefill/decode disaggregation",
        *_other_than("--disaggregation-mode", "null"),
        tested="real pair behind sglang-router, over Mooncake's TCP transport, with faults",
    ),
    Feature(
        "Other KV transfer backends",
        *_other_than("--disaggregation-transfer-backend", "mooncake", "mooncake_tcp"),
        refused="kvguard knows only for Mooncake when an aborted transfer has stopped writing",
    ),
    Feature(
        "Release of unacknowledged pages",
        "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE=0",
        _releases_unacknowledged,
        refused="an aborted transfer could write into another tenant's pages",
    ),
    Feature(
        "Caches on a decode server",
        *_any_of(
            "--disaggregation-decode-enable-radix-cache", "--disaggregation-decode-enable-offload-kvcache"
        ),
        refused="a transfer is checked as a whole prompt, in pages of its own",
    ),
    Feature(
        "Host pool on a decode server",
        "--disaggregation-decode-retraction-backup host_pool, --disaggregation-decode-host-receive-threshold",
        lambda setting: (
            setting("disaggregation_decode_retraction_backup") == "host_pool"
            or setting("disaggregation_decode_host_receive_threshold") not in (None, 1)
        ),
        refused="its slots have no tags",
    ),
    Feature("Staged KV transfers", *_variable("SGLANG_DISAGG_STAGING_BUFFER"), refused=_MOVES_PAGES),
    Feature(
        "Prefill before the handshake",
        "--optimistic-prefill-attempts, --disaggregation-decode-allocation-policy prefill_complete",
        lambda setting: (
            setting("optimistic_prefill_attempts")
            or setting("disaggregation_decode_allocation_policy") == "prefill_complete"
        ),
        refused="it requeues and sends requests on paths where a failed page check is not followed",
    ),
    Feature(
        "Prefill/decode role switch",
        *_any_of("--enable-pd-role-switch"),
        refused="it drops the record of transfers that may still write",
    ),
    Feature(
        "HiCache",
        *_any_of("--enable-hierarchical-cache"),
        tested="real server, write-through on one rank and write-back on two, with faults",
    ),
    Feature(
        "Encrypted HiCache storage",
        "--hicache-storage-backend file, dynamic",
        lambda setting: setting("hicache_storage_backend") in _SEALED_BACKENDS,
        tested="real server, with damaged files and a restart",
    ),
    Feature(
        "Other HiCache storage",
        "any other --hicache-storage-backend",
        lambda setting: setting("hicache_storage_backend") not in (None, *_SEALED_BACKENDS),
        refused="it reads the host pool itself, or has no room for a longer page, so it cannot be encrypted",
    ),
    Feature(
        "Storage shared across topologies",
        *_other_than("--hicache-storage-key-scheme", "rank-suffix"),
        refused="it cuts pages into chunks, which an encrypted page does not allow",
    ),
    Feature(
        "HiCache as a buffer",
        *_other_than("--hicache-host-memory-mode", "cache"),
        refused="its staged pages belong to no tree node, so they have no owner",
    ),
    Feature(
        "HiCache, disaggregation and speculation together",
        "any two of --enable-hierarchical-cache, --disaggregation-mode and --speculative-algorithm",
        _combines_movers,
        refused="together they move pages on further paths, which are not checked",
    ),
    Feature(
        "N-gram speculation",
        "--speculative-algorithm NGRAM",
        lambda setting: str(setting("speculative_algorithm")).upper() == "NGRAM",
        refused="all requests feed one corpus, so the acceptance rate shows other tenants' text",
    ),
    Feature(
        "EAGLE",
        "--speculative-algorithm EAGLE",
        _is_eagle,
        tested="real server in Triton's interpreter, with faults",
    ),
    Feature(
        "EAGLE's variants",
        "EAGLE with --speculative-adaptive, --enable-multi-layer-eagle or --enable-mixed-chunk",
        lambda setting: _is_eagle(setting) and _varies_eagle(setting),
        refused="they reserve or move a draft's slots in ways that the gate was not tested with",
    ),
    Feature(
        "Other speculative decoding",
        "--speculative-algorithm",
        lambda setting: str(setting("speculative_algorithm")).upper() not in ("NONE", "NGRAM", "EAGLE"),
        refused="the slots reserved for their drafts are not tagged",
    ),
    Feature(
        "SGLang's own keys",
        *_any_of("--api-key", "--admin-api-key"),
        refused="keys belong in the policy, and SGLang shows its arguments in logs and in /server_info",
    ),
    Feature(
        "Logging of key headers",
        "SGLANG_LOG_REQUEST_HEADERS naming authorization or x-api-key",
        _logs_key_headers,
        refused="tenants' keys would be logged",
    ),
    Feature("Rust server", *_variable("SGLANG_RUST_SERVER"), refused=_NO_FRONT),
    Feature("gRPC", *_any_of("--grpc-mode", "--smg-grpc-mode", "--grpc-port"), refused=_NO_FRONT),
    Feature("Sidecar", *_any_of("--sidecar"), refused=_NO_FRONT),
    Feature("Ray", *_any_of("--use-ray"), refused="its scheduler actors load no plugins"),
    Feature(
        "Pipeline parallelism",
        *_above_one("--pp-size"),
        refused="a stage's verdict does not reach the stage that sends the token",
    ),
    Feature(
        "Attention data parallelism",
        "--enable-dp-attention, --attn-dp-size above 1",
        lambda setting: setting("enable_dp_attention") or (setting("attn_dp_size") or 1) > 1,
        refused="kvguard's ranks agree across the whole tensor-parallel group, which this splits",
    ),
    Feature("Context parallelism", *_above_one("--dcp-size", "--attn-cp-size"), refused=_MOVES_PAGES),
    Feature(
        "Other KV layouts",
        *_any_of(
            "--enable-unified-memory",
            "--enable-page-major-kv-layout",
            "--enable-hisparse",
            "--enable-kv-cache-sharding",
            "--enable-dsa-cache-layer-split",
            "--prefill-only-disable-kv-cache",
        ),
        refused=_MOVES_PAGES,
    ),
    Feature(
        "Pool resized after start",
        *_variable("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"),
        refused="the ledger is sized before graphs are captured",
    ),
    Feature(
        "Memory saver",
        *_any_of("--enable-memory-saver"),
        refused="a scrub could meet a pool that is unmapped",
    ),
    Feature(
        "Mixed prefill behind a result",
        "--enable-mixed-chunk with SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP",
        lambda setting: (
            setting("enable_mixed_chunk")
            and _variable("SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP")[1](setting)
        ),
        refused="a request can be released after its batch was built, and still run in it",
    ),
    Feature("Diffusion language models", *_any_of("--dllm-algorithm"), refused="they rewrite cached pages"),
    Feature("Multiplexed prefill", *_any_of("--enable-pdmux"), refused="a forward is split across steps"),
    Feature(
        "Elastic expert parallelism",
        *_any_of("--elastic-ep-backend"),
        refused="ranks that come and go cannot agree on verdicts",
    ),
    Feature(
        "External KV stores",
        *_any_of("--enable-lmcache", "--enable-flexkv", "--enable-unified-cache-external-linker"),
        refused=_OUTER_TIER,
    ),
    Feature("KV events", *_any_of("--kv-events-config"), refused="they publish token ids and salts"),
    Feature(
        "Sessions that keep KV",
        *_any_of("--enable-streaming-session", "--enable-session-radix-cache"),
        refused="they hold pages past a request's end, outside claims, caps and expiry",
    ),
    Feature(
        "Separate encoder servers",
        *_any_of("--encoder-only", "--language-only", "--enable-mm-global-cache", "--enable-prefix-mm-cache"),
        refused="their media caches are keyed by content alone",
    ),
    Feature(
        "Trusted media hashes",
        *_any_of("--trust-mm-content-hashes"),
        refused="a tenant could name another's media by its hash",
    ),
    Feature(
        "Custom logit processors",
        *_any_of("--enable-custom-logit-processor"),
        refused="they run a tenant's code inside the server",
    ),
    Feature("Tool server", *_any_of("--tool-server"), refused="all tenants would share its sessions"),
    Feature(
        "Outlines grammars",
        "--grammar-backend outlines",
        lambda setting: setting("grammar_backend") == "outlines",
        refused="its cache of compiled grammars is shared, so compile time shows another tenant's schema",
    ),
)

MODELS: dict[str, str] = {
    "MHA and GQA": "real server, with faults",
    "MLA (DeepSeek V3, Kimi)": "real server, with faults",
    "Sparse attention and its indexer cache (GLM 5)": "real pool and allocator only: the indexer needs a GPU",
    "Sliding-window hybrids, on SGLang 0.5": "real server in Triton's interpreter, with faults",
    "Mamba hybrids, on SGLang 0.5": "real server in Triton's interpreter, with faults",
    "INT4 weights (AWQ)": "real server, with a fault",
    "Vision (Qwen2-VL)": "real server, with images and a fault",
}
"""How each kind of model was tested. Only the loaded model shows its kind: see `scheduler.families`."""


def settings_of(server_args: Any) -> Settings:
    from sglang.srt.arg_groups.overrides import resolution_result

    return functools.partial(resolution_result, server_args)


def check(server_args: Any) -> None:
    """Raise UnguardedError, naming every flag at fault, unless kvguard can guard this server."""
    setting = settings_of(server_args)
    if setting("radix_cache_backend") != BACKEND:
        raise UnguardedError(
            f"KVGUARD_POLICY is set, but without --radix-cache-backend {BACKEND} nothing would be guarded"
        )
    refusals = [f"{f.flag} ({f.name}): {f.refused}" for f in FEATURES if f.refused and f.is_on(setting)]
    if refusals:
        raise UnguardedError("kvguard refuses " + "; and ".join(refusals))


def in_force(server_args: Any) -> list[str]:
    setting = settings_of(server_args)
    return [feature.name for feature in FEATURES if feature.is_on(setting)]
