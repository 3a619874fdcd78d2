"""Where DeepSeek V4 keeps what it knows of a request.

It has no KV for each token at the rows' slots. Entries that each stand for 4 or 128 tokens lie there, at
`slot // ratio`, so page n of each such buffer is page n of the full pool. A compressor keeps its inputs in a
ring until it has enough for an entry.
"""

from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4SingleKVPool, DeepSeekV4TokenToKVPool

RATIOS = {0, 4, 128}
"""V4.1 also has 1 and 2, with an indexer of another layout and a history of token ids for each request."""
WINDOW = 128
"""How far back SGLang's backend reads, whatever the model's configuration says."""


class Layout(NamedTuple):
    """Each buffer is shaped [pages, ...]."""

    entries: list[torch.Tensor]
    """By full page: both ratios' entries, and the indexer's keys."""
    windows: list[torch.Tensor]
    """By window page: every layer's KV, a draft's too, and the rings of ratio 4."""
    rings: list[torch.Tensor]
    """By row: the rings of ratio 128."""


def is_compressed(allocator: Any) -> bool:
    pool = allocator.get_kvcache()
    return type(allocator) is SWATokenToKVPoolAllocator and type(pool) is DeepSeekV4TokenToKVPool


def layout(allocator: Any, drafts: list[Any]) -> Layout | None:
    """Return None if the model or a draft keeps anything elsewhere."""
    size, found = allocator.page_size, Layout([], [], [])
    pages, window_pages = allocator.size_full // size + 1, allocator.size_swa // size + 1
    for pool in (allocator.get_kvcache(), *drafts):
        if not _is_known(pool) or pool.full_to_swa_index_mapping is not allocator.full_to_swa_index_mapping:
            return None
        for part in pool.kv_pools.values():
            found.entries.extend(buffer[:pages] for buffer in part.kv_buffer)
        for part in pool.index_pools.values():
            found.entries.extend(buffer[:pages] for buffer in part.contiguous_page_row_buffers())
        parts = size // pool.swa_kv_pool.page_size  # some kernels want a page in several parts
        found.windows.extend(_paged(buffer, window_pages, parts) for buffer in pool.swa_kv_pool.kv_buffer)
        for state in _states(pool):
            # The entry after the last ring stands for "no state". It is not zero, and is left out.
            into, count = (
                (found.rings, pool.num_req_slots) if state.request_scoped else (found.windows, window_pages)
            )
            into.append(_paged(state.kv_score_buffer.kv_score, count, state.ring_size))
    return found if found.entries else None


def _is_known(pool: Any) -> bool:
    return (
        type(pool) is DeepSeekV4TokenToKVPool
        and set(pool.compression_ratios) <= RATIOS
        and pool.sliding_window >= WINDOW
        and pool.swa_req_ring_size is None
        and all(type(part) is DeepSeekV4SingleKVPool for part in (pool.swa_kv_pool, *pool.kv_pools.values()))
        and not any(state.online for state in _states(pool))
    )


def _states(pool: Any) -> list[Any]:
    return list(filter(None, (*pool.compress_state_pools, *pool.indexer_compress_state_pools)))


def _paged(buffer: torch.Tensor, pages: int, length: int) -> torch.Tensor:
    return buffer[: pages * length].view(pages, length * buffer.shape[1])
