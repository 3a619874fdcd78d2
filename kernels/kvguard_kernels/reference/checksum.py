"""Checksums of pages."""

from collections.abc import Sequence

import torch

from kvguard_kernels.checksum import WEIGHT_FACTORS, WEIGHT_MASK, WEIGHT_SHIFT, page_counts
from kvguard_kernels.reference.steps import report_of, spread
from kvguard_kernels.tags import Kind

# Pages are copied to be summed, so this bounds the memory that a long list takes.
_BLOCK_WORDS = 1 << 21


def weights(number: torch.Tensor) -> torch.Tensor:
    """Return the weight of word `w` of buffer `b`, whose number is `w * buffers + b`."""
    mixed = number + 1
    for factor in WEIGHT_FACTORS:
        mixed = mixed * factor & WEIGHT_MASK
        mixed ^= mixed >> WEIGHT_SHIFT
    return mixed << 1 | 1


def page_sums(buffers: Sequence[torch.Tensor], pages: torch.Tensor, num_pages: int) -> torch.Tensor:
    """See `kvguard_kernels.checksum.page_sums`."""
    sums = torch.zeros(len(pages), dtype=torch.int64, device=pages.device)
    entries = ((pages >= 0) & (pages < num_pages)).nonzero()[:, 0]
    for at, buffer in enumerate(buffers):
        words = buffer.view(len(buffer), -1).view(torch.int32)
        weight = weights(torch.arange(words.shape[1], device=pages.device) * len(buffers) + at)
        for block in torch.split(entries, max(1, _BLOCK_WORDS // len(weight))):
            sums[block] += ((words[pages[block]].long() & 0xFFFFFFFF) * weight).sum(1)
    return sums


def record_sums(buffers: Sequence[torch.Tensor], recorded: torch.Tensor, pages: torch.Tensor) -> None:
    """See `kvguard_kernels.checksum.record_sums`."""
    pages = pages[(pages >= 0) & (pages < len(recorded))]
    recorded[pages] = page_sums(buffers, pages, len(recorded))


def check_bytes(
    buffers: Sequence[torch.Tensor],
    recorded: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    lengths: Sequence[int],
    page_size: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `kvguard_kernels.checksum.check_bytes`."""
    counts = recorded.new_tensor(page_counts(req_to_token, rows, lengths, page_size))
    request, entry = spread(torch.zeros_like(counts), counts)
    page = req_to_token[rows[request], entry * page_size].long() // page_size
    live = (page > 0) & (page < len(recorded))
    request, entry, page = request[live], entry[live], page[live]
    pages, which = torch.unique(page, return_inverse=True)
    bad = (page_sums(buffers, pages, len(recorded)) != recorded[pages])[which]
    fault = (entry * page_size << 36 | Kind.BYTES.value << 32 | page) * bad
    return report_of(out, torch.zeros_like(counts).scatter_reduce_(0, request, fault, "amax"))
