"""A 64-bit checksum of each page's bytes in all layers, and a check of cached pages against recorded sums.

The sum is that of the page's unsigned 32-bit words, each times a weight, modulo 2**64. Every word of every
buffer has an odd 32-bit weight of its own. So these always change the sum: any change to one word, any two
flipped bits, and the exchange of two unequal words. The weights are scrambled, so that larger changes cancel
only by chance. It finds accidents, and is no MAC: whoever can choose the bytes can make a collision.

The sum does not depend on where a page lies, so two servers can compare theirs. Addition commutes, so it
does not depend on how the work is split either.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kvguard_kernels.launch import indices, unspecialized
from kvguard_kernels.report import prepare_report, store_split
from kvguard_kernels.tags import Kind, encode_fault

WEIGHT_FACTORS = (0x2C1B3C6D, 0x297A2D39)  # odd, so scrambling loses nothing
WEIGHT_SHIFT = 15
WEIGHT_MASK = (1 << 31) - 1

_PAGES = 8
_WORDS = 256
_BLOCK = 128
# A short list of large pages is split within each page too, to give a GPU about this many programs.
_PROGRAMS = 1024
_MAX_PARTS = 16

_FACTOR_1 = tl.constexpr(WEIGHT_FACTORS[0])
_FACTOR_2 = tl.constexpr(WEIGHT_FACTORS[1])
_SHIFT = tl.constexpr(WEIGHT_SHIFT)
_MASK = tl.constexpr(WEIGHT_MASK)
_BYTES = tl.constexpr(Kind.BYTES.value)


@triton.jit
def _weight(number: tl.tensor) -> tl.tensor:
    """Each step permutes the numbers below 2**31, so no two of them get the same weight."""
    mixed = (number.to(tl.uint32) + 1) * _FACTOR_1 & _MASK
    mixed = (mixed ^ mixed >> _SHIFT) * _FACTOR_2 & _MASK
    return (mixed ^ mixed >> _SHIFT) << 1 | 1


@unspecialized
def _sum_kernel(
    layout_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    count: tl.tensor,
    num_pages: tl.tensor,
    PAGES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    buffer, buffers = tl.program_id(1), tl.num_programs(1)
    buffer_ptr = tl.load(layout_ptr + buffer * 2).to(tl.pointer_type(tl.uint32))
    page_words = tl.load(layout_ptr + buffer * 2 + 1).to(tl.int32)
    index = tl.program_id(0) * PAGES + tl.arange(0, PAGES)
    page = tl.load(pages_ptr + index, mask=index < count, other=-1)
    in_pool = (page >= 0) & (page < num_pages)
    start = tl.program_id(2) * WORDS
    if (start < page_words) & (tl.max(in_pool.to(tl.int32)) != 0):
        sums = tl.zeros([PAGES, WORDS], tl.uint64)
        page_ptr = buffer_ptr + page[:, None] * page_words
        for first in range(start, page_words, tl.num_programs(2) * WORDS):
            word = first + tl.arange(0, WORDS)[None, :]
            value = tl.load(page_ptr + word, mask=in_pool[:, None] & (word < page_words), other=0)
            sums += value.to(tl.uint64) * _weight(word * buffers + buffer).to(tl.uint64)
        tl.atomic_add(sums_ptr + index, tl.sum(sums.to(tl.int64), 1), mask=in_pool, sem="relaxed")


@unspecialized
def _record_kernel(
    table_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    count: tl.tensor,
    num_pages: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(pages_ptr + index, mask=index < count, other=-1)
    in_pool = (page >= 0) & (page < num_pages)
    tl.store(table_ptr + page, tl.load(sums_ptr + index, mask=in_pool, other=0), mask=in_pool)


@unspecialized
def _list_kernel(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    readers_ptr: tl.tensor,
    table_stride: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List the rows' pages. Of several entries for one page, one is its reader and the rest are negated."""
    request = tl.program_id(0)
    row_ptr = table_ptr + tl.load(rows_ptr + request) * table_stride
    begin, end = tl.load(indptr_ptr + request), tl.load(indptr_ptr + request + 1)
    for first in range(begin + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        entry = first + tl.arange(0, BLOCK)
        page = (
            tl.load(row_ptr + (entry - begin) * PAGE_SIZE, mask=entry < end, other=0).to(tl.int64)
            // PAGE_SIZE
        )
        # The gate has reported the row's bad entries, and zeroed them.
        live = (page > 0) & (page < num_pages)
        # The swap has no mask, so idle lanes swap 0 for 0 in page 0.
        mine = tl.where(live, entry + 1, 0).to(tl.int32)
        found = tl.atomic_cas(readers_ptr + tl.where(live, page, 0), tl.zeros_like(mine), mine, sem="relaxed")
        tl.store(
            pages_ptr + entry, tl.where(live, tl.where(found == 0, page, -page), num_pages), mask=entry < end
        )


@unspecialized
def _compare_kernel(
    recorded_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    readers_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    report_ptr: tl.tensor,
    report_stride: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    begin, end = tl.load(indptr_ptr + request), tl.load(indptr_ptr + request + 1)
    faults = tl.zeros([BLOCK], tl.int64)
    for first in range(begin + tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        entry = first + tl.arange(0, BLOCK)
        page = tl.abs(tl.load(pages_ptr + entry, mask=entry < end, other=num_pages))
        live = page < num_pages
        reader = tl.load(readers_ptr + page, mask=live, other=1) - 1
        found = tl.load(sums_ptr + reader, mask=live, other=0)
        kind = tl.where(found != tl.load(recorded_ptr + page, mask=live, other=0), _BYTES, 0)
        faults = tl.maximum(faults, encode_fault(kind, page, (entry - begin) * PAGE_SIZE, num_pages, 1))
    store_split(report_ptr, report_stride, tl.max(faults), 0, 0)


def page_sums(layout: torch.Tensor, pages: torch.Tensor, num_pages: int) -> torch.Tensor:
    """Return the int64 sum of each of `pages` over all buffers of `layout`; 0 for a page outside the pool.

    `layout` comes from `kvguard_kernels.scrub.layout_of`. One launch reads each listed page once.
    """
    sums = torch.zeros(len(pages), dtype=torch.int64, device=pages.device)
    blocks = triton.cdiv(len(pages), _PAGES)
    parts = max(1, min(_MAX_PARTS, _PROGRAMS // max(1, blocks * len(layout)))) if pages.is_cuda else 2
    _sum_kernel[blocks, len(layout), parts](
        layout, indices(pages), sums, len(pages), num_pages, PAGES=_PAGES, WORDS=_WORDS
    )
    return sums


def record_sums(layout: torch.Tensor, recorded: torch.Tensor, pages: torch.Tensor) -> None:
    """Write the sums of `pages` to `recorded`, an int64 for each page of the pool, if they lie in it."""
    pages = indices(pages)
    sums = page_sums(layout, pages, len(recorded))
    grid = (triton.cdiv(len(pages), _BLOCK),)
    _record_kernel[grid](recorded, pages, sums, len(pages), len(recorded), BLOCK=_BLOCK)


def check_bytes(
    layout: torch.Tensor,
    recorded: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    lengths: Sequence[int],
    page_size: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compare the whole pages among each row's first `lengths` tokens with their recorded sums.

    Call it after the gate, which vouches for the rows. A page that several requests share is read once, and
    fails them all. Nothing is redirected: the page is the request's own, and only its bytes are wrong.

    Returns a report. A fault has the position of its page's first token.
    """
    counts = page_counts(req_to_token, rows, lengths, page_size)
    report = prepare_report(out, rows)
    device, grid, num_pages = rows.device, (len(rows), report.shape[1]), len(recorded)
    bounds = list(itertools.accumulate(counts, initial=0))
    indptr = torch.tensor(bounds, dtype=torch.int64, pin_memory=rows.is_cuda).to(device, non_blocking=True)
    pages = torch.empty(bounds[-1], dtype=torch.int64, device=device)
    readers = torch.zeros(num_pages, dtype=torch.int32, device=device)
    constants = {"PAGE_SIZE": page_size, "BLOCK": _BLOCK}
    _list_kernel[grid](
        req_to_token, indices(rows), indptr, pages, readers, req_to_token.stride(0), num_pages, **constants
    )
    sums = page_sums(layout, pages, num_pages)
    _compare_kernel[grid](
        recorded, indptr, pages, readers, sums, report, report.stride(0), num_pages, **constants
    )
    return report


def page_counts(
    req_to_token: torch.Tensor, rows: torch.Tensor, lengths: Sequence[int], page_size: int
) -> list[int]:
    """Return how many pages `check_bytes` compares for each request, or raise if the lengths do not fit."""
    width = req_to_token.shape[1]
    if req_to_token.stride(1) != 1 or len(lengths) != len(rows) or not all(0 <= n <= width for n in lengths):
        raise ValueError(f"each request needs a contiguous row, and a length from 0 to {width}")
    return [length // page_size for length in lengths]
