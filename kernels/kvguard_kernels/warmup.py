"""Compiles the ledger's kernels ahead of their first use, so that no request waits for a compiler.

Each function launches every variant of its kernels once, on scratch tensors of its own. Only the page size
selects a variant, given SGLang's types: int32 for `req_to_token` and the rows' states, int64 for the mapping.
"""

import torch

from kvguard_kernels.checksum import check_bytes, record_sums
from kvguard_kernels.gate import gate
from kvguard_kernels.scrub import layout_of, scrub
from kvguard_kernels.states import Admissions, check_states
from kvguard_kernels.tags import CLAIM_WORDS
from kvguard_kernels.untag import ANY_SERIAL, untag
from kvguard_kernels.windows import check_windows


class _Scratch:
    """A batch of one request in the padding row, and a pool of only the padding page."""

    def __init__(self, page_size: int, device: torch.device | str) -> None:
        self.zero = torch.zeros(1, dtype=torch.int64, device=device)
        self.tags, self.spans = self.zero.new_zeros((1, 2)), self.zero.new_zeros((1, 2))
        self.claims = self.zero.new_zeros((1, CLAIM_WORDS))
        self.table = self.zero.new_zeros((1, page_size), dtype=torch.int32)


def warm_ledger(page_size: int, device: torch.device | str) -> None:
    """The gate for decode and extend, `untag` and the scrub."""
    s = _Scratch(page_size, device)
    for spans in (None, s.spans):
        gate(s.tags, s.claims, s.table, s.zero, s.zero, s.zero, spans, page_size)
    untag(s.tags, s.zero, ANY_SERIAL, s.zero.clone())
    scrub(layout_of([s.table]), s.zero, 1)


def warm_windows(page_size: int, device: torch.device | str) -> None:
    """`check_windows` for decode and extend."""
    s = _Scratch(page_size, device)
    for spans in (None, s.spans):
        check_windows(
            s.tags, s.tags, s.zero.new_zeros(page_size), s.table, s.zero, s.zero, spans, 1, page_size
        )


def warm_states(device: torch.device | str) -> None:
    """`check_states` with admissions and without."""
    s = _Scratch(1, device)
    for admissions in (None, Admissions(s.spans, s.zero[None])):
        check_states(s.tags, s.claims, s.table[0], s.zero, None, admissions)


def warm_checksums(page_size: int, device: torch.device | str) -> None:
    """`page_sums`, `record_sums` and `check_bytes`."""
    s = _Scratch(page_size, device)
    layout, recorded = layout_of([s.table]), s.zero.clone()
    record_sums(layout, recorded, s.zero)
    check_bytes(layout, recorded, s.table, s.zero, [page_size], page_size)
