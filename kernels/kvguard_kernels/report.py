"""What a check hands back: int64 [batch, splits, 3], with one split for each program that served a request.

    word 0   a fault, or 0. The request's fault is the maximum over its splits.
    word 1   part of the seal. The wrapping sum over the splits is 0 if the seal is right.
    word 2   in the gate's first split, the number of pages checked; elsewhere 0.

Every check writes all words of the splits that it is given. So several checks can fill slices of one report,
the gate's first, and a step needs a single copy to the host.
"""

import functools

import torch
import triton
import triton.language as tl

REPORT_WORDS = 3
_PROGRAMS_PER_MULTIPROCESSOR = 4
_MAX_SPLITS = 32

_REPORT_WORDS = tl.constexpr(REPORT_WORDS)


def split_count(batch: int, device: torch.device) -> int:
    """Return how many splits a check takes if it is not given a report. Any other number works too."""
    return max(1, min(_MAX_SPLITS, _programs(device) // max(1, batch))) if device.type == "cuda" else 2


@functools.cache
def _programs(device: torch.device) -> int:
    return _PROGRAMS_PER_MULTIPROCESSOR * int(torch.cuda.get_device_properties(device).multi_processor_count)


def prepare_report(out: torch.Tensor | None, rows: torch.Tensor, splits: int | None = None) -> torch.Tensor:
    """Return `out` if it is a report for `rows`, or a slice of one's splits. For None, allocate a report."""
    if out is None:
        shape = (len(rows), splits or split_count(len(rows), rows.device), REPORT_WORDS)
        return torch.empty(shape, dtype=torch.int64, device=rows.device)
    if out.dim() != 3 or out.shape[0] != len(rows) or out.shape[1] < 1 or out.shape[2] != REPORT_WORDS:
        raise ValueError(f"out has shape {list(out.shape)}; it must be [{len(rows)}, splits, {REPORT_WORDS}]")
    if out.dtype != torch.int64 or out.device != rows.device or out.stride()[1:] != (REPORT_WORDS, 1):
        raise ValueError(f"out must be int64, on {rows.device}, and contiguous within each request")
    return out


@triton.jit
def store_split(
    report_ptr: tl.tensor, report_stride: tl.tensor, fault: tl.tensor, seal: tl.tensor, pages: tl.tensor
) -> None:
    """Write this program's split, in a grid of (requests, splits)."""
    split_ptr = report_ptr + tl.program_id(0) * report_stride + tl.program_id(1) * _REPORT_WORDS
    tl.store(split_ptr, fault)
    tl.store(split_ptr + 1, seal)
    tl.store(split_ptr + 2, pages)
