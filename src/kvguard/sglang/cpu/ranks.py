"""What attention data parallelism and expert parallelism need on a CPU."""

from typing import Any, cast

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.speculative import eagle_info

from kvguard.sglang.hooks import Hook

_all_experts = fused_moe_native.moe_forward_native
_gather = parallel_state.all_gather_single


def install() -> None:
    parallel_state._is_cpu = True  # so that tensors are gathered and scattered over Gloo
    parallel_state.all_gather_single = _gather_flat
    parallel_state.reg_all_to_all_single = _all_to_all
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    forward_batch_info._is_cpu = True  # so that no memory is pinned
    AttentionBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # the length of a padding row
    # Without graphs, the Triton backend reads this of an idle replica's batch, which lacks it.
    eagle_info.EagleVerifyInput.kv_indptr = None
    fused_moe_native.moe_forward_native = _local_experts


def _init_forward_metadata(original: Hook, backend: Any, batch: Any) -> None:
    """Without graphs, the Triton backend would read the mask of padding rows beyond that mask's end."""
    original(backend, batch)
    metadata = backend.forward_metadata
    if (
        metadata.custom_mask is not None
        and (missing := metadata.mask_indptr[-1] - len(metadata.custom_mask)) > 0
    ):
        metadata.custom_mask = torch.cat([metadata.custom_mask, metadata.custom_mask.new_ones(int(missing))])


def _gather_flat(output: torch.Tensor, part: torch.Tensor, **kwargs: Any) -> Any:
    """NCCL can stack the parts along a new dimension. Gloo can only join them."""
    return _gather(output.view(-1), part.reshape(-1), **kwargs)


def _all_to_all(output: torch.Tensor, parts: torch.Tensor, group_name: str) -> None:
    """SGLang registers this operator for GPUs alone."""
    parallel_state._groups[group_name]()._all_to_all_single(output, parts)


def _local_experts(layer: Any, x: torch.Tensor, chosen: Any, config: object) -> torch.Tensor:
    """An expert of another rank has the id -1, which SGLang's torch version takes for an index."""
    if layer.moe_ep_size == 1:
        return cast(torch.Tensor, _all_experts(layer, x, chosen, config))
    # Such a choice goes to expert 0 with no weight. Each gets its own row, since a row's experts must differ.
    local, count = chosen.topk_ids >= 0, chosen.topk_ids.shape[1]
    ids, weights = ((values * local).reshape(-1, 1) for values in (chosen.topk_ids, chosen.topk_weights))
    singles = chosen._replace(topk_ids=ids, topk_weights=weights)
    outputs: torch.Tensor = _all_experts(layer, x.repeat_interleave(count, 0), singles, config)
    return outputs.view(len(x), count, -1).sum(1)


_TRITON = "sglang.srt.layers.attention.triton_backend.TritonAttnBackend"
HOOKS: dict[str, Hook] = {f"{_TRITON}.init_forward_metadata": _init_forward_metadata}
