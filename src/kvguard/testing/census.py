"""Counting a pool's pages from SGLang's own structures, so that the count is independent of the ledger."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.testing.buffers import has_parts, parts


def census(
    tree_cache: Any,
    held_slots: Iterable[torch.Tensor] = (),
    draft_pools: Iterable[Any] = (),
    pads: bool = False,
) -> dict[str, int]:
    """See `Faults.pool`. `held_slots` are what running requests have beyond the tree.

    A hybrid model's second pool adds to `twice`, `lost` and `residue`, and needs an idle server. If the
    server `pads` its batches, the padding rows write to page 0, so that is no residue.
    """
    outer = tree_cache.token_to_kv_pool_allocator
    allocator = getattr(outer, "full_attn_allocator", outer)
    size, pool = allocator.page_size, allocator.get_kvcache()
    cached = tree_cache.tree_core.all_values_flatten().long()[::size] // size
    used = torch.cat([cached, *(slots[::size].long() // size for slots in held_slots)])
    free = allocator.get_all_free_pages()
    full = [getattr(one, "full_kv_pool", one) for one in (pool, *draft_pools)]
    own = defaultdict(list)
    for index, buffer in parts(outer, *draft_pools) if has_parts(outer.get_kvcache()) else ():
        own[index].append(buffer)
    pages = own["page"] or _pages(allocator, *full)
    counts = [_count(free, used, pages, pads)]
    if own["row"]:
        counts.append(
            _count(free.new_tensor(tree_cache.req_to_token_pool.free_slots), free[:0], own["row"], pads)
        )
    if (windows := getattr(outer, "swa_attn_allocator", allocator)) is not allocator:
        mapped = outer.full_to_swa_index_mapping[_slots(tree_cache, ComponentType.SWA, ComponentType.FULL)]
        pages = own["window page"] or _pages(windows, windows.get_kvcache())
        counts.append(_count(windows.get_all_free_pages(), mapped[::size] // size, pages, pads))
    if hasattr(pool, "mamba_pool"):
        state, slots = (
            pool.mamba_pool.mamba_cache,
            _slots(tree_cache, ComponentType.MAMBA, ComponentType.MAMBA),
        )
        pages = [layer.flatten(1) for layers in (*state.conv, state.temporal) for layer in layers]
        counts.append(_count(tree_cache.req_to_token_pool.mamba_allocator.free_slots, slots, pages, pads))
        drafts = [value for name, value in vars(state).items() if name.startswith("intermediate_")]
        stacks = [s for value in drafts for s in (value if isinstance(value, list) else [value])]
        counts.append((0, 0, sum(bool(stack.any()) for stack in stacks if stack is not None and not pads)))
    twice, lost, residue = map(sum, zip(*counts, strict=True))
    found = {"free": len(free), "cached": len(cached), "twice": twice, "lost": lost, "residue": residue}
    if windows is not allocator:
        data = (node.component_data[ComponentType.SWA] for node in _below(tree_cache.tree_core.root_node))
        found["locked_windows"] = sum(
            len(one.value) for one in data if one.lock_ref and one.value is not None
        )
    return found


def _count(
    free: torch.Tensor, used: torch.Tensor, buffers: list[torch.Tensor], pads: bool
) -> tuple[int, int, int]:
    total = len(buffers[0])
    listed = torch.cat([free, used])
    inside = (listed > 0) & (listed < total)
    mentions = listed[inside].bincount(minlength=total)[1:]
    dirty = torch.zeros(total, dtype=torch.bool, device=free.device)
    for buffer in filter(torch.numel, buffers):
        dirty |= buffer.view(torch.uint8).any(1).bool()
    dirty[used[(used > 0) & (used < total)]] = False
    dirty[0] &= not pads
    return int((mentions > 1).sum() + (~inside).sum()), int((mentions == 0).sum()), int(dirty.sum())


def _pages(allocator: Any, *pools: Any) -> list[torch.Tensor]:
    size, total = pools[0].page_size, allocator.size // allocator.page_size + 1
    buffers = []
    for pool in pools:
        by_slot = pool.kv_buffer if hasattr(pool, "kv_buffer") else [*pool.k_buffer, *pool.v_buffer]
        buffers += [buffer[: total * size].view(total, -1) for buffer in by_slot]
        buffers += [buffer[:total] for buffer in getattr(pool, "index_k_with_scale_buffer", ())]
    return buffers


def _slots(tree_cache: Any, having: Any, of: Any) -> torch.Tensor:
    """Gather the slots of the component `of`, from the nodes that have the component `having`."""
    root = tree_cache.tree_core.root_node
    data = [node.component_data for node in _below(root) if node.component_data[having].value is not None]
    none = tree_cache.req_to_token_pool.req_to_token.new_zeros(0, dtype=torch.int64)
    return torch.cat([none, *(components[of].value for components in data)])


def _below(node: Any) -> Iterator[Any]:
    for child in node.children.values():
        yield child
        yield from _below(child)
