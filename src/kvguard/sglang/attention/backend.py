"""SGLang's Triton backend, with kernels that check every slot they load.

SGLang still builds the lists of slots and stores new KV. Only its two kernel calls are replaced, and
every other way from this backend to the pool is refused.
"""

from typing import Any, NoReturn

import torch
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from torch import Tensor

from kvguard.errors import UnguardedError
from kvguard.sglang.attention.support import check_options, refuse
from kvguard.sglang.pools import layouts
from kvguard_kernels import Guard, PagedKV, Splits, decode_attention, extend_attention

_UNCHECKED_KERNELS = (
    "extend_attention_fwd_unified",
    "dense_prefill_attention_fwd",
    "verify_splitkv_fwd",
    "verify_shared_kv_fwd",
)


class GuardedAttnBackend(TritonAttnBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        ledger = layouts.ledger_of(runner)
        ledger.fused = True
        self._guard = Guard(ledger.tags, ledger.claims, ledger.flags, ledger.page_size)
        uncompiled: Any = torch.compiler.disable
        self.decode_attention_fwd = uncompiled(self._decode)
        self.extend_attention_fwd = uncompiled(self._extend)
        for name in _UNCHECKED_KERNELS:
            setattr(self, name, _unchecked)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._note_requests(forward_batch)
        super().init_forward_metadata(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._note_requests(forward_batch)
        super().init_forward_metadata_out_graph(forward_batch, in_capture)

    def _note_requests(self, batch: Any) -> None:
        # At a graph's capture these are the runner's own buffers, which it refills before each replay.
        self._rows = batch.req_pool_indices
        self._ends = batch.seq_lens if batch.forward_mode.is_decode_or_idle() else batch.extend_prefix_lens

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if k is None or forward_batch.mha_one_shot or forward_batch.attn_attend_prefix_cache is not None:
            refuse(["keys and values that are gathered from the pool outside its kernels"])
        return super().forward_extend(q, k, v, layer, forward_batch, *args, **kwargs)

    def _decode(
        self,
        q: Tensor,
        k_pool: Tensor,
        v_pool: Tensor,
        out: Tensor,
        indptr: Tensor,
        indices: Tensor,
        partial_values: Tensor,
        partial_weights: Tensor,
        split_counts: Tensor,
        max_splits: int,
        scale: float,
        k_scale: float,
        v_scale: float,
        logit_cap: float = 0.0,
        use_pdl: bool = False,
        **options: Any,
    ) -> None:
        check_options(options)
        batch = len(q)  # a graph's scratch is sized for the largest batch
        decode_attention(
            q,
            PagedKV(k_pool, v_pool, indptr, indices, self._ends, self._rows, self._guard, k_scale, v_scale),
            scale=scale,
            logit_cap=logit_cap or 0.0,
            splits=Splits(split_counts[:batch], partial_values[:batch], partial_weights[:batch]),
            out=out,
            dependent_launch=use_pdl,
        )

    def _extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        k_pool: Tensor,
        v_pool: Tensor,
        q_indptr: Tensor,
        indptr: Tensor,
        indices: Tensor,
        custom_mask: Tensor | None,
        causal: bool,
        mask_indptr: Tensor | None,
        max_new_tokens: int,
        k_scale: float,
        v_scale: float,
        scale: float,
        logit_cap: float = 0.0,
        sliding_window_size: int = -1,
        **options: Any,
    ) -> None:
        check_options(options | {"custom_mask": custom_mask, "attention that is not causal": not causal})
        # When no request has a prefix, an MLA model attends in expanded heads, which its pool does not have.
        expanded = k.shape[1:] != k_pool.shape[1:] and len(indices) == 0
        prefix = PagedKV(
            k_pool, v_pool, indptr, indices, self._ends, self._rows, self._guard, k_scale, v_scale
        )
        extend_attention(
            q,
            k,
            v,
            q_indptr,
            max_new_tokens,
            None if expanded else prefix,
            scale=scale,
            logit_cap=logit_cap or 0.0,
            window=sliding_window_size if sliding_window_size > 0 else None,
            out=out,
        )


def _unchecked(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnguardedError("--attention-backend kvguard: SGLang chose a kernel that does not check pages")
