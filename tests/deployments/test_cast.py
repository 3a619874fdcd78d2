"""The cast from BF16 to FP8 on SGLang's real pools, and what a sparse model's draft carries between steps."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvguard.testing.harness import Harness

# isort: split
from sglang.srt.layers.attention.dsa import utils
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

from kvguard.pages.checksum import Checksums
from kvguard.sglang import fp8
from kvguard.sglang.features.disaggregation import cast
from kvguard.sglang.features.sparse.hooks import HOOKS

PAGE, PAGES, LAYERS = 4, 12, 2


class Model(torch.nn.ModuleList):
    def load_kv_cache_scales(self, path):
        for layer, scale in zip(self, json.loads(path.read_text()), strict=True):
            layer.k_scale = layer.v_scale = scale


def pool_of(dtype):
    sizes = {"head_num": 2, "head_dim": 8, "layer_num": LAYERS}
    return MHATokenToKVPool(PAGE * (PAGES - 1), PAGE, dtype, device="cpu", enable_memory_saver=False, **sizes)


def by_page(pool):
    return [buffer.view(PAGES, -1) for buffer in (*pool.k_buffer, *pool.v_buffer)]


@pytest.fixture
def model():
    Harness(None)  # SGLang's pools read the arguments that this publishes
    return Model(RadixAttention(2, 8, 1.0, 2, layer) for layer in range(LAYERS))


def sending(model, name, settings):
    """Return a BF16 pool of random KV, its cast, and a manager whose sends are copied to `arrived`."""
    pool = pool_of(torch.bfloat16)
    for number, buffer in enumerate(by_page(pool)):
        buffer.copy_(torch.randn(buffer.shape, generator=torch.Generator().manual_seed(number)) * 3)
    runner = SimpleNamespace(model=model, token_to_kv_pool=pool)
    caster = cast.Cast(name, by_page(pool), cast.conversions(runner, name, settings.get))
    args = SimpleNamespace(kv_data_ptrs=pool.get_contiguous_buf_infos()[0])
    arrived = pool_of(cast.DTYPES[name])

    def send(session, pages, to, at):
        for staged, buffer in zip(caster._staged, by_page(arrived), strict=True):
            buffer[at] = staged[pages]
        return 0

    peer = SimpleNamespace(dst_kv_item_lens=arrived.get_contiguous_buf_infos()[2])
    manager = SimpleNamespace(send_kvcache=send, kv_args=args, decode_kv_args_table={"peer": peer})
    caster.attach(manager, args)
    return pool, caster, manager, arrived


@pytest.mark.parametrize("name", cast.DTYPES)
@pytest.mark.parametrize("source", ["none", "checkpoint", "file"])
def test_pages_arrive_as_the_decode_server_would_have_written_them(model, tmp_path, name, source):
    scales, settings = [(None, None)] * LAYERS, {"attention_backend": "fa3"}
    if source == "checkpoint":
        scales = [(torch.tensor(0.3), torch.tensor(0.07)), (torch.tensor(1.9), torch.tensor(0.5))]
        for layer, pair in zip(model, scales, strict=True):
            layer.k_scale, layer.v_scale = pair
    elif source == "file":
        scales, settings["quantization_param_path"] = [(0.3, 0.3), (1.9, 1.9)], tmp_path / "scales.json"
        settings["quantization_param_path"].write_text("[0.3, 1.9]")
    pool, caster, manager, arrived = sending(model, name, settings)
    assert all((layer.k_scale is None) == (source != "checkpoint") for layer in model)
    written, slots = pool_of(cast.DTYPES[name]), torch.arange(PAGE * PAGES)
    for layer, k, v, pair in zip(model, pool.k_buffer, pool.v_buffer, scales, strict=True):
        written.set_kv_buffer(layer, slots, k.clone(), v.clone(), *pair)

    pages, at = np.array([7, 1, 2, 11, 5, 3, 9]), np.arange(2, 9)  # more than the staging buffers hold
    assert manager.send_kvcache("peer", pages, None, at) == 0
    assert all(torch.equal(a[at], w[pages]) for a, w in zip(by_page(arrived), by_page(written), strict=True))
    assert caster.sums(pages) == Checksums(by_page(arrived)).of(torch.tensor(at)).numpy().tobytes()
    assert not any(staged.any() for staged in caster._staged)


def test_nothing_is_sent_to_a_server_with_other_pages(model, caplog):
    _, _, manager, arrived = sending(model, "fp8_e4m3", {})
    manager.decode_kv_args_table["peer"].dst_kv_item_lens[-1] //= 2
    for send in (manager.send_kvcache, manager.send_kvcache_slice):
        assert send("peer", np.array([1]), None, np.array([1])) != 0
    assert not any(buffer.any() for buffer in by_page(arrived))
    assert cast.VARIABLE in caplog.text


def test_values_beyond_fp8s_range_and_empty_rows_give_no_nan():
    assert fp8.plain(torch.tensor([1e4]), torch.float8_e4m3fn).view(torch.float8_e4m3fn).item() == 448
    assert not fp8.unpack(fp8.pack(torch.zeros(1, 576), 512), 512).any()


def test_a_draft_that_reuses_its_indexers_choice_gets_positions_and_never_slots(model):
    fuse = HOOKS[f"{utils.__name__}.should_use_dsa_fused_topk"]
    stock = getattr(utils.should_use_dsa_fused_topk, "__wrapped__", utils.should_use_dsa_fused_topk)
    assert (stock(True), fuse(stock, True), fuse(stock, False)) == (True, False, True)
