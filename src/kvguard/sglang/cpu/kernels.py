"""Stand-ins for the CUDA kernels behind EAGLE, Mamba and AWQ: SGLang's own Triton and torch versions."""

from typing import Any

import torch
from sglang.kernels.ops.mamba import causal_conv1d_triton
from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_decomposition
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.hardware_backend.gpu.quantization import awq_kernels
from sglang.srt.layers.attention.mamba import mamba


def install() -> None:
    awq_kernels.awq_dequantize = awq_dequantize_decomposition
    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = causal_conv1d_triton.causal_conv1d_fn
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = causal_conv1d_triton.causal_conv1d_update
    # SGLang takes its Triton tree kernels only on Intel's GPUs, and this module asks nothing else of one.
    spec_tree._is_xpu = True


def cache_locs(
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    draft_token_num: int,
    **_: Any,
) -> torch.Tensor:
    """Return the slots that each row names for its draft tokens."""
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()
