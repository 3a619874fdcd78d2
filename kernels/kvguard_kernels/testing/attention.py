"""Attention in plain float64 torch, on the very numbers that a batch stores."""

import torch

from kvguard_kernels.testing.batches import Batch


def reference(batch: Batch) -> torch.Tensor:
    return torch.cat([_attend(batch, request) for request in range(len(batch.kv.rows))])


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the worst token's L2 error, relative to that token's L2 norm. NaN stays NaN."""
    difference = (result.double() - expected.double()).flatten(1).norm(dim=1)
    return float((difference / expected.double().flatten(1).norm(dim=1).clamp_min(1e-30)).max())


def _attend(batch: Batch, request: int) -> torch.Tensor:
    layer, kv, slots, tokens = batch.layer, batch.kv, batch.slots(request), batch.tokens(request)
    q = batch.q[tokens].double()
    k, v = kv.k[slots].double() * kv.k_scale, kv.v[slots].double() * kv.v_scale
    if batch.new is not None:
        k, v = torch.cat([k, batch.new[0][tokens].double()]), torch.cat([v, batch.new[1][tokens].double()])

    score = torch.einsum("qhgd,khd->hgqk", torch.unflatten(q, 1, (layer.kv_heads, -1)), k) * layer.scale
    if layer.logit_cap:
        score = layer.logit_cap * torch.tanh(score / layer.logit_cap)
    position = torch.arange(len(k), device=k.device)
    if batch.new is not None:
        behind = position[len(slots) :, None] - position
        score = score.masked_fill((behind < 0) | (behind > (layer.window or len(k))), float("-inf"))
    return torch.einsum("hgqk,khd->qhgd", score.softmax(-1), v).flatten(1, 2)
