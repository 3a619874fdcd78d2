"""What a kernel would silently misread is refused by name, before any launch."""

from dataclasses import replace

import pytest
import torch

from kvguard_kernels import Splits, decode_attention, extend_attention
from kvguard_kernels.testing.batches import Layer, random_batch

LAYER = Layer(4, 2, 64, 64)
CPU = torch.device("cpu")


@pytest.mark.parametrize("new", [None, [2]], ids=["decode", "extend"])
@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (replace(LAYER, dtype=torch.float32), "torch.float32"),
        (replace(LAYER, key_size=32), "head sizes 32"),
        (replace(LAYER, value_size=512), r"512 \(values\)"),
        (replace(LAYER, heads=3), "3 query heads cannot share 2"),
        (replace(LAYER, logit_cap=float("nan")), "logit_cap is nan"),
    ],
)
def test_unsupported_layer(layer, cause, new):
    with pytest.raises(ValueError, match=cause):
        random_batch(layer, [3], new).attend()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda kv: {"k": kv.k.to(torch.float8_e5m2)}, "k is torch.float8_e5m2"),
        (lambda kv: {"k": kv.k[..., ::2]}, "k must be contiguous in its last"),
        (lambda kv: {"v": kv.v[:2]}, "v has shape"),
        (lambda kv: {"indices": kv.indices[::2]}, "indices must be contiguous"),
        (lambda kv: {"indptr": kv.indptr[:1]}, r"indptr has shape \[1\]; it must be \[2\]"),
        (lambda kv: {"rows": kv.rows.to("meta")}, "rows is on meta"),
        (lambda kv: {"guard": replace(kv.guard, flags=kv.guard.flags[:1])}, "flags has shape"),
        (lambda kv: {"guard": replace(kv.guard, tags=kv.guard.tags.int())}, "tags is torch.int32"),
        (lambda kv: {"guard": replace(kv.guard, page_size=0)}, "page_size is 0"),
    ],
)
def test_malformed_pool_or_lists(change, cause):
    kv = random_batch(LAYER, [5]).kv
    with pytest.raises(ValueError, match=cause):
        replace(kv, **change(kv))


def test_latent_values_that_are_not_the_keys():
    kv = random_batch(Layer(2, 1, 576, 512), [2]).kv
    with pytest.raises(ValueError, match="v must be the view"):
        replace(kv, v=kv.v.clone())


def test_decode_arguments_that_disagree():
    batch = random_batch(LAYER, [5, 5])
    with pytest.raises(ValueError, match="1 queries for 2 requests"):
        decode_attention(batch.q[:1], batch.kv, scale=1.0)
    with pytest.raises(ValueError, match=r"pages of torch\.bfloat16"):
        decode_attention(batch.q.half(), batch.kv, scale=1.0)
    with pytest.raises(ValueError, match="out has shape"):
        decode_attention(batch.q, batch.kv, scale=1.0, out=batch.q[:1])
    with pytest.raises(ValueError, match=r"splits\.values has shape"):
        batch.attend(Splits.even(2, 2, 4, 128, CPU))
    with pytest.raises(ValueError, match="at least one split"):
        batch.attend(Splits.even(0, 2, 4, 64, CPU))


def test_extend_arguments_that_disagree():
    batch = random_batch(LAYER, [5], [2])
    tokens = (batch.q, *batch.new, batch.q_indptr)
    with pytest.raises(ValueError, match="window is 0"):
        extend_attention(*tokens, 2, batch.kv, scale=1.0, window=0)
    with pytest.raises(ValueError, match="max_new_tokens is 0"):
        extend_attention(*tokens, 0, batch.kv, scale=1.0)
    with pytest.raises(ValueError, match="q_indptr has shape"):
        extend_attention(*tokens, 2, random_batch(LAYER, [5, 5]).kv, scale=1.0)
    with pytest.raises(ValueError, match=r"prefix\.k has shape"):
        extend_attention(*tokens, 2, random_batch(replace(LAYER, kv_heads=1), [5]).kv, scale=1.0)
