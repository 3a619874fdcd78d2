"""Stand-ins for the CUDA kernels behind MLA, EAGLE, Mamba and AWQ: SGLang's own Triton and torch versions."""

import contextlib
from typing import Any

import torch
from sglang.kernels.ops.mamba import causal_conv1d_triton
from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_decomposition
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.hardware_backend.gpu.quantization import awq_kernels
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.models.deepseek_common import attention_backend_handler as mla
from triton.runtime import Autotuner

from kvguard.sglang.versions import IS_1_0


def install() -> None:
    # MLA can attend in compressed or in expanded heads. The `torch_native` backend reads only the pool, which
    # holds the compressed ones.
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
    awq_kernels.awq_dequantize = awq_dequantize_decomposition
    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = causal_conv1d_triton.causal_conv1d_fn
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = causal_conv1d_triton.causal_conv1d_update
    if IS_1_0:  # which chooses among backends by the device, and has none for a CPU
        causal_conv1d_triton.CausalConv1dOp.forward_native = (
            causal_conv1d_triton.CausalConv1dOp.forward_triton
        )
    vars(torch.cpu).setdefault("device", contextlib.nullcontext)  # Mamba's launchers select their device
    Autotuner._bench = lambda *_, **__: [0.0]  # timing needs a GPU, so the first configuration wins
    # SGLang uses its Triton kernels for draft trees only on Intel's GPUs, so pretend to be one. Nothing else
    # in that module depends on this flag.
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
