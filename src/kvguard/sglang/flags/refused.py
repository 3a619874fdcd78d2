"""The features that stop the start, each with its reason and its remedy."""

from dataclasses import dataclass

from kvguard.sglang.flags.conditions import When, above_one, any_set, not_accepted, one_of, other_than
from kvguard.sglang.flags.obstacle import Cause
from kvguard.sglang.names import BACKEND


@dataclass(frozen=True)
class Refusal:
    name: str
    when: tuple[When, ...]
    """The feature is on if any of these holds."""
    why: str
    remedy: str = "Remove it"
    only_with: tuple[When, ...] = ()
    """If there are any, one of these must hold as well."""
    unless: tuple[When, ...] = ()
    """None of these may hold."""
    leaks: bool = True
    """False if all that is wrong is that its pages cannot be checked."""
    namespaces_test: str | None = None
    """For such a row, the test that shows on a real server that identity and reuse hold without the checks.

    Only with one does `check_pages = false` let the feature start.
    """

    @property
    def cause(self) -> Cause:
        if self.leaks:
            return Cause.UNSAFE
        return Cause.UNCHECKED if self.namespaces_test else Cause.UNTESTED


def _names_key_header(headers: tuple[str, ...] | None) -> bool:
    return any(header.strip().lower() in ("authorization", "x-api-key") for header in headers or ())


_DSPARK = one_of("speculative_algorithm", "DSPARK")
_DISAGGREGATES = other_than("disaggregation_mode", "null")
_SPECULATES = any_set("speculative_algorithm")
_SERVES_GRPC = any_set("smg_grpc_mode")
_MOVES_PAGES = "it places or moves KV in ways that the ledger does not follow"
_NO_MIDDLEWARE = "requests would reach the scheduler without passing kvguard's authentication"
_USE_HTTP = "Remove it, and use the HTTP API"
_USE_TP = "Remove it, and split the model with --tp-size"
_USE_EAGLE = "Use EAGLE, EAGLE3 or DSPARK with a draft model made for it, or no speculation"

REFUSALS: tuple[Refusal, ...] = (
    # Ways in, and what a tenant may ask for.
    Refusal(
        "SGLang's own keys",
        any_set("api_key", "admin_api_key"),
        "SGLang shows its arguments in logs and in /server_info, and one key cannot tell tenants apart",
        "Remove it. Keys belong in the policy: see `kvguard key`",
    ),
    Refusal(
        "Logging of key headers",
        (When("SGLANG_LOG_REQUEST_HEADERS", _names_key_header, "naming `authorization` or `x-api-key`"),),
        "tenants' keys would be logged",
        "Take authorization and x-api-key out of the list",
    ),
    Refusal("Rust server", any_set("SGLANG_RUST_SERVER"), _NO_MIDDLEWARE, "Unset it"),
    # With --grpc-mode, SGLang 0.5 derives this port and does not use it.
    Refusal("Native gRPC", any_set("grpc_port"), _NO_MIDDLEWARE, _USE_HTTP, unless=_SERVES_GRPC),
    Refusal(
        "gRPC with other features",
        _SERVES_GRPC,
        "kvguard's gRPC service runs in one HTTP process, takes no bootstrap room, and loads one plain key "
        "and certificate",
        "Remove one of the two",
        only_with=_DISAGGREGATES
        + above_one("tokenizer_worker_num")
        + any_set("enable_http2", "ssl_ca_certs", "ssl_keyfile_password", "enable_ssl_refresh"),
        leaks=False,
    ),
    Refusal("Sidecar", any_set("sidecar"), _NO_MIDDLEWARE, _USE_HTTP),
    Refusal("Ray", any_set("use_ray"), "its scheduler actors load no plugins"),
    Refusal(
        "Custom logit processors",
        any_set("enable_custom_logit_processor"),
        "they run a tenant's code inside the server",
        "Remove it. Requests can still use logit_bias and grammars",
    ),
    Refusal(
        "Chat templates from requests",
        any_set("trust_request_chat_template"),
        "a template is a tenant's program, and the HTTP process runs it with no limit on time or memory",
        "Remove it. Set the server's template with --chat-template, or let clients send the rendered prompt",
    ),
    Refusal(
        "Tool server",
        any_set("tool_server"),
        "all tenants would share its sessions",
        "Remove it, and let clients run their own tools",
    ),
    Refusal(
        "Outlines grammars",
        one_of("grammar_backend", "outlines"),
        "its cache of compiled grammars is shared, so compile time shows another tenant's schema",
        "Use xgrammar, the default",
    ),
    Refusal(
        "Trusted media hashes",
        any_set("trust_mm_content_hashes"),
        "a tenant could name another's media by its hash",
    ),
    Refusal(
        "Separate encoder servers",
        any_set("encoder_only", "language_only", "enable_mm_global_cache", "enable_prefix_mm_cache"),
        "their media caches are keyed by content alone",
        "Remove it, and run the encoder in the same server",
    ),
    Refusal(
        "Sessions that keep KV",
        any_set("enable_streaming_session", "enable_session_radix_cache"),
        "they hold pages past a request's end, outside claims, caps and expiry",
        "Remove it. Plain sessions work, and reserved_tokens keeps a tenant's cache",
    ),
    # Parallelism.
    Refusal(
        "Pipeline parallelism with other features",
        above_one("pp_size"),
        "their checks and copies need ranks that can wait for each other, or outputs that have not been "
        "tested on their way through the stages",
        "Remove one of the two",
        only_with=_SPECULATES
        + _DISAGGREGATES
        + above_one("dp_size", "attn_dp_size", "dcp_size", "attn_cp_size")
        + any_set("enable_hierarchical_cache", "is_embedding", "enable_lora", "lora_paths")
        + any_set("enable_return_hidden_states", "enable_return_aux_hidden_states", "enable_mis")
        + any_set("enable_return_routed_experts", "enable_return_indexer_topk")
        + any_set("enable_mixed_chunk", "enable_dynamic_chunking")
        + one_of("attention_backend", BACKEND),
        leaks=False,
    ),
    Refusal(
        "Distributed-weight data parallelism",
        above_one("dwdp_size"),
        "its ranks step apart and fetch each other's experts, which needs GPUs and has not been tested",
        "Remove it, and use --attn-dp-size with --ep-size",
        leaks=False,
    ),
    Refusal(
        "Attention data parallelism with other features",
        above_one("attn_dp_size"),
        "they have not been tested with idle ranks, padding rows and rows gathered from all ranks",
        "Remove one of the two",
        only_with=any_set("is_embedding", "enable_lora", "lora_paths")
        + any_set("enable_return_routed_experts", "enable_return_indexer_topk")
        + one_of("attention_backend", BACKEND),
        leaks=False,
    ),
    Refusal(
        "Attention data parallelism with drafts on the triton backend",
        above_one("attn_dp_size"),
        "SGLang stops the server when it pads a second drafting step outside a CUDA graph, and a tenant "
        "can bring that about with a large batch",
        "Use another attention backend, or --speculative-num-steps 1",
        only_with=above_one("speculative_num_steps"),
        unless=(
            When("attention_backend", lambda name: name != "triton"),
            *other_than("speculative_draft_attention_backend", "triton"),
        ),
    ),
    Refusal(
        "Prefill context parallelism",
        above_one("attn_cp_size"),
        "only attention backends that need a GPU have it, so no test has shown that its ranks agree on "
        "verdicts, or that a prompt's parts are put together from that prompt alone",
        _USE_TP,
        leaks=False,
    ),
    Refusal(
        "Decode context parallelism with other features",
        above_one("dcp_size"),
        "their checks and copies have not been tested with pages that are spread over ranks",
        "Remove one of the two",
        only_with=_SPECULATES
        + _DISAGGREGATES
        + above_one("attn_dp_size")
        + any_set("enable_hierarchical_cache", "enable_return_routed_experts", "enable_return_indexer_topk"),
        leaks=False,
    ),
    Refusal(
        "Elastic expert parallelism",
        any_set("elastic_ep_backend"),
        "ranks that come and go cannot agree on verdicts",
        "Remove it, and use a fixed --ep-size",
        leaks=False,
    ),
    # Pools and steps.
    Refusal(
        "Other KV layouts",
        any_set(
            "enable_unified_memory",
            "enable_page_major_kv_layout",
            "enable_hisparse",
            "enable_kv_cache_sharding",
            "enable_dsa_cache_layer_split",
        ),
        _MOVES_PAGES,
        leaks=False,
    ),
    Refusal(
        "Embeddings without a KV pool",
        any_set("prefill_only_disable_kv_cache"),
        "rows then name slots that no pool holds, which kvguard can neither check nor scrub",
        leaks=False,
    ),
    Refusal(
        "Pool resized after start",
        any_set("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"),
        "the ledger is sized before graphs are captured",
        "Unset it, and size the pool with --mem-fraction-static",
        leaks=False,
    ),
    Refusal(
        "Memory saver",
        any_set("enable_memory_saver"),
        "kvguard could zero a freed page while the pool's memory is given back to the device",
        leaks=False,
    ),
    Refusal(
        "Mixed prefill without overlap between prefills",
        any_set("SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP"),
        "SGLang then handles a step's result after it has built the next batch and before it runs it, "
        "so a request that just ended would run on pages that it has given up",
        "Remove one of the two",
        only_with=any_set("enable_mixed_chunk"),
    ),
    Refusal(
        "Multiplexed prefill",
        any_set("enable_pdmux"),
        "one forward is spread over several steps, and the gate checks its rows only once",
        "Remove it. --chunked-prefill-size also keeps decoding going during a long prefill",
        leaks=False,
    ),
    Refusal(
        "Diffusion language models",
        any_set("dllm_algorithm"),
        "they rewrite cached pages",
        "Serve an autoregressive model",
        leaks=False,
    ),
    # Speculation.
    Refusal(
        "N-gram speculation",
        one_of("speculative_algorithm", "NGRAM"),
        "all requests feed one corpus, so the acceptance rate shows other tenants' text",
        _USE_EAGLE,
    ),
    Refusal(
        "Other speculative decoding",
        other_than("speculative_algorithm", "EAGLE", "EAGLE3", "DSPARK", "NGRAM", "NONE"),
        "the tagging of their draft slots is not built or tested",
        _USE_EAGLE,
        leaks=False,
    ),
    Refusal(
        "EAGLE's variants",
        any_set("speculative_adaptive", "enable_multi_layer_eagle", "enable_mixed_chunk"),
        "they allocate or move draft slots in ways that the gate was not tested with",
        "Speculate without it, or not at all",
        only_with=one_of("speculative_algorithm", "EAGLE", "EAGLE3", "DSPARK"),
        leaks=False,
    ),
    Refusal(
        "DSPARK with other features",
        above_one("attn_dp_size")
        + other_than("disaggregation_mode", "null")
        + any_set("enable_hierarchical_cache"),
        "they have been tested with EAGLE's drafts only",
        "Remove one of the two",
        only_with=_DSPARK,
        leaks=False,
    ),
    Refusal(
        "DSPARK's shared budget",
        other_than("SGLANG_RAGGED_VERIFY_MODE", "static"),
        "a batch's drafts compete by their confidence, so a reply's counts of verified tokens show how "
        "predictable other tenants' text is",
        "Unset it",
        only_with=_DSPARK,
    ),
    Refusal(
        "DSPARK's deferred writes",
        any_set("SGLANG_DSPARK_DEFER_CONTEXT_KV"),
        "a step's draft KV is written in the next step, by when its pages may have been freed and zeroed",
        "Unset it",
        only_with=_DSPARK,
    ),
    # Disaggregation.
    Refusal(
        "Other KV transfer backends",
        not_accepted("disaggregation_transfer_backend"),
        "kvguard knows only for Mooncake and NIXL when an aborted transfer has stopped writing",
        "Use mooncake or nixl, or mooncake_tcp without RDMA",
    ),
    Refusal(
        "Release of unacknowledged pages",
        (When("SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE", lambda waits: waits is False, "off"),),
        "a decode server would free an aborted transfer's pages at once, and the sender could then "
        "write into another tenant's",
        "Unset it",
    ),
    Refusal(
        "Caches on a decode server",
        any_set("disaggregation_decode_enable_radix_cache", "disaggregation_decode_enable_offload_kvcache"),
        "kvguard checks a transfer as a whole prompt in fresh pages, so no part of it may come from a cache",
        "Remove it. The prefill server still caches prefixes",
        leaks=False,
    ),
    Refusal(
        "Host pool on a decode server",
        one_of("disaggregation_decode_retraction_backup", "host_pool")
        + other_than("disaggregation_decode_host_receive_threshold", 1),
        "its slots have no tags",
        "Remove it. A retracted request's KV then waits in a tensor of its own",
        leaks=False,
    ),
    Refusal(
        "Staged KV transfers", any_set("SGLANG_DISAGG_STAGING_BUFFER"), _MOVES_PAGES, "Unset it", leaks=False
    ),
    Refusal(
        "Prefill before the handshake",
        any_set("optimistic_prefill_attempts")
        + one_of("disaggregation_decode_allocation_policy", "prefill_complete"),
        "it requeues and sends requests on paths where a failed page check would not end them",
        leaks=False,
    ),
    Refusal(
        "Prefill/decode role switch",
        any_set("enable_pd_role_switch"),
        "a switch forgets which aborted transfers may still write, so their pages could be reused",
        "Remove it, and restart a server to change its role",
    ),
    # Tiers outside the device.
    Refusal(
        "HiCache on a decode server",
        any_set("enable_hierarchical_cache", "hicache_storage_backend"),
        "kvguard checks a transfer as a whole prompt in fresh pages, so no part of it may come from a cache",
        "Give HiCache to the prefill servers alone",
        only_with=one_of("disaggregation_mode", "decode"),
        leaks=False,
    ),
    Refusal(
        "Other HiCache storage",
        not_accepted("hicache_storage_backend"),
        "it reads the host pool itself, or has no room for a longer page, so it cannot be encrypted",
        "Use file, mooncake, or dynamic with a backend of your own",
    ),
    Refusal(
        "Storage shared across topologies",
        not_accepted("hicache_storage_key_scheme"),
        "it cuts pages into chunks, which an encrypted page does not allow",
        "Use rank-suffix, the default",
    ),
    Refusal(
        "HiCache as a buffer",
        not_accepted("hicache_host_memory_mode"),
        "its staged pages belong to no tree node, so they have no owner",
        "Pass --hicache-host-memory-mode cache",
    ),
    Refusal(
        "External KV stores",
        any_set("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"),
        "it keeps KV outside the radix cache, where kvguard can neither tag nor encrypt it",
        "Use --enable-hierarchical-cache with --hicache-storage-backend file",
    ),
)
