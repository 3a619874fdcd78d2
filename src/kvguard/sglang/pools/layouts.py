"""Which of SGLang's KV pools kvguard can tag and scrub, and where their pages are.

Types are matched exactly: a subclass may keep state that these buffers leave out.
"""

from typing import Any, Protocol, cast

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import PureSWATokenToKVPoolAllocator, SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MambaPool,
    MHATokenToKOnlyPool,
    MHATokenToKVPool,
    MiniMaxSparseKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvguard.pages import Ledger
from kvguard.sglang.pools import compressed
from kvguard.sglang.protocols import Allocator, HasAllocator

Buffers = list[torch.Tensor]
"""Each is shaped [pages, ...]."""

_PAGED = (MHATokenToKVPool, MLATokenToKVPool, DSATokenToKVPool)
_DRAFT_STATES = ("intermediate_ssm", "intermediate_ssm_u", "intermediate_ssm_k", "intermediate_ssm_g")
"""A state for each draft token, or in SGLang 1.0 the three factors of each token's update to the state."""
_STATES = ("conv", "temporal", "intermediate_conv_window", *_DRAFT_STATES)


class _WindowAllocator(Allocator, Protocol):
    """The allocator of a model with sliding windows, which wraps one allocator for each pool."""

    full_attn_allocator: Allocator
    swa_attn_allocator: Allocator


class _Rows(Protocol):
    req_to_token: torch.Tensor


class _ModelRunner(HasAllocator, Protocol):
    req_to_token_pool: _Rows


def page_buffers(allocator: Allocator) -> Buffers | None:
    """Return every buffer that a row's slots index, or None if any pool of the model is unknown."""
    if compressed.is_compressed(allocator):
        layout = compressed.layout(allocator, draft_pools(allocator))
        return None if layout is None else layout.entries
    pool = allocator.get_kvcache()
    if has_windows(allocator):
        if window_buffers(allocator) is None:
            return None
        pool = pool.full_kv_pool
    elif type(pool) is HybridLinearKVPool:
        if state_buffers(pool.mamba_pool) is None:
            return None
        pool = pool.full_kv_pool
    elif type(allocator) is PureSWATokenToKVPoolAllocator and type(pool) is SWAKVPool:
        pool = pool.swa_kv_pool
    # A draft model has no allocator: its KV lies at the target's slots.
    return _buffers(full_allocator(allocator), pool, *draft_pools(allocator))


def window_buffers(allocator: Allocator) -> Buffers | None:
    if compressed.is_compressed(allocator):
        layout = compressed.layout(allocator, draft_pools(allocator))
        return None if layout is None else layout.windows
    inner = cast(_WindowAllocator, allocator).swa_attn_allocator
    return _buffers(inner, allocator.get_kvcache().swa_kv_pool)


def state_buffers(pool: Any) -> Buffers | None:
    """Return a Mamba pool's buffers. A page is one sequence's state."""
    if type(pool) is not MambaPool or pool._slot_siblings:
        return None
    state = pool.mamba_cache
    if type(state) not in (MambaPool.State, MambaPool.SpeculativeState):
        return None
    if any(value is not None for name, value in vars(state).items() if name not in _STATES):
        return None
    buffers = _layers(*state.conv, state.temporal)
    contiguous = all(buffer.is_contiguous() for buffer in buffers + draft_state_buffers(pool))
    return buffers if buffers and contiguous else None


def draft_state_buffers(pool: Any) -> Buffers:
    """Return the buffers of a Mamba pool's draft states. A page is those of one place in the batch."""
    if type(pool.mamba_cache) is not MambaPool.SpeculativeState:
        return []
    states = (value for name, value in vars(pool.mamba_cache).items() if name in _DRAFT_STATES)
    # The convolution's windows overlap in memory, so this takes the tensors under them.
    return _layers(*pool._intermediate_conv_window_phys, *(value for value in states if value is not None))


def _layers(*stacks: torch.Tensor) -> Buffers:
    return [layer for stack in stacks for layer in stack if layer.numel()]


def _buffers(allocator: Allocator, *pools: Any) -> Buffers | None:
    if type(allocator) not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator):
        return None
    buffers = []
    for pool in (part for whole in pools for part in _parts(whole)):
        if type(pool) is MHATokenToKVPool and not pool.is_quantized_kv_cache:
            buffers += [*pool.k_buffer, *pool.v_buffer]
        elif type(pool) is MHATokenToKOnlyPool:
            buffers += pool.k_buffer
        elif type(pool) is MLATokenToKVPool:
            buffers += pool.kv_buffer
        elif type(pool) is DSATokenToKVPool and pool.index_kpool == 1:
            # A layer that reuses another's top-k has an empty indexer cache.
            buffers += [*pool.kv_buffer, *filter(len, pool.index_k_with_scale_buffer)]
        else:
            return None
    # With decode context parallelism the allocator's pages are longer, and each rank holds a part of each.
    pages, page_size = num_pages(allocator), pools[0].page_size
    # A buffer with three dimensions is [slots, heads, width]. The other layouts already begin with pages.
    return [b[: pages * page_size].view(pages, -1) if b.dim() == 3 else b[:pages] for b in buffers] or None


def _parts(pool: Any) -> list[Any]:
    """MiniMax M3 keeps its index keys, with values or without, in further pools at the same slots."""
    if type(pool) is not MiniMaxSparseKVPool:
        return [pool]
    parts = pool.main_pool, pool.dense_pool, pool.index_kv_pool, pool.index_k_pool
    return [part for part in parts if part is not None]


def has_windows(allocator: Allocator) -> bool:
    """Whether sliding-window layers have a pool of their own, reached through a mapping from full slots."""
    usual = type(allocator) is SWATokenToKVPoolAllocator and type(allocator.get_kvcache()) is SWAKVPool
    return usual or compressed.is_compressed(allocator)


def is_plain(allocator: Allocator) -> bool:
    """Whether the model has one pool, with one buffer or two a layer, and kvguard knows it."""
    plain = type(allocator.get_kvcache()) in (MHATokenToKVPool, MLATokenToKVPool)
    return plain and page_buffers(allocator) is not None


def is_paged(allocator: Allocator) -> bool:
    """Whether all that the model keeps lies at a row's pages, so that a copy of those moves it all."""
    return type(allocator.get_kvcache()) in _PAGED and page_buffers(allocator) is not None


def is_transferable(allocator: Allocator) -> bool:
    """Whether it is paged, or a plain pool beside sliding windows or Mamba states."""
    pool = allocator.get_kvcache()
    if type(pool) not in (SWAKVPool, HybridLinearKVPool) or type(allocator) is PureSWATokenToKVPoolAllocator:
        return is_paged(allocator)
    plain = type(pool.full_kv_pool) in (MHATokenToKVPool, MLATokenToKVPool)
    return plain and page_buffers(allocator) is not None


def add_draft_pools(allocator: Allocator, pools: list[Any]) -> None:
    """A Mamba model's MTP layer has only attention, but its pool also names the target's states."""
    target = allocator.get_kvcache()
    if type(target) is HybridLinearKVPool:
        pools = [
            pool.full_kv_pool
            if type(pool) is HybridLinearKVPool and pool.mamba_pool is target.mamba_pool
            else pool
            for pool in pools
        ]
    vars(allocator)["kvguard_draft_pools"] = pools


def draft_pools(allocator: Allocator) -> list[Any]:
    return list(getattr(allocator, "kvguard_draft_pools", ()))


def full_allocator(allocator: Allocator) -> Allocator:
    """Return the allocator of the slots that rows name."""
    wraps = type(allocator) in (SWATokenToKVPoolAllocator, PureSWATokenToKVPoolAllocator)
    return cast(_WindowAllocator, allocator).full_attn_allocator if wraps else allocator


def num_pages(allocator: Allocator) -> int:
    """Count the pool's pages, page 0 included."""
    return int(allocator.size_full // allocator.page_size + 1)


def new_ledger(allocator: Allocator, req_to_token_pool: _Rows) -> Ledger:
    rows = req_to_token_pool.req_to_token
    return Ledger(num_pages(allocator), len(rows), allocator.page_size, rows.device)


def ledger_of(model_runner: _ModelRunner) -> Ledger:
    """Return the ledger, which is made on first use.

    The attention backend needs it before CUDA graphs are captured, and the radix cache is built only
    afterwards.
    """
    allocator = model_runner.token_to_kv_pool_allocator
    if not hasattr(allocator, "kvguard_ledger"):
        vars(allocator)["kvguard_ledger"] = new_ledger(allocator, model_runner.req_to_token_pool)
    ledger: Ledger = vars(allocator)["kvguard_ledger"]
    return ledger
