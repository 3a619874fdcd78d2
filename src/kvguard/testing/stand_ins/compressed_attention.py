"""A small attention layer that uses DeepSeek V4's pool as SGLang's GPU kernels do.

It reads and writes the same buffers, at the same pages and slots, and SGLang's own functions compute its
page table, its windows and its rings' places. The arithmetic is simpler, and a slot holds plain floats.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.attention.dsv4.attn_metadata_kernels import (
    BuildCausalSwaPageIndices,
    BuildPageTablePositions,
)

_WIDTH = 32
"""As many floats as fit into a slot of the indexer's."""
_WINDOW, _PAGE, _TOP = 128, 256, 8


class Span(NamedTuple):
    """One request's tokens in a forward."""

    pool: Any
    table: torch.Tensor
    row: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor

    def indices(self, builder: Any, **arguments: Any) -> Any:
        return builder.execute(
            req_to_token=self.table,
            req_pool_indices_repeated=self.row.expand(len(self.positions)),
            seq_lens_casual=self.positions + 1,
            swa_window=_WINDOW,
            **arguments,
        )


class Layer(torch.nn.Module):
    def __init__(self, hidden: int, number: int, ratio: int) -> None:
        super().__init__()
        self._number, self._ratio = number, ratio
        seeded = torch.Generator().manual_seed(number)
        self._into = torch.randn(hidden, 7 * _WIDTH, generator=seeded) / hidden**0.5
        self._out = torch.randn(_WIDTH, hidden, generator=seeded) / _WIDTH**0.5

    def forward(self, x: torch.Tensor, span: Span) -> torch.Tensor:
        q, index_q, _, inputs, index_inputs = self._project(x)
        pool, ratio, number = span.pool, self._ratio, self._number
        self.store(x, pool, pool.translate_loc_from_full_to_swa(span.slots))
        mapping = pool.full_to_swa_index_mapping
        window = span.indices(
            BuildCausalSwaPageIndices, full_to_swa_mapping=mapping, page_index_aligned_size=_WINDOW
        )
        kv = _slots(pool.get_swa_raw_buffer(number), _PAGE)[window // _PAGE, window % _PAGE]
        kv = kv.masked_fill(window[..., None] < 0, 0)
        mixed = _weights((kv @ q[..., None])[..., 0], window >= 0)[:, None].matmul(kv)[:, 0]
        if ratio:
            states = pool.get_attention_compress_states(number)
            entries = self._compress(inputs, states, pool.get_extra_key_buffer(number), span)
            scores, seen = q @ entries.T, torch.arange(len(entries)) < (span.positions[:, None] + 1) // ratio
            if ratio == 4:
                states = pool.get_indexer_compress_states(number)
                keys = self._compress(index_inputs, states, pool.get_index_k_with_scale_buffer(number), span)
                ranks = (index_q @ keys.T).masked_fill(~seen, -torch.inf)
                newest = torch.arange(len(keys)) == seen.sum(1, keepdim=True) - 1
                seen &= newest | (ranks >= ranks.topk(min(_TOP, len(keys))).values[:, -1:])
                scores += ranks
            mixed += _weights(scores, seen) @ entries
        return torch.addmm(x, mixed, self._out)

    def store(self, x: torch.Tensor, pool: Any, window_slots: torch.Tensor) -> None:
        """Write each token's KV, unless its slot is -1."""
        slots = window_slots[window_slots >= 0]
        kv = _slots(pool.get_swa_raw_buffer(self._number), _PAGE)
        kv[slots // _PAGE, slots % _PAGE] = self._project(x)[2][window_slots >= 0]

    def _project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return two queries, the KV, and a value with its score for each of two compressors."""
        return tuple((normed(x) @ self._into).split_with_sizes([_WIDTH] * 3 + [2 * _WIDTH] * 2, 1))

    def _compress(self, inputs: torch.Tensor, states: Any, buffer: torch.Tensor, span: Span) -> torch.Tensor:
        """Write the entries that these tokens complete, keep the newest inputs, and return all entries."""
        ratio, positions, ring = self._ratio, span.positions, states.kv_score_buffer.kv_score[:, : 2 * _WIDTH]
        first, end = int(positions[0]), int(positions[-1]) + 1
        reach = 8 if ratio == 4 else ratio  # entries of ratio 4 overlap
        oldest = max(first // ratio * ratio + ratio - reach, 0)
        known = torch.cat([ring[_places(states, span, torch.arange(oldest, first))], inputs])
        completes = (positions + 1) % ratio == 0
        parts = positions[completes, None] - torch.arange(reach)
        values, scores = known[(parts - oldest).clamp(min=0)].chunk(2, 2)
        weights = scores.masked_fill(parts[..., None] < 0, -torch.inf).softmax(1)
        size, slots = _PAGE // ratio, span.slots[completes] // ratio
        entries = _slots(buffer, size)
        entries[slots // size, slots % size] = normed((values * weights).sum(1))

        kept = positions >= end - states.ring_size
        if ratio == 4:  # a page keeps its last inputs, for a request that adopts it
            kept |= positions % _PAGE >= _PAGE - ratio
        ring[_places(states, span, positions[kept])] = inputs[kept]
        pages = span.indices(BuildPageTablePositions, max_seq_len=end, page_size=_PAGE).page_table[0]
        return entries[pages].flatten(0, 1)[: end // ratio]


def spans(batch: Any, pool: Any, table: torch.Tensor) -> Iterator[tuple[slice, Span]]:
    """Yield each request's place among the batch's tokens, and its span. Padding is left out."""
    rows, mode, start = batch.req_pool_indices, batch.forward_mode, 0
    if mode.is_idle():
        return
    even = mode.is_decode() or mode.is_target_verify()
    counts = [len(batch.positions) // len(rows)] * len(rows) if even else batch.extend_seq_lens.tolist()
    for row, count in zip(rows, counts, strict=False):
        at, start = slice(start, start + count), start + count
        if row and count:
            yield at, Span(pool, table, row, batch.positions[at].long(), batch.out_cache_loc[at].long())


def normed(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def _places(states: Any, span: Span, positions: torch.Tensor) -> Any:
    if states.request_scoped:
        return states.translate_from_req_position_to_state_loc(span.row, positions)
    window_slots = span.pool.translate_loc_from_full_to_swa(span.table[span.row, positions])
    return states.translate_from_swa_loc_to_state_loc(window_slots)


def _slots(buffer: torch.Tensor, size: int) -> torch.Tensor:
    """View a buffer of bytes as [pages, slots, floats]."""
    return torch.unflatten(buffer.view(torch.float32)[:, : size * _WIDTH], 1, (size, _WIDTH))


def _weights(scores: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    return (scores / 3).masked_fill(~seen, -torch.inf).softmax(1).nan_to_num()
