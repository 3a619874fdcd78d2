"""Hybrid models keep a second pool beside the one that rows name: sliding windows, or Mamba states."""

from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.pages import Ledger, Scrubber
from kvguard.sglang.scheduler import pools
from kvguard.sglang.scheduler.allocator import AllocatorGuard
from kvguard.sglang.scheduler.hybrid.second_pool import SecondPool
from kvguard.sglang.scheduler.hybrid.state_slots import StateSlots
from kvguard.sglang.scheduler.hybrid.states import GuardedStates
from kvguard.sglang.scheduler.hybrid.windows import GuardedWindows

if TYPE_CHECKING:
    from kvguard.sglang.tree.radix_cache import GuardedRadixCache

COMPONENTS = {ComponentType.SWA: GuardedWindows, ComponentType.MAMBA: GuardedStates}
"""The tree's components where pages are checked. Scrubbing alone leaves SGLang's in place."""


def guard(cache: "GuardedRadixCache", ledger: Ledger | None, scrubber: Scrubber | None) -> SecondPool | None:
    """Scrub the second pool as the first is scrubbed. With a ledger, return what checks it."""
    allocator = cache.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    component: Any
    if ledger is None and scrubber is None:
        return None
    if pools.has_windows(allocator):
        inner = allocator.swa_attn_allocator
        slots: Any = AllocatorGuard(
            inner,
            ledger := ledger and ledger.beside(pools.num_pages(inner), inner.page_size),
            scrubber and scrubber.beside(pools.window_buffers(allocator) or ()),
            lambda tokens: cache.evict(EvictParams(swa_num_tokens=tokens)),
        )
        component = cache.components[ComponentType.SWA]
    elif type(pool) is HybridLinearKVPool:
        inner = cache.req_to_token_pool.mamba_allocator
        slots = StateSlots(
            inner,
            ledger := ledger and ledger.beside(inner.size + 1, 1),
            scrubber and scrubber.beside(pools.state_buffers(pool.mamba_pool) or ()),
            cache.allocator,
        )
        component = cache.components[ComponentType.MAMBA]
    else:
        return None
    if ledger is None:
        return None
    checker: SecondPool = component
    checker.attach(inner, slots, ledger)
    return checker
