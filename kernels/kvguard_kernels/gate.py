"""The gate: one launch ahead of a forward that tags new pages and checks every slot the step will touch.

A slot that fails is pointed at slot 0, in the row and in `out_cache_loc`, so that no attention backend
reads or writes it. A wrong seal names no slot, so it only shows in the report.

Programs never wait for each other. The one contended word is a new page's stamp, which is taken by
compare-and-swap; a stamp names one admission and position, so all slots of that page may repeat the swap.
"""

import torch
import triton.language as tl

from kvguard_kernels.launch import indices, indices_in_place, unspecialized
from kvguard_kernels.report import REPORT_WORDS, prepare_report, store_split
from kvguard_kernels.tags import (
    CLAIM_WORDS,
    POSITION_BITS,
    SEAL_FACTORS,
    Kind,
    check_slots,
    encode_fault,
)

__all__ = ["REPORT_WORDS", "gate"]

_READ_BLOCK = 512
_WRITE_BLOCK = 128

_CLAIM_WORDS = tl.constexpr(CLAIM_WORDS)
_POSITION_BITS = tl.constexpr(POSITION_BITS)
_FACTOR_1 = tl.constexpr(SEAL_FACTORS[0])
_FACTOR_2 = tl.constexpr(SEAL_FACTORS[1])
_RANGE = tl.constexpr(Kind.RANGE.value)
_POSITION = tl.constexpr(Kind.POSITION.value)
_IN_USE = tl.constexpr(Kind.IN_USE.value)
_WRITE = tl.constexpr(Kind.WRITE.value)


@unspecialized
def _gate_kernel(
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    loc_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    report_ptr: tl.tensor,
    table_stride: tl.tensor,
    report_stride: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DECODE: tl.constexpr,
    READ_BLOCK: tl.constexpr,
    WRITE_BLOCK: tl.constexpr,
) -> None:
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = tl.load(rows_ptr + request)
    end = tl.load(lens_ptr + request).to(tl.int32)
    if DECODE:
        start = end - 1
        loc_ptr += request
    else:
        start = tl.load(spans_ptr + request * 2).to(tl.int32)
        loc_ptr += tl.load(spans_ptr + request * 2 + 1)
    # Row 0 is graph padding.
    start, end = tl.where(row == 0, 0, start), tl.where(row == 0, 0, end)
    row_ptr = table_ptr + row * table_stride
    claim_ptr = claims_ptr + row * _CLAIM_WORDS
    adopted = tl.load(claim_ptr + 3)

    read_faults = tl.zeros([READ_BLOCK], tl.int64)
    seals = tl.zeros([READ_BLOCK], tl.int64)
    for first in range(split * READ_BLOCK, start, splits * READ_BLOCK):
        position = first + tl.arange(0, READ_BLOCK)
        live = position < start
        slot = tl.load(row_ptr + position, mask=live, other=0).to(tl.int64)
        kind, serial = check_slots(tags_ptr, claims_ptr, row, slot, position, live, num_pages, PAGE_SIZE)
        tl.store(row_ptr + position, 0, mask=kind != 0)
        read_faults = tl.maximum(read_faults, encode_fault(kind, slot, position, num_pages, PAGE_SIZE))
        mixed = serial * _FACTOR_1
        mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * _FACTOR_2
        seals += tl.where(live & (position < adopted), mixed * (2 * position + 1), 0)

    write_faults = tl.zeros([WRITE_BLOCK], tl.int64)
    for written in range(start + split * WRITE_BLOCK, end, splits * WRITE_BLOCK):
        at = written + tl.arange(0, WRITE_BLOCK)
        writes = at < end
        target = tl.load(loc_ptr + (at - start), mask=writes, other=0)
        named = tl.load(row_ptr + at, mask=writes, other=0).to(tl.int64)
        new = writes & (at - at % PAGE_SIZE >= start)
        why, _ = check_slots(tags_ptr, claims_ptr, row, target, at, writes & ~new, num_pages, PAGE_SIZE)

        page = target // PAGE_SIZE
        why = tl.where(new & (target % PAGE_SIZE != at % PAGE_SIZE), _POSITION, why)
        why = tl.where(new & ((target < PAGE_SIZE) | (page >= num_pages)), _RANGE, why)
        why = tl.where(writes & (why == 0) & (target != named), _WRITE, why)
        takes = new & (why == 0)
        stamp = tl.where(takes, tl.load(claim_ptr + 1) << _POSITION_BITS | at // PAGE_SIZE, 0)
        # The swap has no mask, so idle lanes swap 0 for 0 in page 0.
        found = tl.atomic_cas(tags_ptr + tl.where(takes, page, 0) * 2 + 1, tl.zeros_like(stamp), stamp)
        why = tl.where(takes & (found != 0) & (found != stamp), _IN_USE, why)
        tl.store(tags_ptr + page * 2, tl.load(claim_ptr), mask=takes & (why == 0))

        tl.store(row_ptr + at, 0, mask=why != 0)
        tl.store(loc_ptr + (at - start), 0, mask=why != 0)
        write_faults = tl.maximum(write_faults, encode_fault(why, target, at, num_pages, PAGE_SIZE))

    leads = (split == 0) & (row != 0)
    fault = tl.maximum(tl.max(read_faults), tl.max(write_faults))
    seal = tl.sum(seals) - tl.where(leads, tl.load(claim_ptr + 4), 0)
    store_split(report_ptr, report_stride, fault, seal, tl.where(leads, tl.cdiv(end, PAGE_SIZE), 0))


def gate(
    tags: torch.Tensor,
    claims: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    seq_lens: torch.Tensor,
    out_cache_loc: torch.Tensor,
    spans: torch.Tensor | None,
    page_size: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Check one step. `tags`, `req_to_token` and `out_cache_loc` are changed in place.

    `seq_lens` include the tokens to be written. `spans` is int64 [batch, 2]: each request's first written
    position, and where its slots begin in `out_cache_loc`. None means decode, one token a request.

    Returns a report, as `kvguard_kernels.report` describes: `out`, if that is given.
    """
    if req_to_token.stride(1) != 1:
        raise ValueError("the gate works in place, so each row of req_to_token must be contiguous")
    report = prepare_report(out, rows)
    with indices_in_place(out_cache_loc) as loc:
        _gate_kernel[len(rows), report.shape[1]](
            *(tags, claims, req_to_token, indices(rows), indices(seq_lens), loc),
            None if spans is None else indices(spans),
            *(report, req_to_token.stride(0), report.stride(0), len(tags)),
            PAGE_SIZE=page_size,
            DECODE=spans is None,
            READ_BLOCK=_READ_BLOCK,
            WRITE_BLOCK=1 if spans is None else _WRITE_BLOCK,
        )
    return report
