"""Every buffer of MiniMax M3's and DeepSeek V4's pools, found without kvguard's layouts."""

from collections.abc import Iterator
from typing import Any, Literal

import torch

Index = Literal["page", "window page", "row"]


def has_parts(pool: Any) -> bool:
    return hasattr(pool, "main_pool") or hasattr(pool, "compress_state_pools")


def parts(allocator: Any, *drafts: Any) -> Iterator[tuple[Index, torch.Tensor]]:
    """Yield each buffer, shaped [pages, ...], with what its first dimension counts."""
    size = allocator.page_size
    pages = allocator.size_full // size + 1
    for pool in (allocator.get_kvcache(), *drafts):
        if hasattr(pool, "main_pool"):
            for part in filter(None, (pool.main_pool, pool.index_kv_pool, pool.index_k_pool)):
                for buffer in (*part.k_buffer, *getattr(part, "v_buffer", ())):
                    yield "page", buffer.view(pages, -1)
            continue
        window_pages = allocator.size_swa // size + 1
        for number, ratio in enumerate(pool.compression_ratios):
            yield "window page", pool.get_swa_raw_buffer(number)
            if ratio:
                yield "page", pool.get_extra_key_buffer(number)[:pages]
                index: Index = "window page" if ratio == 4 else "row"
                count = window_pages if ratio == 4 else pool.num_req_slots
                yield index, _rings(pool.get_attention_compress_states(number), count)
            if ratio == 4:
                yield "page", pool.get_index_k_with_scale_buffer(number)[:pages]
                yield "window page", _rings(pool.get_indexer_compress_states(number), window_pages)


def wipe(allocator: Any, number: int, row: int, slots: torch.Tensor) -> None:
    """Zero what a request has in one of the `parts`."""
    index, buffer = list(parts(allocator))[number]
    if index == "window page":
        slots = allocator.full_to_swa_index_mapping[slots]
    buffer.view(torch.uint8)[row if index == "row" else slots // allocator.page_size] = 0


def _rings(states: Any, count: int) -> torch.Tensor:
    rings: torch.Tensor = states.kv_score_buffer.kv_score[: count * states.ring_size].view(count, -1)
    return rings
