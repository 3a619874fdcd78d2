"""The arguments whose values differ in safety. A value that is not listed here stops the start."""

from dataclasses import dataclass

from kvguard.sglang.names import BACKEND


@dataclass(frozen=True)
class Choices:
    accepted: tuple[str, ...]
    refused: tuple[str, ...]
    """Each is caught by a row of `refused.REFUSALS`, which gives the reason."""


def _choices(accepted: str, refused: str = "") -> Choices:
    return Choices(tuple(accepted.split()), tuple(refused.split()))


# Each finds a request's KV through its row, which the gate has checked. A backend that needs a pool of
# another kind is stopped by `pools.families`.
_ATTENTION = _choices(
    f"""
    {BACKEND} aiter ascend compressed cutedsl_mla dsa dsv4 ernie55 fa3 fa4 flashinfer flashmla flex_attention
    hpc_ops intel_amx intel_xpu llada2_cfg_flashinfer minicpm_flashattn minicpm_flashinfer mlu nsa qsa
    tokenspeed_mla torch_native triton trtllm_mha trtllm_mla unlimited_ocr_v2 wave
    """
)

CHOICES: dict[str, Choices] = {
    "attention_backend": _ATTENTION,
    "prefill_attention_backend": _ATTENTION,
    "decode_attention_backend": _ATTENTION,
    "speculative_draft_attention_backend": _ATTENTION,
    # A type that keeps scales beside its pages makes a pool that `pools.families` stops.
    "kv_cache_dtype": _choices(
        "auto bf16 bfloat16 fp8_e4m3 fp8_e5m2 fp4_e4m3_block16 fp4_mx_block16 int8 mxfp8 nvfp4"
    ),
    "speculative_draft_kv_cache_dtype": _choices("auto bf16 bfloat16 fp8_e4m3 fp8_e5m2"),
    "mamba_radix_cache_strategy": _choices("auto extra_buffer extra_buffer_lazy no_buffer"),
    # These go by time, length, load, a routing key that is keyed by the tenant, or hits under the request's
    # own salt. None compares the prompts of two namespaces.
    "schedule_policy": _choices(
        "dfs-weight fcfs hrrn lof lpm priority random routing-key shortest-prefill-first uniboost"
    ),
    "retraction_policy": _choices("length priority"),
    "radix_eviction_policy": _choices("joint_lru lfu lru priority slru state_cost tlru"),
    "load_balance_method": _choices("auto follow_bootstrap_room round_robin total_requests total_tokens"),
    # Another library could bring a cache that is keyed by content, or a buffer that requests share.
    "grammar_backend": _choices("llguidance none xgrammar", refused="outlines"),
    "tokenizer_backend": _choices("fastokens huggingface"),
    "tokenizer_mode": _choices("auto mistral slow"),
    "sampling_backend": _choices("ascend flashinfer intel_xpu pytorch token_oracle"),
    "mm_feature_transport": _choices("cpu cuda_ipc cuda_vmm"),
    "return_hidden_states_mode": _choices("full last"),
    # SGLang resolves NEXTN to EAGLE, and either to FROZEN_KV_MTP for some draft models.
    "speculative_algorithm": _choices(
        "DSPARK EAGLE EAGLE3 NONE", refused="DFLASH DFLY FROZEN_KV_MTP NGRAM STANDALONE UNO"
    ),
    "disaggregation_mode": _choices("decode null prefill"),
    "disaggregation_transfer_backend": _choices("mooncake mooncake_tcp nixl", refused="ascend fake mori"),
    "disaggregation_decode_allocation_policy": _choices("early", refused="prefill_complete"),
    "disaggregation_decode_first_token_stream": _choices("admission first_decode"),
    "disaggregation_decode_retraction_backup": _choices("cpu_tensor none", refused="host_pool"),
    "hicache_host_memory_mode": _choices("cache", refused="buffer_only"),
    "hicache_io_backend": _choices("direct kernel kernel_ascend"),
    # A layout whose pages kvguard cannot find is stopped when the host pool is built.
    "hicache_mem_layout": _choices(
        """
        layer_first layer_first_kv_split page_first page_first_direct page_first_kv_split page_head
        page_unified
        """
    ),
    "hicache_write_policy": _choices("write_back write_through write_through_selective"),
    "hicache_storage_backend": _choices(
        "file dynamic mooncake",
        refused="""
        aibrix eic fast_file hf3fs kvcr mori nixl npu_memcache seaweedfs shm sim simm tensorcast
        """,
    ),
    "hicache_storage_key_scheme": _choices("rank-suffix", refused="unified"),
    "hicache_storage_prefetch_policy": _choices("best_effort timeout wait_complete"),
}
