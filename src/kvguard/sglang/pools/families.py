"""The checks that need the loaded model: whether its pools can be guarded, and what the policy gives up."""

from collections.abc import Iterator
from typing import Any, Protocol

from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator

from kvguard.errors import UnguardedError
from kvguard.policy import Policy
from kvguard.sglang import versions
from kvguard.sglang.flags import features
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import HasAllocator, ModelConfig


class _CacheParams(HasAllocator, Protocol):
    req_to_token_pool: Any
    # These two are read on SGLang 0.5 only.
    decoder_swa_bounded_replay: bool
    swa_gates_prefix_match: bool


class _Context(Protocol):
    """What SGLang hands to a radix cache's factory."""

    params: _CacheParams
    server_args: object
    model_config: ModelConfig
    is_hybrid_swa: bool
    is_hybrid_ssm: bool
    disable_radix_cache: bool
    enable_hierarchical_cache: bool


def check_model(ctx: _Context, policy: Policy) -> list[str]:
    """Raise UnguardedError, or return a sentence for each thing that is given up."""
    allocator = ctx.params.token_to_kv_pool_allocator
    setting = features.settings_of(ctx.server_args)
    pool = f"{type(allocator.get_kvcache()).__name__} with {type(allocator).__name__}"
    if refused := "; and ".join(_refusals(ctx, policy, setting)):
        raise UnguardedError(f"on this model ({pool}) kvguard refuses {refused}")
    if policy.guard.check_pages and (obstacle := _obstacle(ctx, setting)):
        remedy = "With `check_pages = false` under [guard] it still keeps namespaces apart"
        if ctx.is_hybrid_swa:
            remedy += "; with --disable-hybrid-swa-memory all layers share one pool"
        raise UnguardedError(f"kvguard cannot tag the pages of {obstacle} ({pool}). {remedy}")
    given_up = []
    if not policy.guard.check_pages:
        given_up.append("check_pages is off: a bookkeeping fault can hand one tenant another's KV unnoticed")
    if not policy.guard.scrub:
        given_up.append("scrub is off: a freed page keeps its bytes until it is overwritten")
    elif layouts.page_buffers(allocator) is None:
        given_up.append(f"{pool} cannot be scrubbed: a freed page keeps its bytes until it is overwritten")
    if only_windows(ctx.params) and not ctx.disable_radix_cache:
        given_up.append("every layer has a sliding window, so no prefix is cached")
    return given_up


def only_windows(params: HasAllocator) -> bool:
    """Whether every layer has a sliding window.

    SGLang caches such a model's prefixes in a tree of another class, which knows nothing of shares.
    """
    return isinstance(params.token_to_kv_pool_allocator, PureSWATokenToKVPoolAllocator)


def _refusals(ctx: _Context, policy: Policy, setting: features.Settings) -> Iterator[str]:
    """What is refused even with `check_pages = false`."""
    allocator = ctx.params.token_to_kv_pool_allocator
    hybrid = ctx.is_hybrid_swa or ctx.is_hybrid_ssm
    speculates = setting("speculative_algorithm") is not None
    if policy.public_prefixes and (ctx.disable_radix_cache or hybrid or speculates):
        yield "public_prefixes, which need the radix cache, one KV pool and no speculative decoding"
    if policy.guard.check_bytes and hybrid:
        yield "`check_bytes = true` under [guard], which covers neither sliding-window pools nor Mamba states"
    if speculates and (hybrid or not layouts.draft_pools(allocator)):
        yield "--speculative-algorithm, which needs a target and a draft with one KV pool each"
    if hybrid and (setting("attn_dp_size") or 1) > 1:
        yield "attention data parallelism, whose padding rows have not been tested with a second pool"
    moves_kv = ctx.enable_hierarchical_cache or setting("disaggregation_mode") not in (None, "null")
    if moves_kv and not layouts.is_plain(allocator):
        yield "HiCache and disaggregation, which it guards only for plain MHA and MLA pools"
    backends = {setting(f"{phase}attention_backend") for phase in ("", "prefill_", "decode_")}
    if ctx.is_hybrid_swa and not only_windows(ctx.params) and "torch_native" in backends:
        yield (
            "--attention-backend torch_native, which reads the sliding-window pool at the other pool's "
            "slots, and so reads other requests' KV. Pass --disable-hybrid-swa-memory or another backend"
        )


def _obstacle(ctx: _Context, setting: features.Settings) -> str | None:
    """Name what keeps the gate from seeing all that a step reads."""
    params = ctx.params
    if layouts.page_buffers(params.token_to_kv_pool_allocator) is None:
        return "this model's KV pool"
    if ctx.model_config.is_encoder_decoder:
        return "an encoder-decoder model"
    if only_windows(params):
        return "a model whose layers all have a sliding window"
    if ctx.is_hybrid_swa and ctx.is_hybrid_ssm:
        return "a model with both sliding windows and Mamba states"
    if (ctx.is_hybrid_swa or ctx.is_hybrid_ssm) and versions.IS_1_0:
        return f"a hybrid model on SGLang {versions.VERSION}"
    if ctx.is_hybrid_swa and (params.decoder_swa_bounded_replay or not params.swa_gates_prefix_match):
        return "a model that computes evicted windows again"
    if ctx.is_hybrid_ssm and params.req_to_token_pool.enable_mamba_extra_buffer_lazy:
        return "Mamba states under --mamba-radix-cache-strategy extra_buffer_lazy"
    if ctx.is_hybrid_ssm and params.req_to_token_pool.mamba_ckpt_pool is not None:
        return "Mamba checkpoints in INT8"
    return None
