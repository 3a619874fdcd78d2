"""MiniMax M3's two sparse attention kernels. SGLang's own model and backend call them, and write the pool."""

from typing import Any

import torch
from sglang.srt.layers.attention.minimax_sparse_ops import minimax_sparse
from torch.nn.functional import pad


def install() -> None:
    minimax_sparse.minimax_sparse_prefill = _prefill
    minimax_sparse.minimax_sparse_decode = _decode


def _prefill(*args: Any, **options: Any) -> tuple[torch.Tensor | None, torch.Tensor]:
    q, k, v, _, index_q, index_k, index_v, _, table, rows, bounds, lengths = args[:12]
    block, top = args[16:18]
    return _attend(q, index_q, (k, v, index_k, index_v), table[rows], bounds.diff(), lengths, block, top)


def _decode(*args: Any, **options: Any) -> tuple[torch.Tensor | None, torch.Tensor]:
    q, _, k, v, index_q, _, index_k, index_v, table, rows, lengths = args[:11]
    block, top = args[13:15]
    counts = torch.ones_like(lengths)
    return _attend(q, index_q, (k, v, index_k, index_v), table[rows], counts, lengths, block, top)


def _attend(
    queries: torch.Tensor,
    index_queries: torch.Tensor,
    caches: tuple[Any, ...],
    rows: torch.Tensor,
    counts: torch.Tensor,
    lengths: torch.Tensor,
    block: int,
    top: int,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Each query attends to its own block, and to the `top` blocks that hold the best index keys."""
    outputs, index_outputs, sizes = [], [], counts.tolist()
    for q, index_q, row, length in zip(
        queries.split_with_sizes(sizes),
        index_queries.split_with_sizes(sizes),
        rows,
        lengths.tolist(),
        strict=True,
    ):
        k, v, index_k, index_v = (None if c is None else c[row[:length]].to(q.dtype) for c in caches)
        keys = torch.arange(length)
        own = keys[length - len(q) :, None]
        scores = _scores(index_q, index_k, keys <= own)
        best = pad(scores.amax(0), (0, -length % block), value=-torch.inf).view(len(q), -1, block).amax(2)
        chosen = best >= best.topk(min(top, best.shape[1])).values[:, -1:]
        seen = (chosen[:, keys // block] | (keys // block == own // block)) & (keys <= own)
        outputs.append(_mix(_scores(q, k, seen), v))
        if index_v is not None:
            index_outputs.append(_mix(scores, index_v))
    return torch.cat(index_outputs) if index_outputs else None, torch.cat(outputs)


def _scores(q: torch.Tensor, k: Any, seen: torch.Tensor) -> torch.Tensor:
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))
    return scores.mul(q.shape[2] ** -0.5).masked_fill(~seen, -torch.inf)


def _mix(scores: torch.Tensor, v: Any) -> torch.Tensor:
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v.repeat_interleave(len(scores) // v.shape[1], 1))
