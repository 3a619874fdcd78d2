"""A sound step of a model with a sliding-window pool, on shuffled pages."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from kvguard_kernels.tags import CLAIM_WORDS, POSITION_BITS

FOREIGN_PAGE = 1
"""In both pools, a page of an owner that is not in the batch."""
FREE_PAGE = 2
"""In both pools, a page that nobody was handed."""


@dataclass
class WindowStep:
    """The arguments of the gate and of the window check, by their names."""

    tags: torch.Tensor
    window_tags: torch.Tensor
    claims: torch.Tensor
    mapping: torch.Tensor
    req_to_token: torch.Tensor
    rows: torch.Tensor
    seq_lens: torch.Tensor
    out_cache_loc: torch.Tensor
    spans: torch.Tensor | None
    window: int
    page_size: int

    def copy(self, device: str = "cpu") -> Self:
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(other, name, value.to(device, copy=True))
        return other

    def for_gate(self) -> tuple[Any, ...]:
        batch = (self.req_to_token, self.rows, self.seq_lens, self.out_cache_loc, self.spans)
        return (self.tags, self.claims, *batch, self.page_size)

    def for_windows(self) -> tuple[Any, ...]:
        batch = (self.req_to_token, self.rows, self.seq_lens, self.spans)
        return (self.window_tags, self.tags, self.mapping, *batch, self.window, self.page_size)


def window_step(
    page_size: int, window: int, lengths: Sequence[int], starts: Sequence[int] | None = None, seed: int = 0
) -> WindowStep:
    """Return a decode or, given the first written positions, an extend. Request `i` has row `i + 1`.

    Every window page that SGLang may have freed by this step is unmapped.
    """
    rng, count = random.Random(seed), sum(-(-length // page_size) for length in lengths)
    pages, window_pages = (rng.sample(range(FREE_PAGE + 1, FREE_PAGE + 1 + count), count) for _ in range(2))
    tags, window_tags = (torch.zeros((FREE_PAGE + 1 + count, 2), dtype=torch.int64) for _ in range(2))
    tags[FOREIGN_PAGE] = window_tags[FOREIGN_PAGE] = torch.tensor([99, 99 << POSITION_BITS])
    claims = torch.zeros((len(lengths) + 1, CLAIM_WORDS), dtype=torch.int64)
    mapping = torch.zeros(len(tags) * page_size, dtype=torch.int64)
    table = torch.zeros((len(lengths) + 1, max(lengths) + page_size), dtype=torch.int32)
    spans: list[tuple[int, int]] = []
    written: list[int] = []
    for row, length in enumerate(lengths, 1):
        start = length - 1 if starts is None else starts[row - 1]
        owner, serial = -(row << 40) + 7, 2**33 + row
        claims[row, :2] = torch.tensor([owner, serial])
        for first in range(0, length, page_size):
            page, window_page = pages.pop(), window_pages.pop()
            offsets = torch.arange(min(page_size, length - first))
            table[row, first + offsets] = (page * page_size + offsets).int()
            tag = torch.tensor([owner, serial << POSITION_BITS | first // page_size]) * (first < start)
            tags[page] = tag
            if first + page_size > start - window:
                window_tags[window_page] = tag
                mapping[page * page_size + offsets] = window_page * page_size + offsets
        spans.append((start, len(written)))
        written += table[row, start:length].tolist()
    return WindowStep(
        *(tags, window_tags, claims, mapping, table),
        rows=torch.arange(1, len(lengths) + 1),
        seq_lens=torch.tensor(lengths),
        out_cache_loc=torch.tensor(written, dtype=torch.int64),
        spans=None if starts is None else torch.tensor(spans),
        window=window,
        page_size=page_size,
    )
