"""`--attention-backend dsa` in torch, for DeepSeek V3.2 and GLM 5, on SGLang's own pool and in its formats.

The indexer keeps a small FP8 key for each token, and picks for each query the positions that score highest.
Attention then reads only those. Both find a request's pages through its row, as the GPU's kernels do.
"""

from typing import Any

import torch
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.speculative import draft_utils
from torch.nn.functional import pad

from kvguard.errors import UnguardedError
from kvguard.sglang import fp8


def install() -> None:
    attention_registry.register_attention_backend("dsa")(SparseBackend)
    dsa_indexer.Indexer.forward_native = _index
    factory = draft_utils.DraftBackendFactory
    factory._create_dsa_prefill_backend = lambda made: ("dsa", SparseBackend(made.draft_model_runner))
    factory._create_dsa_decode_backend = lambda made: ("dsa", _DraftSteps(made))
    torch.cuda.synchronize = lambda *_, **__: None  # the pool calls it around each copy to the host


class SparseBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool

    def update_verify_buffers_to_fill_after_draft(self, *_: Any) -> None:
        """A chain of drafts needs no mask."""

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        batch: Any,
        save_kv_cache: bool,
        q_rope: torch.Tensor,
        k_rope: torch.Tensor,
        topk_indices: torch.Tensor,
    ) -> torch.Tensor:
        if batch.forward_mode.is_idle():
            return q.new_zeros(len(q), layer.tp_q_head_num * layer.v_head_dim)
        pool, latent, chosen = self.token_to_kv_pool, layer.v_head_dim, topk_indices.long()
        buffer, new = pool.get_key_buffer(layer.layer_id)[:, 0], torch.cat([k, k_rope], -1)[:, 0]
        stored = (
            fp8.pack(new, latent) if pool.dsa_kv_cache_store_fp8 else new.to(pool.dtype).view(torch.uint8)
        )
        buffer.view(torch.uint8)[batch.out_cache_loc] = stored
        slots = self.req_to_token_pool.req_to_token[_rows(batch, len(q))[:, None], chosen.clamp(min=0)]
        read = buffer.view(torch.uint8)[slots]
        keys = fp8.unpack(read, latent) if pool.dsa_kv_cache_store_fp8 else read.view(pool.dtype).float()
        scores = torch.cat([q, q_rope], -1).float() @ keys.mT * layer.scaling
        weights = scores.masked_fill(chosen[:, None] < 0, -torch.inf).softmax(-1).nan_to_num(0)
        return torch.matmul(weights, keys[..., :latent]).flatten(1).to(q.dtype)


class _DraftSteps:
    """One backend for each step of drafting."""

    def __init__(self, made: Any) -> None:
        if made.topk != 1:
            raise UnguardedError("on a CPU, sparse attention needs --speculative-eagle-topk 1")
        self.attn_backends = [SparseBackend(made.draft_model_runner)] * made.speculative_num_steps

    def init_forward_metadata(self, batch: Any) -> None:
        """There is none."""


def _index(
    indexer: Any,
    x: torch.Tensor,
    q_lora: torch.Tensor,
    positions: torch.Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
) -> torch.Tensor:
    """Store the new tokens' keys, and return each token's best positions, with -1 for none."""
    batch = forward_batch
    chosen = torch.full((len(x), indexer.index_topk), -1, dtype=torch.int32)
    if batch.forward_mode.is_idle():
        return chosen
    backend, width, rotary = get_attn_backend(), indexer.head_dim, indexer.rope_head_dim
    query = indexer.wq_b(q_lora)[0].view(len(x), -1, width)
    key = indexer.k_norm(indexer.wk(x)[0])[:, None]
    query[..., :rotary], key[..., :rotary] = indexer.rotary_emb(
        positions, query[..., :rotary].clone(), key[..., :rotary].clone()
    )
    gates = x.float() @ indexer.weights_proj.weight.float().T

    # A page has all its keys first, and then their scales.
    size = backend.token_to_kv_pool.page_size
    pages = backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id)
    keys = torch.unflatten(pages[:, : size * width], 1, (size, width))
    scales = pages[:, size * width :].view(torch.float32)[..., None]
    new = batch.out_cache_loc // size, batch.out_cache_loc % size
    keys[new], scales[new] = fp8.quantize_groups(key[:, 0])

    rows = _rows(batch, len(x))
    for row in sorted(set(rows.tolist())):
        own, length = rows == row, int(positions[rows == row].max()) + 1
        slots = backend.req_to_token_pool.req_to_token[row, :length]
        read = fp8.dequantize_groups(keys[slots // size, slots % size], scales[slots // size, slots % size])
        scores = ((query[own].float() @ read.T).relu() * gates[own, :, None]).sum(1)
        scores.masked_fill_(torch.arange(length) > positions[own, None], -torch.inf)
        # Stable, so that a tie ends the same way in every batch.
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : indexer.index_topk]
        chosen[own, : best.shape[1]] = best.masked_fill(best > positions[own, None], -1).int()
    return chosen


def _rows(batch: Any, tokens: int) -> torch.Tensor:
    """Return each token's row. Padding gets row 0."""
    if batch.forward_mode.is_extend_without_speculative():
        counts = batch.extend_seq_lens
    else:
        counts = 1 if batch.forward_mode.is_decode() else batch.spec_info.num_tokens_per_req
    rows = batch.req_pool_indices.repeat_interleave(counts)
    return pad(rows, (0, tokens - len(rows)))
