"""A hybrid model's second pool, as reservations and public prefixes see it.

A cached prefix of such a model is of use only with the window, or the Mamba checkpoint, at its end. SGLang
evicts those on its own, unless their node is locked. So whatever has to stay is locked, and no more may be
locked than the running requests can do without.
"""

from typing import Any, NamedTuple

from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType


class SecondPool(NamedTuple):
    """Counts are tokens in a sliding-window pool, and states in a Mamba pool."""

    size: int
    spare: int
    """How much may be locked for good."""
    window: int | None
    """How far back from a node's end its lock reaches, in whole pages. None for Mamba states."""
    remedy: str
    """How to get more `spare`."""

    @property
    def per_entry(self) -> int:
        """A lock covers whole nodes, so it can reach two that are each a window long."""
        return 1 if self.window is None else 2 * self.window


def second_pool(params: Any, components: dict[int, Any]) -> SecondPool | None:
    """Return None for a model with one pool, and for hybrids of other kinds."""
    allocator, rows, page = params.token_to_kv_pool_allocator, params.req_to_token_pool, params.page_size
    if len(components) != 2:
        return None
    if ComponentType.MAMBA in components:
        # SGLang admits requests without counting states. It relies on each finding room for its running
        # state, the checkpoint that it holds and its slots for saving, and on two more while it copies.
        saving = rows.mamba_ping_pong_track_buffer_size if rows.enable_mamba_extra_buffer else 0
        size, remedy = (
            rows.mamba_allocator.size,
            "raise --max-mamba-cache-size or lower --max-running-requests",
        )
        return SecondPool(size, size - rows.size * (2 + saving) - 2, None, remedy)
    if type(allocator) is not SWATokenToKVPoolAllocator:
        return None
    window = components[ComponentType.SWA].sliding_window_size
    window += -window % page
    chunk = params.chunked_prefill_size if (params.chunked_prefill_size or 0) > 0 else allocator.size_swa
    # One request must always fit: the window that it adopted, its own, and a chunk.
    spare = min(allocator.size_swa // 2, allocator.size_swa - 3 * window - chunk - 2 * page)
    remedy = "raise --swa-full-tokens-ratio or set a lower --chunked-prefill-size"
    return SecondPool(allocator.size_swa, spare, window, remedy)
