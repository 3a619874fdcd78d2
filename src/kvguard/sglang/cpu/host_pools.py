"""What SGLang's host KV pools need where the device is a CPU: no pinning, and a copy without CUDA."""

from collections.abc import Sequence

import torch
from sglang.srt.mem_cache.pool_host import base, dsa, mha, mla


def install() -> None:
    # Pinning needs a CUDA runtime. The pools' builders ask for it with no flag to say otherwise.
    base.HostKVCache.pin_memory = property(lambda _: False, lambda _, __: None)
    # SGLang leaves 10 GiB free beside a host pool, which is more than a small machine has.
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30
    mha.transfer_kv_direct = mla.transfer_kv_direct = dsa.transfer_kv_direct = _transfer_kv_direct


def _transfer_kv_direct(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination.view(torch.uint8)[dst_indices] = source.view(torch.uint8)[src_indices]
