"""Random batches on a shuffled pool, in which every request has an owner of its own."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvguard_kernels.decode import Splits, decode_attention
from kvguard_kernels.extend import extend_attention
from kvguard_kernels.paged import FP8, LATENT, Guard, PagedKV
from kvguard_kernels.tags import CLAIM_WORDS, POSITION_BITS

SPARE_PAGES = 3


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    page_size: int = 1
    window: int | None = None
    logit_cap: float = 0.0

    @property
    def scale(self) -> float:
        return float(self.key_size**-0.5)


@dataclass(frozen=True)
class Batch:
    layer: Layer
    kv: PagedKV
    q: torch.Tensor
    q_indptr: torch.Tensor
    max_new_tokens: int
    new: tuple[torch.Tensor, torch.Tensor] | None
    """The new tokens' keys and values in an extend; None in a decode."""

    def attend(self, splits: Splits | None = None) -> torch.Tensor:
        layer = self.layer
        if self.new is None:
            return decode_attention(
                self.q, self.kv, scale=layer.scale, logit_cap=layer.logit_cap, splits=splits
            )
        return extend_attention(
            *(self.q, *self.new, self.q_indptr, self.max_new_tokens, self.kv),
            scale=layer.scale,
            logit_cap=layer.logit_cap,
            window=layer.window,
        )

    def slots(self, request: int) -> torch.Tensor:
        """Return a view of the request's list."""
        return self.kv.indices[int(self.kv.indptr[request]) : int(self.kv.indptr[request + 1])]

    def tokens(self, request: int) -> slice:
        """Return the request's part of the queries and of the result."""
        return slice(int(self.q_indptr[request]), int(self.q_indptr[request + 1]))


def random_batch(
    layer: Layer, cached: Sequence[int], new: Sequence[int] | None = None, device: str = "cpu", seed: int = 0
) -> Batch:
    """Return a decode over `cached` tokens a request or, given `new`, an extend by that many.

    Request `i` has row `i + 1`. The pool also has page 0 and `SPARE_PAGES` free pages.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def normal(tokens: int, heads: int, size: int) -> torch.Tensor:
        return torch.randn((tokens, heads, size), generator=generator, device=device, dtype=layer.dtype)

    def keys_and_values(tokens: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        k = normal(tokens, layer.kv_heads, layer.key_size).to(dtype)
        if (layer.key_size, layer.value_size) == LATENT:
            return k, k[..., : layer.value_size]
        return k, normal(tokens, layer.kv_heads, layer.value_size).to(dtype)

    def integers(values: Sequence[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    guard, lists = _allocate(cached, layer.page_size, generator)
    if layer.window is not None:
        lists = [slots[-layer.window :] for slots in lists]
    kv = PagedKV(
        *keys_and_values(len(guard.tags) * layer.page_size, FP8 if layer.fp8 else layer.dtype),
        indptr=integers([0, *itertools.accumulate(map(len, lists))], torch.int32),
        indices=torch.cat(lists),
        ends=integers(cached),
        rows=integers(range(1, len(cached) + 1)),
        guard=guard,
        k_scale=0.75 if layer.fp8 else 1.0,
        v_scale=1.25 if layer.fp8 else 1.0,
    )
    counts = [1] * len(cached) if new is None else new
    q = normal(sum(counts), layer.heads, layer.key_size)
    fresh = None if new is None else keys_and_values(sum(new), layer.dtype)
    return Batch(layer, kv, q, integers([0, *itertools.accumulate(counts)]), max(counts), fresh)


def _allocate(
    lengths: Sequence[int], page_size: int, generator: torch.Generator
) -> tuple[Guard, list[torch.Tensor]]:
    device = generator.device
    counts = [-(-length // page_size) for length in lengths]
    order = 1 + torch.randperm(sum(counts) + SPARE_PAGES, generator=generator, device=device)
    tags = torch.zeros((len(order) + 1, 2), dtype=torch.int64, device=device)
    claims = torch.zeros((len(lengths) + 1, CLAIM_WORDS), dtype=torch.int64, device=device)
    lists = []
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True), 1):
        pages, order = order[:count], order[count:]
        # Owners differ only above bit 32, and use the sign bit, so a narrowed comparison would show.
        owner, serial = -(row << 40) + 7, row
        claims[row, 0], claims[row, 1] = owner, serial
        tags[pages, 0] = owner
        tags[pages, 1] = (serial << POSITION_BITS) + torch.arange(len(pages), device=device)
        lists.append((pages[:, None] * page_size + torch.arange(page_size, device=device)).flatten()[:length])
    return Guard(tags, claims, torch.zeros_like(claims[:, 0]).contiguous(), page_size), lists
