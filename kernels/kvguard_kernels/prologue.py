"""The ownership check that an attention program makes ahead of its key loop.

A program checks exactly the list entries that it is about to follow, and follows none if one fails.
It never reads a flag, so it depends on no other program.
"""

import triton
import triton.language as tl

from kvguard_kernels.tags import NO_PAGE, Kind, check_slots, encode_fault

# Sizes that change from step to step, and must not each compile a kernel.
UNSPECIALIZED = ("num_indices", "num_rows", "num_pages")

_BAD_LIST = tl.constexpr(Kind.RANGE.value << 32 | NO_PAGE)
# A larger position would reach the sign bit of a fault, and a negative fault raises no flag.
_LAST_POSITION = tl.constexpr((1 << 27) - 1)


@triton.jit
def locate(
    indptr_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    request: tl.tensor,
    num_indices: tl.tensor,
    num_rows: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a request's row, where its list begins, its length, and its first token's position.

    The length is 0 for padding, and for a list or a row that is out of bounds. The latter two are
    flagged; a row that does not exist has no flag, so row 0's is raised.
    """
    row = tl.load(rows_ptr + request).to(tl.int64)
    begin = tl.load(indptr_ptr + request).to(tl.int64)
    end = tl.load(indptr_ptr + request + 1).to(tl.int64)
    first_position = tl.load(ends_ptr + request).to(tl.int64) - (end - begin)
    known = (row >= 0) & (row < num_rows)
    sound = known & (begin >= 0) & (begin <= end) & (end <= num_indices)
    sound &= (first_position >= 0) & (first_position + (end - begin) <= _LAST_POSITION)
    if (row != 0) & ~sound:
        tl.atomic_max(flags_ptr + tl.where(known, row, 0), _BAD_LIST, sem="relaxed")
    length = tl.where((row != 0) & sound, end - begin, 0)
    return row, begin, length.to(tl.int32), first_position.to(tl.int32)


@triton.jit
def check_span(
    list_ptr: tl.tensor,
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    row: tl.tensor,
    first_position: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Check entries `start` to `stop` of a list. Return `stop` if all pass; else flag and return `start`."""
    faults = tl.zeros([BLOCK], tl.int64)
    for block in tl.range(start, stop, BLOCK, num_stages=1):
        entry = block + tl.arange(0, BLOCK)
        live = entry < stop
        slot = tl.load(list_ptr + entry, mask=live, other=0).to(tl.int64)
        position = first_position + entry
        kind, _ = check_slots(tags_ptr, claims_ptr, row, slot, position, live, num_pages, PAGE_SIZE)
        faults = tl.maximum(faults, encode_fault(kind, slot, position, num_pages, PAGE_SIZE))
    fault = tl.max(faults, 0)
    if fault != 0:
        tl.atomic_max(flags_ptr + row, fault, sem="relaxed")
    return tl.where(fault == 0, stop, start)
