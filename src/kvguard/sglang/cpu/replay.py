"""On a GPU, SGLang 1.0 keeps each draft token's update to a Gated DeltaNet state, and replays the accepted.

These hooks make it do the same on a CPU, so that tests meet the buffers that a GPU would have.
"""

from typing import Any

from sglang.srt.runtime_context import get_spec

from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import IS_1_0


def _is_enabled(original: Hook, configurator: Any) -> bool:
    return configurator.hybrid_gdn_config is not None and get_spec().speculative_eagle_topk == 1


def _without_assembly(original: Hook, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs, use_ptx=False)


_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator"
_BACKEND = "sglang.srt.layers.attention.hybrid_linear_attn_backend"
HOOKS: dict[str, Hook] = (
    {
        f"{_CONFIGURATOR}._linear_lossless_verify_enabled": _is_enabled,
        f"{_BACKEND}._reconstruct_ssm_from_tuples": _without_assembly,
    }
    if IS_1_0
    else {}
)
