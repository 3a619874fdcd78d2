"""The ledger: a tag for every page and a claim for every row, on the KV pool's device.

Every method must run on the one stream that writes rows and allocates pages. Tags then
never race with the gate. Only `owner_of` and `take_stray` wait for the device.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from kvguard.pages.streams import Readback
from kvguard.pages.verdict import Verdict
from kvguard_kernels import reference
from kvguard_kernels.gate import gate
from kvguard_kernels.report import REPORT_WORDS, split_count
from kvguard_kernels.tags import CLAIM_WORDS, POSITION_BITS
from kvguard_kernels.untag import ANY_SERIAL, untag


class Claim(NamedTuple):
    """What one admission of a request may touch."""

    owner: int
    serial: int
    public_len: int = 0
    adopted_len: int = 0
    seal: int = 0
    """The sum of `kvguard_kernels.tags.seal` over the adopted pages."""


class Run(NamedTuple):
    """Consecutive tokens in pages that one admission allocated."""

    owner: int
    serial: int
    start: int
    length: int


class Ledger:
    def __init__(self, num_pages: int, num_rows: int, page_size: int, device: torch.device | str) -> None:
        """`num_pages` and `num_rows` include page 0 and row 0, which are padding."""
        self.page_size = page_size
        self.tags = torch.zeros((num_pages, 2), dtype=torch.int64, device=device)
        self.claims = torch.zeros((num_rows, CLAIM_WORDS), dtype=torch.int64, device=device)
        # Room for a report follows the flags, so that one copy can bring both back.
        most = max((size * split_count(size, self.tags.device) for size in range(num_rows)), default=0)
        self._flags_and_report = self.tags.new_zeros(num_rows + most * REPORT_WORDS)
        self.flags = self._flags_and_report[:num_rows]
        self.fused = False
        """Whether an attention backend sets `flags`."""
        self._cuda = self.tags.is_cuda
        self._gate = gate if self._cuda else reference.gate
        self._untag = untag if self._cuda else reference.untag
        self._serials = itertools.count(1)
        self._stray = torch.zeros(1, dtype=torch.int64, device=device)
        self._stray_copy = torch.zeros(1, dtype=torch.int64, pin_memory=self._cuda)
        self._stray_view = self._stray_copy.numpy()

    def beside(self, num_pages: int, page_size: int) -> "Ledger":
        """Return a ledger for a model's second pool. Both ledgers record stray frees in the same place."""
        other = Ledger(num_pages, 0, page_size, self.tags.device)
        other._stray, other._stray_copy, other._stray_view = self._stray, self._stray_copy, self._stray_view
        return other

    def next_serial(self) -> int:
        return next(self._serials)

    def write_claims(self, claims: Mapping[int, Claim]) -> None:
        """Set these rows' claims. A row's flag is cleared when its serial changes."""
        words = self.upload([(row, *claim[:-1], _signed(claim.seal)) for row, claim in claims.items()])
        rows = words[:, 0]
        if self.fused:
            self.flags[rows] *= self.claims[rows, 1] == words[:, 2]
        self.claims[rows] = words[:, 1:]

    def spans(self, writes: Sequence[tuple[int, int]]) -> torch.Tensor:
        """Turn each request's first new position and count into what the kernels take."""
        offsets = itertools.accumulate((count for _, count in writes), initial=0)
        return self.upload([(start, at) for (start, _), at in zip(writes, offsets, strict=False)])

    def new_report(self, batch_size: int, splits: int) -> torch.Tensor:
        """Its copy to the host must be queued before the next is asked for."""
        shape = batch_size, splits, REPORT_WORDS
        if not self.fused:
            return self.tags.new_empty(shape)
        return self._flags_and_report[len(self.flags) :][: math.prod(shape)].view(shape)

    def read_flags_and(self, report: torch.Tensor) -> tuple[Readback, Verdict]:
        """Copy fused attention's flags and the latest `new_report` to the host, together."""
        rows = len(self.flags)
        both = Readback(self._flags_and_report[: rows + report.numel()])
        return both.part(lambda w: w[:rows]), Verdict(both.part(lambda w: w[rows:].view(report.shape)))

    def check(
        self,
        req_to_token: torch.Tensor,
        rows: torch.Tensor,
        seq_lens: torch.Tensor,
        slots: torch.Tensor,
        spans: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Launch the gate, and return its report. No `spans` means decode."""
        return self._gate(
            self.tags, self.claims, req_to_token, rows, seq_lens, slots, spans, self.page_size, out
        )

    def take(self, slots: torch.Tensor, owner: int, serial: int, start: int) -> torch.Tensor:
        """Tag the new pages that a copy is about to fill. The first holds the token at position `start`.

        As in the gate, only a free page is tagged. Returns the slots to copy to, in which page 0 takes the
        place of each page that could not be tagged.
        """
        size = self.page_size
        pages = slots[::size] // size
        pages = pages * ((pages > 0) & (pages < len(self.tags)))
        pages = pages * (self.tags[pages, 1] == 0)
        stamps = torch.arange(len(pages), device=pages.device) + (serial << POSITION_BITS | start // size)
        self.tags[pages, 1] = stamps * (pages != 0)
        # if a page is listed twice, only one of its stamps was stored
        pages = pages * (self.tags[pages, 1] == stamps)
        self.tags[pages, 0] = owner * (pages != 0)
        return (pages[:, None] * size + torch.arange(size, device=pages.device)).flatten()

    def release(self, pages: torch.Tensor, serial: int = ANY_SERIAL) -> torch.Tensor:
        """Clear the tags of the `pages` that carry `serial`. Returns `pages`, with -1 for each stray free."""
        freed = self._untag(self.tags, pages, serial, self._stray)
        self._stray_copy.copy_(self._stray, non_blocking=True)
        return freed

    @property
    def saw_stray(self) -> bool:
        """Whether any release that the device has finished so far was a stray free. Never waits."""
        return bool(self._stray_view[0])

    def take_stray(self) -> int:
        """Return the fault of a stray free since the last call, or 0."""
        fault = int(self._stray.item())
        self._stray.zero_()
        self._stray_view[0] = 0
        return fault

    def owner_of(self, page: int) -> int:
        return int(self.tags[page, 0].item())

    def wrong_slots(self, slots: torch.Tensor, runs: Sequence[Run]) -> torch.Tensor:
        """Count each run's slots that do not carry its tags. `slots` holds all runs' slots, in order."""
        owner, serial, start, length = self.upload(runs).unbind(1)
        run = torch.repeat_interleave(length, output_size=len(slots))
        position = torch.arange(len(run), device=slots.device) + (start + length - length.cumsum(0))[run]
        page = slots // self.page_size
        tag = self.tags[page * ((page > 0) & (page < len(self.tags)))]
        stamp = serial[run] << POSITION_BITS | position // self.page_size
        wrong = (tag[:, 0] != owner[run]) | (tag[:, 1] != stamp) | ((slots - position) % self.page_size != 0)
        return torch.zeros_like(length).index_add_(0, run, wrong.long())

    def serials(self) -> torch.Tensor:
        """Return every page's serial; a free page's is 0."""
        return self.tags[:, 1] >> POSITION_BITS

    def clear(self) -> None:
        self.tags.zero_()

    def upload(self, words: Sequence[int] | Sequence[Sequence[int]]) -> torch.Tensor:
        """Copy numbers to the device without waiting for it."""
        pinned = torch.tensor(words, dtype=torch.int64, pin_memory=self._cuda)
        return pinned.to(self.tags.device, non_blocking=True)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63
