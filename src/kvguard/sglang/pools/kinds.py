"""The kind of a model's KV pools: predicted from its configuration, and seen once it is loaded."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs import model_config as configs
from sglang.srt.environ import envs
from sglang.srt.layers.attention.qsa.config import parse_qsa_profile
from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state

from kvguard.sglang.flags.features import Settings, settings_of
from kvguard.sglang.pools import compressed, layouts
from kvguard.sglang.protocols import HasAllocator, ModelConfig
from kvguard.sglang.versions import IS_1_0, has_plain_states

_FP4 = ("nvfp4", "fp4_mx_block16", "fp4_e4m3_block16")


class _CacheParams(HasAllocator, Protocol):
    req_to_token_pool: Any
    decoder_swa_bounded_replay: bool
    swa_gates_prefix_match: bool


class Context(Protocol):
    """What SGLang hands to a radix cache's factory."""

    params: _CacheParams
    server_args: object
    model_config: ModelConfig
    is_hybrid_swa: bool
    is_hybrid_ssm: bool
    disable_radix_cache: bool


@dataclass(frozen=True)
class Pools:
    name: str = field(compare=False)
    known: bool
    """Whether kvguard can find every page, to tag and scrub it."""
    plain: bool
    """Whether there is just one pool, of MHA or MLA."""
    paged: bool
    """Whether it is plain, or has only an indexer's cache beside that."""
    transferable: bool
    """Whether it is paged, or plain with either sliding windows or Mamba states."""
    windows: bool
    only_windows: bool
    replays_windows: bool
    states: bool
    lazy_states: bool
    int8_states: bool
    encoder_decoder: bool
    has_draft: bool
    caches_prefixes: bool

    @property
    def hybrid(self) -> bool:
        return self.windows or self.states


def seen(ctx: Context) -> Pools:
    params, states = ctx.params, ctx.is_hybrid_ssm
    allocator, rows = params.token_to_kv_pool_allocator, params.req_to_token_pool
    return Pools(
        name=f"{type(allocator.get_kvcache()).__name__} with {type(allocator).__name__}",
        known=layouts.page_buffers(allocator) is not None and (not states or has_plain_states(params)),
        plain=layouts.is_plain(allocator),
        paged=layouts.is_paged(allocator),
        transferable=layouts.is_transferable(allocator),
        windows=ctx.is_hybrid_swa,
        only_windows=only_windows(params),
        replays_windows=ctx.is_hybrid_swa
        and (params.decoder_swa_bounded_replay or not params.swa_gates_prefix_match),
        states=states,
        lazy_states=states and rows.enable_mamba_extra_buffer_lazy,
        int8_states=states and rows.mamba_ckpt_pool is not None,
        encoder_decoder=ctx.model_config.is_encoder_decoder,
        has_draft=bool(layouts.draft_pools(allocator)),
        caches_prefixes=not ctx.disable_radix_cache,
    )


def predicted(server_args: Any) -> Pools:
    """Follow SGLang's choice of pools, with its own predicates. No weights and no device are needed.

    A wrong prediction can refuse a server that would be safe. It cannot admit one: `seen` is checked too.
    """
    config, setting = model_config_of(server_args), settings_of(server_args)
    # SGLang 0.5 keeps the configuration that it built before a model's defaults turned this flag on.
    windows = bool(config.is_hybrid_swa) and not setting("disable_hybrid_swa_memory")
    states, sparse = bool(uses_ssm_state(config)), configs.is_deepseek_dsa(config.hf_config)
    mla = config.attention_arch == configs.AttentionArch.MLA
    unknown = _unknown_model(config.hf_config) or _unknown_format(setting, mla, states)
    unknown = unknown or _unknown_variant(config, setting, windows)
    own = _own_kind(config.hf_config)
    parts = {own or ("sparse MLA" if mla and sparse else "MLA" if mla else "MHA or GQA"): True}
    parts |= {"sliding windows": windows, "Mamba states": states}
    just_windows = windows and config.full_attention_layer_ids == []
    caches = not setting("disable_radix_cache")
    lazy = caches and setting("mamba_radix_cache_strategy") == "extra_buffer_lazy"
    return Pools(
        name=unknown or " with ".join(part for part, present in parts.items() if present),
        known=unknown is None,
        plain=unknown is None and not (own or windows or states or (mla and sparse)),
        paged=unknown is None and not (own or windows or states),
        transferable=not (unknown or own or just_windows) and windows + states + (mla and sparse) <= 1,
        windows=windows,
        only_windows=just_windows,
        replays_windows=windows and bool(setting("enable_decoder_swa_bounded_replay")),
        states=states,
        lazy_states=states and lazy,
        int8_states=states and bool(setting("enable_int8_mamba_checkpoint")),
        encoder_decoder=config.is_encoder_decoder,
        has_draft=setting("speculative_algorithm") is not None,
        caches_prefixes=caches,
    )


def only_windows(params: HasAllocator) -> bool:
    """Whether every layer has a sliding window.

    SGLang caches such a model's prefixes in a tree of another class, which knows nothing of shares.
    """
    return isinstance(params.token_to_kv_pool_allocator, PureSWATokenToKVPoolAllocator)


def _own_kind(hf_config: Any) -> str | None:
    if configs.is_deepseek_v4(hf_config):
        return "DeepSeek V4's compressed attention"
    return "MiniMax's sparse attention" if configs.is_minimax_sparse(hf_config) else None


def _unknown_variant(config: Any, setting: Settings, windows: bool) -> str | None:
    """Name the pool, if it is a variant of MiniMax M3's or DeepSeek V4's that `layouts` does not list."""
    if configs.uses_minimax_m3_nvfp4_native_stack(config.quantization):
        return "MiniMax's sparse attention in NVFP4 pages"
    if not configs.is_deepseek_v4(config.hf_config):
        return None
    variants = {
        "DeepSeek V4.1's ratios": not set(config.compress_ratios) <= compressed.RATIOS,
        "another kind of window": not windows or config.window_size < compressed.WINDOW,
        "--enable-encoder-swa-bounded-replay": setting("enable_encoder_swa_bounded_replay"),
        "--dsv4-attn-backend trtllm": setting("dsv4_attn_backend") == "trtllm",
        "SGLANG_OPT_USE_ONLINE_COMPRESS": envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get(),
    }
    return next((f"compressed attention with {name}" for name, used in variants.items() if used), None)


def _unknown_model(hf_config: Any) -> str | None:
    """Name the pool, if the model has one that `layouts` does not list."""
    if IS_1_0 and configs.is_ernie5_5(hf_config):
        return "ERNIE 5.5's compressed attention"
    if IS_1_0 and configs.is_unlimited_ocr_v2(hf_config):
        return "Unlimited-OCR v2's documents"
    if parse_qsa_profile(hf_config) is not None:
        return "Qwen's sparse attention"
    if configs.is_deepseek_dsa(hf_config) and configs.get_dsa_index_kpool(hf_config) != 1:
        return "sparse MLA with pooled indexer keys"
    return None


def _unknown_format(setting: Settings, mla: bool, states: bool) -> str | None:
    """Name the pool, if a flag adds buffers that `layouts` does not list."""
    dtype = setting("kv_cache_dtype")
    if dtype in _FP4 or (dtype == "mxfp8" and not mla):
        return f"{dtype} pages with block scales"
    if states and (setting("enable_linear_replayssm") or setting("enable_linear_replayssm_spec")):
        return "Mamba states with a replay buffer"
    return None
