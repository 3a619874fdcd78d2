"""Decode and extend compute attention, and compute it from nothing but the request's own bytes."""

import dataclasses
import importlib.util
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvguard_kernels import Splits, extend_attention
from kvguard_kernels.testing.attention import reference, relative_error
from kvguard_kernels.testing.batches import Layer, random_batch

# The interpreter reports each NaN and overflow, and these tests plant them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

_spec = importlib.util.spec_from_file_location("stock", Path(__file__).parents[2] / "bench" / "stock.py")
stock = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(stock)

FP16 = torch.float16
LAYERS = {
    "gqa128-bf16": Layer(4, 2, 128, 128),
    "gqa128-fp8-page16": Layer(4, 1, 128, 128, fp8=True, page_size=16),
    "gqa64-fp16-window-cap": Layer(3, 1, 64, 64, FP16, page_size=3, window=37, logit_cap=2.0),
    "gqa256-fp8-window": Layer(2, 1, 256, 256, FP16, fp8=True, page_size=64, window=8),
    "mha80-fp8-cap": Layer(2, 2, 80, 80, fp8=True, logit_cap=30.0),
    "mha192-values128": Layer(1, 1, 192, 128, FP16),
    "mla-bf16-17-heads": Layer(17, 1, 576, 512, page_size=4),
    "mla-fp8": Layer(2, 1, 576, 512, fp8=True),
}
# The worst token's relative L2 error, against float64 and against SGLang's kernels.
TOLERANCES = {"fp16": (1e-3, 1e-3), "bf16": (8e-3, 8e-3), "fp8": (1e-1, 4e-2)}
EXAMPLES = max(3, settings.default.max_examples // 10)

every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
both_modes = pytest.mark.parametrize("new", [None, [3, 9, 2]], ids=["decode", "extend"])


def splits_for(batch, counts):
    room = max(3, *counts)  # mostly the same, since each size is a kernel to compile
    splits = Splits.even(room, len(counts), batch.layer.heads, batch.layer.value_size, batch.q.device)
    splits.counts.copy_(torch.tensor(counts))
    splits.values.fill_(float("nan"))
    splits.weights.fill_(float("nan"))
    return splits


def assert_matches(batch, counts):
    layer = batch.layer
    exact, like_stock = TOLERANCES["fp8" if layer.fp8 else "fp16" if layer.dtype == FP16 else "bf16"]
    result = batch.attend(splits_for(batch, counts))
    assert relative_error(result, reference(batch)) < exact
    assert relative_error(result, stock.attend(batch, splits_for(batch, counts))) < like_stock
    assert not batch.kv.guard.flags.any()


@every_layer
@settings(max_examples=EXAMPLES)
@given(
    st.lists(st.tuples(st.integers(1, 140), st.integers(1, 3)), min_size=1, max_size=3), st.integers(0, 99)
)
@example(requests=[(97, 2), (32, 3), (1, 1)], seed=0)
def test_decode_matches_float64_and_stock(device, layer, requests, seed):
    lengths, counts = zip(*requests, strict=True)
    assert_matches(random_batch(layer, lengths, device=device, seed=seed), counts)


@every_layer
@settings(max_examples=EXAMPLES)
@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(1, 70)), min_size=1, max_size=2), st.integers(0, 99)
)
@example(requests=[(65, 70), (0, 3)], seed=0)
def test_extend_matches_float64_and_stock(device, layer, requests, seed):
    if layer.heads > 16 and device == "cpu":  # the interpreter runs stock's heads one by one
        requests = [(cached % 40, 1 + new % 4) for cached, new in requests[:1]]
    cached, new = zip(*requests, strict=True)
    assert_matches(random_batch(layer, cached, new, device, seed), [1] * len(new))


def test_decode_merges_more_splits_than_one_block_holds(device):
    batch = random_batch(Layer(2, 1, 192, 192), [34 * 32 - 5], device=device)
    assert relative_error(batch.attend(splits_for(batch, [34])), reference(batch)) < TOLERANCES["bf16"][0]


def test_split_counts_beyond_the_scratch_are_clamped(device):
    batch = random_batch(Layer(2, 1, 64, 64), [100, 100], device=device)
    splits = splits_for(batch, [3, 1])
    expected = batch.attend(splits)
    splits.counts.copy_(torch.tensor([1000, -1]))
    assert torch.equal(batch.attend(splits), expected)


def test_extend_without_a_pool_equals_extend_over_empty_lists(device):
    batch = random_batch(LAYERS["mha192-values128"], [0, 0], [40, 3], device)
    alone = extend_attention(batch.q, *batch.new, batch.q_indptr, 40, None, scale=batch.layer.scale)
    assert relative_error(alone, batch.attend()) < 1e-3


def test_extend_applies_the_window_to_a_whole_prefix(device):
    whole = random_batch(Layer(2, 1, 64, 64), [200], [5], device)
    batch = dataclasses.replace(whole, layer=dataclasses.replace(whole.layer, window=20))
    assert relative_error(batch.attend(), reference(batch)) < TOLERANCES["bf16"][0]


@every_layer
@both_modes
def test_foreign_and_unused_bytes_change_no_output_bit(device, layer, new):
    def fresh():
        return random_batch(layer, [33, 5, 17], new, device)

    def attend(batch):
        return batch.attend(splits_for(batch, [2, 2, 1])).view(torch.int16)

    clean = attend(fresh())
    # 0xFF is a NaN in all three formats, and 0x7E is near their largest numbers.
    for request, byte in [(0, 0xFF), (1, 0xFF), (2, 0x7E)]:
        batch = fresh()
        own = batch.tokens(request)
        spans = [(batch.kv.k, batch.slots(request)), (batch.kv.v, batch.slots(request)), (batch.q, own)]
        for tensor, kept in spans + [(tensor, own) for tensor in batch.new or ()]:
            foreign = torch.ones(len(tensor), dtype=torch.bool, device=device)
            foreign[kept] = False
            tensor.view(torch.uint8)[foreign] = byte
        result = attend(batch)
        assert torch.equal(result[own], clean[own])
        other = batch.tokens((request + 1) % 3)
        assert not torch.equal(result[other], clean[other]), "the bytes must reach those who own them"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["gqa128-bf16", "mla-bf16-17-heads"])
def test_long_ragged_batches_match(name):
    lengths = [8192, 1, 4097, 700, 2048]
    assert_matches(random_batch(LAYERS[name], lengths, device="cuda"), [8, 8, 5, 2, 8])
    assert_matches(random_batch(LAYERS[name], lengths, [300, 1, 17, 129, 64], "cuda"), [1] * 5)
