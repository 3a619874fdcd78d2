"""Checksums of pages' bytes, computed where the pages are, so that no KV is copied to the host."""

from collections.abc import Sequence
from typing import Any

import torch

from kvguard_kernels import checksum, reference
from kvguard_kernels.scrub import layout_of


class Checksums:
    """Sums pages of `buffers`, each shaped [pages, ...], on the current stream. No method waits.

    The caller orders that stream behind the pages' writer, and `check` behind the `record` that it relies on.
    """

    def __init__(self, buffers: Sequence[torch.Tensor]) -> None:
        self.buffers = list(buffers)
        self.recorded = buffers[0].new_zeros(min(map(len, buffers)), dtype=torch.int64)
        """Each page's sum when it was last recorded."""
        self._kernels: Any = checksum if self.recorded.is_cuda else reference
        self._pool = layout_of(buffers) if self.recorded.is_cuda else self.buffers

    def of(self, pages: torch.Tensor) -> torch.Tensor:
        """Return an int64 for each of `pages`, on their device."""
        sums: torch.Tensor = self._kernels.page_sums(self._pool, pages, len(self.recorded))
        return sums

    def record(self, pages: torch.Tensor) -> None:
        self._kernels.record_sums(self._pool, self.recorded, pages)

    def check(
        self,
        req_to_token: torch.Tensor,
        rows: torch.Tensor,
        lengths: Sequence[int],
        page_size: int,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compare the pages of each row's first `lengths` tokens with their records, and return a report."""
        report: torch.Tensor = self._kernels.check_bytes(
            self._pool, self.recorded, req_to_token, rows, lengths, page_size, out
        )
        return report
