"""The features and server arguments that would break a guarantee if kvguard did not guard them."""

from dataclasses import dataclass

from kvguard.sglang.flags.conditions import When, above_one, any_set, one_of, other_than
from kvguard.sglang.names import BACKEND


@dataclass(frozen=True)
class Feature:
    name: str
    """It appears in the status, so it must not change."""
    when: tuple[When, ...]
    """The feature is on if any of these holds."""
    tested: str


FEATURES: tuple[Feature, ...] = (
    Feature(
        "Overlap scheduler",
        (When("disable_overlap_schedule", lambda disabled: not disabled, "not given"),),
        "real server, on and off, with faults",
    ),
    Feature("Paged KV", above_one("page_size"), "real server, pages of 1, 16 and 64, with faults"),
    Feature(
        "FP8 pages",
        one_of("kv_cache_dtype", "fp8_e4m3", "fp8_e5m2"),
        "real server with faults (e4m3); real pools (e5m2)",
    ),
    Feature(
        "Chunked and mixed prefill",
        (When("chunked_prefill_size", lambda size: (size or 0) > 0, "above 0, `--enable-mixed-chunk`"),),
        "real server, with faults",
    ),
    Feature(
        "Cache-aware scheduling",
        other_than("schedule_policy", "fcfs"),
        "real server and two-run property (lpm)",
    ),
    Feature("Embedding models", any_set("is_embedding"), "real server"),
    Feature("LoRA", any_set("enable_lora", "lora_paths"), "real server"),
    Feature("Stored responses", any_set("enable_response_store"), "real server"),
    Feature("gRPC", any_set("smg_grpc_mode"), "real server on 0.5.23, with a fault, beside SGLang's own"),
    Feature("Tokenizer workers", above_one("tokenizer_worker_num"), "real server, two workers"),
    Feature(
        "Fused attention",
        one_of("attention_backend", BACKEND),
        "real server in Triton's interpreter, with faults",
    ),
    Feature("Tensor parallelism", above_one("tp_size"), "real server, two ranks, fault on one"),
    Feature("Data parallelism", above_one("dp_size"), "real server, two replicas, with a fault"),
    Feature(
        "Pipeline parallelism",
        above_one("pp_size"),
        "real servers of two and three stages, and a Mamba hybrid on two stages of two ranks, with faults",
    ),
    Feature(
        "Decode context parallelism",
        above_one("dcp_size"),
        "real server, two ranks, with faults: MLA with a stand-in for its kernel, and a Mamba hybrid",
    ),
    Feature(
        "Attention data parallelism",
        any_set("enable_dp_attention") + above_one("attn_dp_size"),
        "real server, two replicas of two ranks, experts split four ways, with faults",
    ),
    Feature(
        "Prefill/decode disaggregation",
        other_than("disaggregation_mode", "null"),
        "real pairs behind sglang-router, over Mooncake's and NIXL's TCP transports, with faults",
    ),
    Feature(
        "HiCache",
        any_set("enable_hierarchical_cache"),
        "real server, write-through on one rank and write-back on two, with faults",
    ),
    Feature(
        "Encrypted HiCache storage",
        one_of("hicache_storage_backend", "file", "dynamic", "mooncake"),
        "real server, with files and with Mooncake's master over TCP, with damaged pages and a restart",
    ),
    Feature(
        "KV events",
        any_set("kv_events_config"),
        "real subscriber and replay, on two replicas with HiCache, and with EAGLE",
    ),
    Feature(
        "EAGLE",
        one_of("speculative_algorithm", "EAGLE"),
        "real server in Triton's interpreter, with faults and a public prefix; as NEXTN on Qwen3.5 too",
    ),
    Feature(
        "EAGLE3",
        one_of("speculative_algorithm", "EAGLE3"),
        "the same, on a sliding-window hybrid",
    ),
    Feature("DSPARK", one_of("speculative_algorithm", "DSPARK"), "the same, on a plain pool"),
)

_HYBRID = "real server in Triton's interpreter, with faults, a reservation and a public prefix"
_STAND_INS = "minimax-and-deepseek-v4.md#what-ran"
MODELS: dict[str, str] = {
    "MHA and GQA": "real server, with faults",
    "MLA (DeepSeek V3, Kimi)": "real server, with faults",
    "Sparse attention and its indexer cache (GLM 5)": (
        "real server and pool, with faults in both caches; a torch stand-in for the GPU's attention backend"
    ),
    "Sliding-window hybrids": _HYBRID,
    "Mamba hybrids": _HYBRID,
    "MiniMax M3": f"real server, with faults; [stand-ins]({_STAND_INS}) for two kernels",
    "DeepSeek V4": f"real server and pool, with faults; [stand-ins]({_STAND_INS}) for network and backend",
    "INT4 weights (AWQ)": "real server, with a fault",
    "Vision (Qwen2-VL)": "real server, with images and a fault",
}
"""How each kind of model was tested. `pools.kinds` tells a model's kind."""

GUARDED: dict[str, str] = {
    "They shape a step's batch, or the kernel that reads its rows. The gate checks every row first.": """
        page_size chunked_prefill_size enable_mixed_chunk disable_overlap_schedule attention_backend
        prefill_attention_backend decode_attention_backend
    """,
    "They choose the kind of KV pool. A kind whose pages kvguard cannot check does not start.": """
        kv_cache_dtype indexer_kv_cache_dtype qsa_indexer_dtype enable_fp4_indexer enable_dsa_fp4_indexer
        enable_deepseek_v4_fp4_indexer dsv4_attn_backend c128_page_size disable_hybrid_swa_memory
        enable_encoder_swa_bounded_replay enable_decoder_swa_bounded_replay mamba_radix_cache_strategy
        uses_mamba_radix_cache enable_int8_mamba_checkpoint enable_linear_replayssm
        enable_linear_replayssm_spec
    """,
    "They decide what the radix cache keeps. Entries are salted, and shares come before eviction order.": """
        radix_cache_backend disable_radix_cache radix_eviction_policy radix_eviction_policy_config
        strip_thinking_cache mamba_track_interval mamba_max_states_per_path hybrid_cache_checkpoints_level
        decode_state_free_radix_default disable_mamba_decode_tracking
    """,
    "They order requests. Tenants take turns first, and a client's `priority` is dropped.": """
        schedule_policy retraction_policy max_queued_requests enable_priority_scheduling
        disable_priority_preemption default_priority_value abort_on_priority_when_disabled
        schedule_low_priority_values_first priority_scheduling_preemption_threshold
        shortest_prefill_aging_factor uniboost_gamma enable_uniboost_gamma_ada
    """,
    "They add ranks, replicas or HTTP workers. Each is guarded, and ranks agree on every verdict.": """
        tp_size dp_size load_balance_method tokenizer_worker_num attn_dp_size enable_dp_attention
        enable_dp_attention_local_control_broadcast pp_max_micro_batch_size pp_async_batch_depth
        pp_size enable_dynamic_chunking dcp_size dcp_comm_backend dcp_replicate_q_proj
    """,
    "They add to a reply, or cut it from a batch's result. Each row's span is checked.": """
        is_embedding enable_mis sampling_backend sampling_mask_max_tokens enable_return_hidden_states
        return_hidden_states_mode enable_return_aux_hidden_states aux_hidden_state_capture
        return_aux_hidden_state_layer_ids enable_return_routed_experts enable_return_indexer_topk
    """,
    "They keep something beyond a request. It belongs to one namespace, or kvguard switches it off.": """
        enable_response_store grammar_backend mm_preprocess_cache_size_mb
    """,
    "They let a request choose an adapter, which the policy must allow it.": """
        enable_lora lora_paths
    """,
    "They read what a client sends. The policy's limits on bodies and media come first.": """
        tokenizer_backend tokenizer_mode allow_auto_truncate enable_dynamic_batch_tokenizer
        enable_multimodal enable_token_space_processor mm_feature_transport allow_local_media_files
        allowed_local_media_paths allow_private_media_hosts
    """,
    "They tell a router which blocks are cached, by keyed ids alone, and how busy a replica is.": """
        kv_events_config load_publish_endpoint
    """,
    "They serve gRPC. Each call becomes a request to the HTTP app.": """
        grpc_mode smg_grpc_mode smg_http_sidecar_port
    """,
    "They set up the HTTP server, behind kvguard's middleware. The gRPC service does not take them.": """
        enable_http2 ssl_keyfile_password ssl_ca_certs enable_ssl_refresh
    """,
    "They send requests from inside the server, which get a namespace of their own.": """
        warmups
    """,
    "They set up speculation. A draft's KV lies at the target's slots, which are tagged.": """
        speculative_algorithm speculative_num_steps speculative_eagle_topk speculative_num_draft_tokens
        speculative_draft_attention_backend speculative_draft_kv_cache_dtype speculative_attention_mode
        speculative_draft_window_size speculative_draft_sink_size speculative_dspark_block_size
    """,
    "They move KV between servers. A transfer is checked at both ends.": """
        disaggregation_mode disaggregation_transfer_backend disaggregation_decode_allocation_policy
        disaggregation_decode_retraction_backup disaggregation_decode_first_token_stream
    """,
    "They move KV to the host, where it is tagged, and to storage, where it is encrypted.": """
        enable_hierarchical_cache hicache_host_memory_mode hicache_io_backend hicache_mem_layout
        hicache_write_policy hicache_storage_backend hicache_storage_backend_extra_config
        hicache_storage_key_scheme hicache_storage_prefetch_policy file_storage_path
    """,
}
"""Fields of `ServerArgs`, by how they are guarded. Some of their values and combinations are refused."""
