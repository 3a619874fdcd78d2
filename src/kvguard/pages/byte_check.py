"""Intact bytes (G14): a page's checksum is recorded when it is cached, and compared when it is adopted.

Both read KV, so both are queued on the forward's stream. A comparison runs just after the adopter's next
forward: pages from the host have arrived by then, and the verdict is still in time for that step's result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from kvguard.pages.checksum import Checksums
from kvguard.pages.engine import Request
from kvguard.pages.pool import or_zero
from kvguard.pages.streams import Readback, behind_forwards
from kvguard.pages.verdict import Faults, Verdict
from kvguard_kernels.warmup import warm_checksums


class Comparison(NamedTuple):
    """Of the adopted pages of some of a step's requests."""

    verdict: Verdict
    batch_size: int
    places: list[int]
    starts: list[int]

    def read(self) -> tuple[Faults, int]:
        """As `Verdict.read`. The gate has already counted these pages."""
        found, faults = self.verdict.read()[0], np.zeros(self.batch_size, dtype=np.int64)
        faults[self.places] = found + (np.array(self.starts) << 36) * (found != 0)  # a fault's position
        return faults, 0


class ByteCheck:
    def __init__(
        self, checksums: Checksums, table: torch.Tensor, page_size: int, stream: torch.cuda.Stream | None
    ) -> None:
        """`table` has the rows, and `stream` is the forwards'."""
        self.checksums = checksums
        self.stream = stream
        self._table = table
        self._page_size = page_size
        self._adopted: dict[Request, tuple[int, int]] = {}
        self.arriving: list[Callable[[], None]] = []
        """What to do once the next prefill is launched, since the copies from the host arrive during that."""
        if table.is_cuda:
            warm_checksums(page_size, table.device)

    def record(self, slots: torch.Tensor) -> None:
        """Take the checksums of whole pages, once the forwards that have been launched are done."""
        pages = self.pages_of(slots)
        with behind_forwards(self.stream, pages):
            self.checksums.record(pages)

    def expect(self, request: Request, start: int, end: int) -> None:
        """Note that a request has adopted these positions."""
        if start < end:
            self._adopted[request] = self._adopted.get(request, (start, end))[0], end

    def forget(self, request: Request) -> None:
        self._adopted.pop(request, None)

    def compare(self, requests: Sequence[Request]) -> Comparison | None:
        """Queue the comparison of what these requests have adopted since their last one. Never waits."""
        if not self._adopted or not (places := [i for i, r in enumerate(requests) if r in self._adopted]):
            return None
        spans = [(requests[place].row, *self._adopted.pop(requests[place])) for place in places]
        # A copy, since the rows may change while the forward is still running.
        table = pad_sequence([self._table[row, start:end] for row, start, end in spans], batch_first=True)
        with behind_forwards(self.stream, table):
            rows, lengths = torch.arange(len(spans), device=table.device), [e - s for _, s, e in spans]
            report = Readback(self.checksums.check(table, rows, lengths, self._page_size))
        return Comparison(Verdict(report), len(requests), places, [start for _, start, _ in spans])

    def differences(self, slots: torch.Tensor) -> Readback:
        """Queue a comparison of cached pages with their records. Each word is 0 if its page is intact."""
        pages = self.pages_of(slots)
        with behind_forwards(self.stream, pages):
            return Readback(self.checksums.of(pages) - self.checksums.recorded[pages])

    def pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        return or_zero(slots[:: self._page_size] // self._page_size, len(self.checksums.recorded))
