"""What the fused kernels do not serve. Each is refused by name: at the start, if it can be known then."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import triton
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

from kvguard.errors import UnguardedError
from kvguard.policy import Policy
from kvguard.sglang.pools import layouts
from kvguard_kernels.paged import check_support

# Arguments of SGLang's kernels that tune them, or repeat what we know, and never change a result.
_HINTS = frozenset(
    {
        *("has_mla", "page_size", "extend_seq_lens_cpu", "uneven_batch", "window_kv_offsets"),
        *("enable_lean", "lean_Mp", "lean_Lp", "lean_Op", "lean_locks", "stop_at_request_splits"),
    }
)


def check_runner(runner: Any) -> None:
    """Refuse a server in which any attention would bypass kvguard's kernels."""
    path = os.environ.get("KVGUARD_POLICY")
    if not path or not Policy.load(path).guard.check_pages:
        raise UnguardedError(
            "--attention-backend kvguard needs KVGUARD_POLICY, with `check_pages = true` under [guard]"
        )
    refuse(_server_features(runner))
    check_model(runner.model, runner.dtype, runner.kv_cache_dtype, torch.device(runner.device))


def check_model(
    model: torch.nn.Module, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
) -> None:
    for module in model.modules():
        refuse(_module_features(module))
        if isinstance(module, RadixAttention):
            try:
                check_support(dtype, kv_dtype, module.qk_head_dim, module.v_head_dim, device)
            except ValueError as error:
                raise UnguardedError(f"--attention-backend kvguard: {error}") from None


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse a kernel argument that is set and that we would ignore, such as one that a later SGLang adds."""
    refuse(name for name, value in options.items() if name not in _HINTS and _is_set(name, value))


def refuse(features: Iterable[str]) -> None:
    if named := ", ".join(features):
        raise UnguardedError(
            f"--attention-backend kvguard does not support {named}. "
            "With another attention backend, the gate still checks pages once a step"
        )


def _is_set(name: str, value: Any) -> bool:
    return value is not None and value is not False and not (name == "xai_temperature_len" and value <= 0)


def _server_features(runner: Any) -> Iterator[str]:
    interpreted = triton.knobs.runtime.interpret
    if torch.version.hip or runner.device not in ("cuda", "cpu"):
        yield "accelerators other than NVIDIA's"
    if runner.device == "cpu" and not interpreted:
        yield "the CPU without TRITON_INTERPRET=1"
    if interpreted and runner.dtype == torch.bfloat16:
        yield "bfloat16 in Triton's interpreter, which gets it wrong"
    if not layouts.is_plain(runner.token_to_kv_pool_allocator):
        yield f"a KV pool other than plain MHA or MLA ({type(runner.token_to_kv_pool).__name__})"
    if runner.model_config.is_encoder_decoder:
        yield "cross attention"
    if get_exec().deterministic.enable_deterministic_inference:
        yield "--enable-deterministic-inference"
    if get_exec().dllm.dllm_algorithm is not None:
        yield "--dllm-algorithm"
    if get_spec().speculative_algorithm is not None:
        yield "--speculative-algorithm"
    if get_parallel().attn_dcp_size > 1:
        yield "decode context parallelism"


def _module_features(module: torch.nn.Module) -> Iterator[str]:
    if getattr(module, "sinks", None) is not None:
        yield "attention sinks"
    if getattr(module, "is_kv_shared_layer", False):
        yield "layers that share another's KV"
    if not isinstance(module, RadixAttention):
        return
    if module.is_cross_attention:
        yield "cross attention"
    if module.attn_type != AttentionType.DECODER:
        yield f"{module.attn_type.value} attention"
    if module.logit_capping_method != "tanh":
        yield f"{module.logit_capping_method} logit capping"
    if (module.xai_temperature_len or 0) > 0:
        yield "xai_temperature_len"
