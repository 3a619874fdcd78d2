"""The injector's faults and census for the copies of a hybrid model's second pool."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.sglang.versions import window_demand
from kvguard.testing.faults import Fault

AT_LOAD = ("foreign_second_host_page", "second_host_page_freed", "second_loaded_into_use", "second_pool_full")
AT_BACKUP = "foreign_second_source"
AT_ARRIVAL = ("evicted", "second_evicted")
KINDS = (*AT_LOAD, AT_BACKUP)


def evict(fault: Fault, cache: Any) -> None:
    if fault.kind == "evicted":
        demand = {"num_tokens": cache.evictable_size()}
    elif cache.supports_mamba():
        demand = {"mamba_num": cache.mamba_evictable_size()}
    else:
        windows = cache.tree_core.component_evictable_size(ComponentType.SWA)
        demand = window_demand(cache.token_to_kv_pool_allocator, windows)
    cache.evict(EvictParams(**demand))


def delay_copies(cache: Any, seconds: float) -> None:
    count, end = cache._count_ready_acks, time.monotonic() + seconds
    cache._count_ready_acks = lambda acks: (
        0 if acks is cache.cache_controller.ack_write_queue and time.monotonic() < end else count(acks)
    )


def strike_load(fault: Fault, cache: Any, node_id: int) -> int:
    """Strike as the node is about to be loaded back. Return the page."""
    component, name, size = _second(cache)
    own = cache.tree_core.node_by_id(node_id).component_data[component].host_value
    entry = cache.host_pool_group.get_entry(name)
    if fault.kind == "second_host_page_freed":
        cache.host_pool_group.free(own[:size].clone(), pool=name)
    elif fault.kind == "foreign_second_host_page":
        own[-size:] = _slots_of(cache, fault.other, "host_value")[-size:]
    elif fault.kind == "second_pool_full":
        _refuse_twice(entry)
    else:
        page = int(_slots_of(cache, fault.other, "value")[-1]) // size
        _hand_out_once(entry, page, size)
        return page
    return int(own[-1]) // size


def strike_backup(fault: Fault, cache: Any, node_id: int) -> int | None:
    """Strike as the node is about to be copied to the host, if it is the victim's. Return the page."""
    component, _, size = _second(cache)
    node = cache.tree_core.node_by_id(node_id)
    own = node.component_data[component].value
    if own is None or not _belongs_to(node, fault.victim):
        return None
    own[-size:] = _slots_of(cache, fault.other, "value")[-size:]
    return int(own[-1]) // size


def second_census(cache: Any) -> dict[str, int]:
    """See `Faults.pool`. The host's scrubs must be done."""
    if len(cache.components) == 1:
        return {}
    component, name, size = _second(cache)
    pool = cache.host_pool_group.get_pool(name)
    values = [node.component_data[component].host_value for node in cache.tree_core._collect_all_nodes()]
    cached = {slot for value in values if value is not None for slot in value[::size].tolist()}
    others = [slot for slot in range(0, pool.size, size) if slot not in cached]
    return {
        "second_host_cached": len(cached),
        "second_host_lost": len(others) - pool.available_size() // size,
        "second_host_residue": sum(bool(pool.get_data_page(slot).view(torch.uint8).any()) for slot in others),
    }


def _second(cache: Any) -> tuple[Any, Any, int]:
    """Return the second pool's component, its name among the host pools, and its page size."""
    if cache.supports_mamba():
        return ComponentType.MAMBA, PoolName.MAMBA, 1
    return ComponentType.SWA, PoolName.SWA, cache.page_size


def _belongs_to(node: Any, prompt: Sequence[int]) -> bool:
    tokens: list[int] = []
    while node.parent is not None:
        tokens[:0], node = node.key.token_ids, node.parent
    return bool(tokens) and tokens[: len(prompt)] == list(prompt[: len(tokens)])


def _slots_of(cache: Any, prompt: Sequence[int], tier: str) -> torch.Tensor:
    """Return the second pool's slots of this prompt's last node that has any."""
    for node in reversed(cache.tree_core._collect_all_nodes()):
        slots: torch.Tensor | None = getattr(node.component_data[_second(cache)[0]], tier)
        if slots is not None and _belongs_to(node, prompt):
            return slots
    raise ValueError(f"`other` has no {tier} in the second pool")


def _hand_out_once(entry: Any, page: int, size: int) -> None:
    alloc = entry.device_alloc_fn

    def wrong(count: int) -> torch.Tensor | None:
        slots: torch.Tensor | None = alloc(count)
        if slots is not None:
            entry.device_alloc_fn, slots = alloc, slots.clone()
            slots[-size:] = torch.arange(page * size, (page + 1) * size)
        return slots

    entry.device_alloc_fn = wrong


def _refuse_twice(entry: Any) -> None:
    """A load asks again after it has evicted."""
    alloc, answers = entry.device_alloc_fn, [None, None]
    entry.device_alloc_fn = lambda count: answers.pop() if answers else alloc(count)
