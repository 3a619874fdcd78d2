"""Clears the tags of freed pages, and notices a free that should not have happened."""

import torch
import triton
import triton.language as tl

from kvguard_kernels.launch import indices, unspecialized
from kvguard_kernels.tags import POSITION_BITS, Kind, encode_fault

ANY_SERIAL = 0
_BLOCK = 1024
_ANY_SERIAL = tl.constexpr(ANY_SERIAL)
_POSITION_BITS = tl.constexpr(POSITION_BITS)
_STRAY_FREE = tl.constexpr(Kind.STRAY_FREE.value)


@unspecialized
def _untag_kernel(
    tags_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    freed_ptr: tl.tensor,
    stray_ptr: tl.tensor,
    count: tl.tensor,
    num_pages: tl.tensor,
    serial: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    page = tl.load(pages_ptr + index, mask=live, other=0)
    in_pool = live & (page > 0) & (page < num_pages)
    stamp = tl.load(tags_ptr + page * 2 + 1, mask=in_pool, other=0)
    own = (stamp != 0) & ((serial == _ANY_SERIAL) | (stamp >> _POSITION_BITS == serial))
    # An exchange, so that of two mentions of one page only one frees it.
    freed = own & (tl.atomic_xchg(tags_ptr + page * 2 + 1, tl.zeros_like(page), mask=own) != 0)
    tl.store(tags_ptr + page * 2, 0, mask=freed)
    tl.store(freed_ptr + index, tl.where(freed, page, -1), mask=live)
    kind = tl.where(live & ~freed, _STRAY_FREE, 0)
    fault = tl.max(encode_fault(kind, page, tl.zeros_like(index), num_pages, 1))
    tl.atomic_max(stray_ptr, fault, mask=fault != 0)


def untag(tags: torch.Tensor, pages: torch.Tensor, serial: int, stray: torch.Tensor) -> torch.Tensor:
    """Free those of `pages` that carry `serial`, and return `pages` with -1 for the others.

    If there are others, their fault goes into `stray`, an int64 [1] that is only ever raised.
    """
    pages = indices(pages)
    freed = torch.empty(len(pages), dtype=torch.int64, device=pages.device)
    grid = (triton.cdiv(len(pages), _BLOCK),)
    _untag_kernel[grid](tags, pages, freed, stray, len(pages), len(tags), serial, BLOCK=_BLOCK)
    return freed
