"""Which of SGLang's KV pools kvguard can tag and scrub, and where their pages are."""

from typing import Any

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from kvguard.pages import Ledger


def page_buffers(allocator: Any) -> list[torch.Tensor] | None:
    """Return every buffer that holds a page's bytes, shaped [pages, ...], or None for an unknown pool.

    Types are matched exactly: a subclass may keep state that these buffers leave out.
    """
    if type(allocator) not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator):
        return None
    pool = allocator.get_kvcache()
    if type(pool) is MHATokenToKVPool and not pool.is_quantized_kv_cache:
        buffers = [*pool.k_buffer, *pool.v_buffer]
    elif type(pool) is MLATokenToKVPool:
        buffers = pool.kv_buffer
    else:
        return None
    pages, page_size = num_pages(allocator), allocator.page_size
    # Three dimensions are slots, heads and width; the other layouts begin with pages.
    return [b[: pages * page_size].view(pages, -1) if b.dim() == 3 else b[:pages] for b in buffers]


def num_pages(allocator: Any) -> int:
    """Count the pool's pages, page 0 included."""
    return int(allocator.size // allocator.page_size + 1)


def new_ledger(allocator: Any, req_to_token_pool: Any) -> Ledger:
    rows = req_to_token_pool.req_to_token
    return Ledger(num_pages(allocator), len(rows), allocator.page_size, rows.device)


def ledger_of(model_runner: Any) -> Ledger:
    """Made on first use: attention backends need it before graphs are captured, the radix cache after."""
    allocator = model_runner.token_to_kv_pool_allocator
    if not hasattr(allocator, "kvguard_ledger"):
        allocator.kvguard_ledger = new_ledger(allocator, model_runner.req_to_token_pool)
    ledger: Ledger = allocator.kvguard_ledger
    return ledger
