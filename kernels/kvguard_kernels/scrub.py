"""Zeroes pages in every buffer of a KV pool, in one launch.

It works on bytes, so one kernel serves every layout and number format: all-zero bytes are 0.0 in each.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kvguard_kernels.launch import indices, unspecialized

_PAGES = 8
_WORDS = 256


@unspecialized
def _scrub_kernel(
    layout_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    count: tl.tensor,
    num_pages: tl.tensor,
    PAGES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    buffer_ptr = tl.load(layout_ptr + tl.program_id(1) * 2).to(tl.pointer_type(tl.int32))
    page_words = tl.load(layout_ptr + tl.program_id(1) * 2 + 1)
    index = tl.program_id(0) * PAGES + tl.arange(0, PAGES)
    page = tl.load(pages_ptr + index, mask=index < count, other=-1)[:, None]
    in_pool = (page >= 0) & (page < num_pages)
    for first in range(0, page_words, WORDS):
        word = first + tl.arange(0, WORDS)[None, :]
        tl.store(buffer_ptr + page * page_words + word, 0, mask=in_pool & (word < page_words))


def layout_of(buffers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Describe buffers shaped [pages, ...] to `scrub` and the checksum. Valid for as long as they live."""
    for buffer in buffers:
        # A contiguous copy would be scrubbed in place of the pool.
        if not buffer.is_contiguous() or buffer[0].nbytes % 4 or buffer.data_ptr() % 4:
            raise ValueError("a buffer to scrub must be contiguous, with pages of whole 4-byte words")
    layout = [(buffer.data_ptr(), buffer[0].nbytes // 4) for buffer in buffers]
    return torch.tensor(layout, dtype=torch.int64, device=buffers[0].device)


def scrub(layout: torch.Tensor, pages: torch.Tensor, num_pages: int) -> None:
    """Zero `pages` in each buffer of `layout`. Pages outside the pool are skipped."""
    grid = (triton.cdiv(len(pages), _PAGES), len(layout))
    _scrub_kernel[grid](layout, indices(pages), len(pages), num_pages, PAGES=_PAGES, WORDS=_WORDS)
