"""The check of a sliding-window pool, whose slots are found through a mapping from the full pool's.

A window page carries the tag of the full page that maps to it. The gate has vouched for that one, so equal
tags prove the mapping. An entry that fails is pointed at slot 0.

Paged backends look up only the first slot of each page, and that slot may lie before the window. So the check
begins at a page boundary, and every slot must agree with its page's first. SGLang frees window pages whole,
and only those that end before `first written position - window`, so all that is checked is still mapped.

Programs never wait for each other. One may read a first slot that another has just zeroed, but a page whose
first slot fails has no slot that passes, so the outcome is the same.
"""

import torch
import triton
import triton.language as tl

from kvguard_kernels.launch import indices, unspecialized
from kvguard_kernels.report import prepare_report, store_split
from kvguard_kernels.tags import Kind, encode_fault

_READ_BLOCK = 256
_WRITE_BLOCK = 128
_REGISTERS = 96  # left to choose, the assembler spills to save a few
_WINDOW = tl.constexpr(Kind.WINDOW.value)


@triton.jit
def _check_block(
    window_tags_ptr: tl.tensor,
    tags_ptr: tl.tensor,
    mapping_ptr: tl.tensor,
    row_ptr: tl.tensor,
    position: tl.tensor,
    end: tl.tensor,
    num_window_pages: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    NEW: tl.constexpr,
) -> tl.tensor:
    """Return the faults of the positions below `end`. With `NEW`, their pages must be free, and get tags."""
    slot = tl.load(row_ptr + position, mask=position < end, other=0).to(tl.int64)
    # The gate has reported the row's bad entries, and zeroed them.
    live = (slot >= PAGE_SIZE) & (slot // PAGE_SIZE < num_pages)
    owner = tl.load(tags_ptr + slot // PAGE_SIZE * 2, mask=live, other=0)
    stamp = tl.load(tags_ptr + slot // PAGE_SIZE * 2 + 1, mask=live, other=0)

    offset = slot % PAGE_SIZE
    mapped = tl.load(mapping_ptr + slot, mask=live, other=0).to(tl.int64)
    page = mapped // PAGE_SIZE
    sound = live & (stamp != 0) & (mapped >= PAGE_SIZE) & (page < num_window_pages)
    if PAGE_SIZE > 1:
        first = tl.load(mapping_ptr + slot - offset, mask=live, other=0)
        sound &= (mapped % PAGE_SIZE == offset) & (mapped - offset == first)

    if NEW:
        # The swap has no mask, so idle lanes swap 0 for 0 in page 0.
        stamp_ptr = window_tags_ptr + tl.where(sound, page, 0) * 2 + 1
        found = tl.atomic_cas(stamp_ptr, tl.zeros_like(stamp), tl.where(sound, stamp, 0))
        sound &= (found == 0) | (found == stamp)
        tl.store(window_tags_ptr + page * 2, owner, mask=sound)
    else:
        sound &= tl.load(window_tags_ptr + page * 2, mask=sound, other=0) == owner
        sound &= tl.load(window_tags_ptr + page * 2 + 1, mask=sound, other=0) == stamp
    tl.store(mapping_ptr + slot, 0, mask=live & ~sound)
    return encode_fault(tl.where(live & ~sound, _WINDOW, 0), slot, position, num_pages, PAGE_SIZE)


@unspecialized
def _windows_kernel(
    window_tags_ptr: tl.tensor,
    tags_ptr: tl.tensor,
    mapping_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    report_ptr: tl.tensor,
    table_stride: tl.tensor,
    report_stride: tl.tensor,
    window: tl.tensor,
    num_window_pages: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DECODE: tl.constexpr,
    READ_BLOCK: tl.constexpr,
    WRITE_BLOCK: tl.constexpr,
) -> None:
    request, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = tl.load(rows_ptr + request)
    end = tl.load(lens_ptr + request).to(tl.int32)
    start = end - 1 if DECODE else tl.load(spans_ptr + request * 2).to(tl.int32)
    # Row 0 is graph padding. It writes to whatever slot 0 maps to, as do the entries that the gate zeroed.
    start, end = tl.where(row == 0, 0, start), tl.where(row == 0, 0, end)
    tl.store(mapping_ptr, 0, mask=(request == 0) & (split == 0))
    row_ptr = table_ptr + row * table_stride
    oldest = tl.maximum(start - window, 0) // PAGE_SIZE * PAGE_SIZE
    first_new = tl.minimum(tl.cdiv(start, PAGE_SIZE) * PAGE_SIZE, end)

    old_faults = tl.zeros([READ_BLOCK], tl.int64)
    for old in range(oldest + split * READ_BLOCK, first_new, splits * READ_BLOCK):
        in_old = _check_block(
            window_tags_ptr, tags_ptr, mapping_ptr, row_ptr,
            old + tl.arange(0, READ_BLOCK), first_new, num_window_pages, num_pages, PAGE_SIZE, False,
        )  # fmt: skip
        old_faults = tl.maximum(old_faults, in_old)
    new_faults = tl.zeros([WRITE_BLOCK], tl.int64)
    for new in range(first_new + split * WRITE_BLOCK, end, splits * WRITE_BLOCK):
        in_new = _check_block(
            window_tags_ptr, tags_ptr, mapping_ptr, row_ptr,
            new + tl.arange(0, WRITE_BLOCK), end, num_window_pages, num_pages, PAGE_SIZE, True,
        )  # fmt: skip
        new_faults = tl.maximum(new_faults, in_new)
    store_split(report_ptr, report_stride, tl.maximum(tl.max(old_faults), tl.max(new_faults)), 0, 0)


def check_windows(
    window_tags: torch.Tensor,
    tags: torch.Tensor,
    mapping: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    seq_lens: torch.Tensor,
    spans: torch.Tensor | None,
    window: int,
    page_size: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Check one step, after the gate and on its stream. `window_tags` and `mapping` are changed in place.

    `mapping` has a window slot for every slot of the full pool, whose tags are `tags`. `window` is how many
    tokens before its first written one a request may read. The other arguments are the gate's.

    Returns a report. A fault names the full pool's page.
    """
    if req_to_token.stride(1) != 1 or not mapping.is_contiguous() or len(mapping) < len(tags) * page_size:
        raise ValueError("rows and the mapping must be contiguous, and the mapping must cover the full pool")
    report = prepare_report(out, rows)
    _windows_kernel[len(rows), report.shape[1]](
        *(window_tags, tags, mapping, req_to_token, indices(rows), indices(seq_lens)),
        None if spans is None else indices(spans),
        *(report, req_to_token.stride(0), report.stride(0), window, len(window_tags), len(tags)),
        PAGE_SIZE=page_size,
        DECODE=spans is None,
        READ_BLOCK=_READ_BLOCK,
        WRITE_BLOCK=1 if spans is None else _WRITE_BLOCK,
        maxnreg=_REGISTERS,
    )
    return report
