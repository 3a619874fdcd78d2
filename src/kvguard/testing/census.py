"""Counting a pool's pages from SGLang's own structures, so that the ledger does not judge itself."""

from collections.abc import Iterable
from typing import Any

import torch


def census(tree_cache: Any, held_slots: Iterable[torch.Tensor] = ()) -> dict[str, int]:
    """See `Faults.pool`. `held_slots` are what running requests have beyond the tree."""
    allocator = tree_cache.token_to_kv_pool_allocator
    size, total = allocator.page_size, allocator.size // allocator.page_size + 1
    free = allocator.get_all_free_pages()
    cached = tree_cache.tree_core.all_values_flatten().long()[::size] // size
    used = torch.cat([cached, *(slots[::size].long() // size for slots in held_slots)])
    listed = torch.cat([free, used])
    inside = (listed > 0) & (listed < total)
    mentions = listed[inside].bincount(minlength=total)[1:]

    pool = allocator.get_kvcache()
    dirty = torch.zeros(total, dtype=torch.bool, device=free.device)
    for buffer in pool.kv_buffer if hasattr(pool, "kv_buffer") else [*pool.k_buffer, *pool.v_buffer]:
        dirty |= buffer[: total * size].view(torch.uint8).view(total, -1).any(1).bool()
    dirty[used[(used > 0) & (used < total)]] = False
    return {
        "free": len(free),
        "cached": len(cached),
        "twice": int((mentions > 1).sum() + (~inside).sum()),
        "lost": int((mentions == 0).sum()),
        "residue": int(dirty.sum()),
    }
