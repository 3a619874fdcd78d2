"""What SGLang's host KV pools need where the device is a CPU: no pinning, and a copy without CUDA."""

from collections.abc import Sequence

import torch
from sglang.srt.mem_cache.pool_host import base, dsa, mamba, mha, mla


def install() -> None:
    # Pinning needs a CUDA runtime. The pools' builders ask for it with no flag to say otherwise.
    base.HostKVCache.pin_memory = property(lambda _: False, lambda _, __: None)
    # SGLang leaves 10 GiB free beside a host pool, which is more than a small machine has.
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30
    mha.transfer_kv_direct = mla.transfer_kv_direct = dsa.transfer_kv_direct = _transfer_kv_direct
    # For the layout `page_first_direct`, which SGLang chooses with Mooncake's store, and Mamba states need.
    mamba.transfer_kv_all_layer_direct_lf_pf = _store_pages
    mamba.transfer_kv_per_layer_direct_pf_lf = _load_layer
    mha.transfer_kv_all_layer_direct_lf_pf = mla.transfer_kv_all_layer_direct_lf_pf = _store_pages
    mha.transfer_kv_per_layer_direct_pf_lf = mla.transfer_kv_per_layer_direct_pf_lf = _load_layer


def _transfer_kv_direct(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination.view(torch.uint8)[dst_indices] = source.view(torch.uint8)[src_indices]


def _store_pages(
    src_ptrs: Sequence[torch.Tensor],
    dst_ptrs: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    """A host buffer is [pages, layers, slots, ...]. The device's are listed by host buffer, then by layer."""
    for place, source in enumerate(src_ptrs):
        buffer, layer = divmod(place, len(src_ptrs) // len(dst_ptrs))
        host = dst_ptrs[buffer].view(torch.uint8)
        host[dst_indices // page_size, layer, dst_indices % page_size] = source.view(torch.uint8)[src_indices]


def _load_layer(
    src_ptrs: Sequence[torch.Tensor],
    dst_ptrs: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    for host, destination in zip(src_ptrs, dst_ptrs, strict=True):
        rows = host.view(torch.uint8)[src_indices // page_size, layer_id, src_indices % page_size]
        destination.view(torch.uint8)[dst_indices] = rows
