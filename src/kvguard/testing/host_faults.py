"""The injector's faults and census for HiCache's host tier."""

from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.sglang.runtime import runtime_of
from kvguard.testing.tier_faults import second_census

KINDS = ("loaded_into_use", "foreign_host_page", "host_page_freed", "host_index_lost")


def strike(kind: str, tree_cache: Any, node_id: int, other_slots: torch.Tensor | None) -> int:
    """Strike as the host node `node_id` is about to be loaded back. Return the page."""
    size: int = tree_cache.page_size
    own = tree_cache.tree_core.node_by_id(node_id).component_data[FULL].host_value
    if kind == "host_page_freed":
        page = int(own[0]) // size
        tree_cache.host_pool_group.free(own[:size].clone())
        return page
    if kind == "host_index_lost":
        indexer = tree_cache.host_pool_group.get_pool(PoolName.INDEXER)
        indexer.set_from_flat_data_page(int(own[0]), indexer.get_dummy_flat_data_page())
        return int(own[0]) // size
    if other_slots is None:
        raise ValueError(f"{kind} needs `other`")
    if kind == "loaded_into_use":
        outer, page = tree_cache.token_to_kv_pool_allocator, int(other_slots[0]) // size
        allocator = getattr(outer, "full_attn_allocator", outer)
        allocator.free_pages = torch.cat([allocator.free_pages.new_tensor([page]), allocator.free_pages[1:]])
        return page
    for data in _node_data(tree_cache):
        if data.value is not None and data.host_value is not None and data.value[0] == other_slots[0]:
            own[:size] = data.host_value[:size]
            return int(own[0]) // size
    raise ValueError("`other` is not on both the device and the host")


def host_census(tree_cache: Any) -> dict[str, int]:
    """See `Faults.pool`."""
    pool = tree_cache.host_pool_group.anchor_entry.host_pool
    runtime_of(tree_cache).wait_for_scrubs()
    size = pool.page_size
    values = [data.host_value for data in _node_data(tree_cache) if data.host_value is not None]
    cached = {slot for value in values for slot in value[::size].tolist()}
    others = [slot for slot in range(0, pool.size, size) if slot not in cached]
    entries = tree_cache.host_pool_group.entries
    pools = [entry.host_pool for entry in entries if entry.name not in (PoolName.SWA, PoolName.MAMBA)]
    return second_census(tree_cache) | {
        "host_cached": len(cached),
        "host_lost": len(others) - pool.available_size() // size,
        "host_residue": sum(
            bool(p.get_data_page(slot).view(torch.uint8).any()) for slot in others for p in pools
        ),
    }


def _node_data(tree_cache: Any) -> list[Any]:
    return [node.component_data[FULL] for node in tree_cache.tree_core._collect_all_nodes()[1:]]
