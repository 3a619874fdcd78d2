"""Whatever changes the slots that SGLang's page-table builders hand to attention gets a verdict.

A backend reads no row itself: it reads a table that one of these kernels builds from the rows and the window
mapping. Each entry of both is corrupted in turn, in several ways, and each real builder is run on the result.
"""

import functools
import importlib
import importlib.util
import itertools

import pytest
import torch

from kvguard_kernels import reference
from kvguard_kernels.gate import gate
from kvguard_kernels.report import REPORT_WORDS
from kvguard_kernels.testing.steps import FOREIGN_PAGE, FREE_PAGE, window_step
from kvguard_kernels.windows import check_windows

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this needs the interpreter")

STEPS = {
    # Each window begins inside a page, after one that may be freed.
    "decode": window_step(page_size=4, window=3, lengths=[10]),
    "decode into a new page": window_step(page_size=2, window=1, lengths=[5]),
    "extend": window_step(page_size=2, window=2, lengths=[8], starts=[5]),
    "page size 1": window_step(page_size=1, window=2, lengths=[4]),
}


def ops(name):
    pytest.importorskip("sglang")
    return importlib.import_module(f"sglang.kernels.ops.{name}")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def blank(*shape):
    return torch.full(shape, -7, dtype=torch.int32)


def length(step):
    return int(step.seq_lens[0])


def oldest(step):
    """Return the first position that a sliding-window layer attends to."""
    return max(0, (length(step) - 1 if step.spans is None else int(step.spans[0, 0])) - step.window)


def blank_tables(step):
    return (blank(1, -(-length(step) // step.page_size)) for _ in range(2))


def by_pages(step, table, window_table=None):
    """Return the slots that a paged backend reads in a full layer, and in a sliding-window one."""
    size, positions = step.page_size, torch.arange(length(step))
    full = (table[0, positions // size] * size + positions % size).tolist()
    return full, [] if window_table is None else by_pages(step, window_table)[0][oldest(step) :]


# Each builder takes a step of one request, and returns what `by_pages` does.


def flashinfer_and_triton(step):
    def build(start, mapping):
        out = blank(length(step) - start)
        ops("attention.kv_indices").create_flashinfer_kv_indices_triton[1,](
            *(step.req_to_token, step.rows, ints(len(out)), ints(0, len(out)), ints(start), out),
            step.req_to_token.stride(0),
            token_mapping=mapping,
        )
        return out.tolist()

    return build(0, None), build(oldest(step), step.mapping)


def chunked_prefix(step):
    out = blank(length(step))
    ops("attention.kv_indices").create_chunked_prefix_cache_kv_indices[1,](
        step.req_to_token, step.rows, ints(0), step.seq_lens, ints(0), out, step.req_to_token.stride(0)
    )
    return out.tolist(), []


def flashmla(step):
    table, _ = blank_tables(step)
    ops("attention.kv_indices").create_flashmla_kv_indices_triton[1, 1](
        *(step.req_to_token, step.rows, step.seq_lens, None, table),
        *(step.req_to_token.stride(0), table.stride(0), step.page_size),
    )
    return by_pages(step, table)


def fa3(step):
    table, window_table = blank_tables(step)
    ops("attention.metadata").normal_decode_set_metadata(
        *(blank(1), blank(2), table, step.req_to_token, step.rows, table.shape[1], step.seq_lens, 0),
        *(step.page_size, window_table, step.mapping),
    )
    return by_pages(step, table, window_table)


def fa3_draft_extend(step):
    table, window_table = blank_tables(step)
    written = step.out_cache_loc
    ops("attention.metadata").draft_extend_set_metadata(
        *(
            blank(1),
            blank(2),
            blank(2),
            table,
            step.req_to_token,
            step.rows,
            step.seq_lens,
            ints(len(written)),
        ),
        *(step.page_size, step.mapping, window_table, written, torch.empty_like(written)),
    )
    return by_pages(step, table, window_table)


def fa3_prefill_aware(step):
    table, count = ops("attention.pa_page_table")._build_pa_page_table(
        step.req_to_token, step.rows, step.seq_lens, ints(0, 1), step.window, 1, length(step), "cpu"
    )
    return table[0, : int(count)].tolist(), []


def trtllm_mha(step):
    table, window_table = blank_tables(step)
    ops("attention.trtllm_mha_page_table").build_trtllm_mha_page_table(
        step.req_to_token, step.rows, step.seq_lens, table, step.page_size, window_table, step.mapping
    )
    return by_pages(step, table, window_table)


def trtllm_mha_graph(step):
    table, window_table = blank_tables(step)
    ops("attention.trtllm_mha_graph_metadata").update_trtllm_mha_graph_metadata(
        req_pool_indices=step.rows,
        seq_lens=step.seq_lens,
        req_to_token=step.req_to_token,
        cache_seqlens=blank(1),
        cu_seqlens_k=blank(2),
        page_table=table,
        bs=1,
        seqlen_offset=0,
        max_seq_pages=table.shape[1],
        page_size=step.page_size,
        swa_mapping=step.mapping,
        swa_page_table=window_table,
    )
    return by_pages(step, table, window_table)


def aiter(step):
    table, window_table = blank_tables(step)
    ops("attention.aiter_unified_page_table").scatter_req_to_token_to_page_table_kernel[1, 1](
        *(step.req_to_token, step.rows, step.seq_lens, table, step.req_to_token.stride(0), table.stride(0)),
        *(window_table, step.mapping, 0, step.page_size, 16, True),
    )
    return by_pages(step, table, window_table)


def dsa(step):
    # Its launcher insists on CUDA tensors. The indexer reads by pages, and attention a choice of the slots.
    kernel = ops("attention.dsa.metadata")._fused_dsa_decode_metadata_kernel
    (table, _), slots = blank_tables(step), blank(1, length(step))
    kernel[2,](
        *(step.seq_lens, step.rows, step.req_to_token, blank(1), blank(2), slots, blank(1), blank(2), table),
        **{name: 1 for name in kernel.arg_names if "stride" in name}
        | {"req_to_token_stride_0": step.req_to_token.stride(0)},
        **{"v2p": table, "num_v_pages": 0, "HAS_V2P": False} if "v2p" in kernel.arg_names else {},
        bs=1,
        max_len=length(step),
        dsa_index_topk=2048,
        physical_page_size=step.page_size,
        HAS_REAL_PAGE_TABLE=True,
        HAS_PAGE_TABLE_1=True,
        BLOCK_BS=1,
        BLOCK_N=16,
    )
    return by_pages(step, table)[0] + slots[0].tolist(), []


def eagle_draft(step):
    out, before = blank(length(step)), step.seq_lens - 1
    ops("speculative.cache_locs").generate_draft_decode_kv_indices[1, 1, 1](
        *(step.rows, step.req_to_token, before, out, blank(2), before),
        *(step.req_to_token.stride(0), len(out), 2, 1, 1, 1, step.page_size),
    )
    return out.tolist(), []


def mla_window(step):
    if importlib.util.find_spec(f"{ops('attention').__name__}.mla_window_indices") is None:
        pytest.skip("this SGLang has no such builder")
    slots, count = ops("attention.mla_window_indices").mla_window_sparse_indices(
        req_to_token=step.req_to_token,
        req_pool_indices=step.rows,
        positions=step.seq_lens - 1,
        window_left=step.window,
        dcp_size=1,
        dcp_rank=0,
        page_size=step.page_size,
    )
    return slots[0, : int(count)].tolist(), []


BUILDERS = [
    *(flashinfer_and_triton, chunked_prefix, flashmla, fa3, fa3_draft_extend, fa3_prefill_aware),
    *(trtllm_mha, trtllm_mha_graph, aiter, dsa, eagle_draft, mla_window),
]


def check(step, kernels=True):
    """Run both checks on the step, in place, and say whether there is a verdict."""
    report = torch.empty((1, 2, REPORT_WORDS), dtype=torch.int64)
    (gate if kernels else reference.gate)(*step.for_gate(), out=report[:, :1])
    (check_windows if kernels else reference.check_windows)(*step.for_windows(), out=report[:, 1:])
    return bool(report[:, :, :2].any())


@functools.cache
def corruptions(name):
    """Return (what was changed, the corrupt step, the step after the checks, whether they gave a verdict)."""
    sound, found = STEPS[name], []
    size, row = sound.page_size, sound.req_to_token[1, : length(sound)].long()
    for table, position in itertools.product(("row", "mapping"), range(len(row))):
        values = row if table == "row" else sound.mapping[row]
        wrong = {
            "foreign": FOREIGN_PAGE * size + position % size,
            "free": FREE_PAGE * size + position % size,
            "own": int(values[position - size]),
            "neighbour": int(values[position]) ^ 1,
        }
        for kind, value in wrong.items():
            step = sound.copy()
            if table == "row":
                step.req_to_token[1, position] = min(value, len(step.mapping) - 1)
            else:
                step.mapping[row[position]] = value
            after = step.copy()
            # The interpreter is slow, and other tests show that the references equal the kernels.
            found.append(((table, position, kind), step, after, check(after, kernels=kind == "foreign")))
    return found


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("build", BUILDERS)
def test_there_is_a_verdict_whenever_the_slots_that_attention_reads_change(build, name):
    sound = STEPS[name]
    right, row = build(sound), sound.req_to_token[1, : length(sound)]
    assert not check(sound.copy(), kernels=build is BUILDERS[0])
    assert set(right[0]) <= set(row.tolist()) and right[1] in (
        [],
        sound.mapping[row[oldest(sound) :]].tolist(),
    )

    caught = set()
    for (table, position, kind), step, after, verdict in corruptions(name):
        # A builder is slow, so of the corruptions that have a verdict it sees only the most harmful.
        if (verdict and kind != "foreign") or (table == "mapping" and not right[1]) or build(step) == right:
            continue
        if verdict:
            caught.add(table)
            assert FOREIGN_PAGE not in {slot // step.page_size for slot in itertools.chain(*build(after))}
        else:
            # A new page's only slot may be mapped to any free page: that page becomes the request's own.
            assert (table, position, kind, position % step.page_size) == ("mapping", len(row) - 1, "free", 0)
            assert torch.equal(after.window_tags[FREE_PAGE], after.tags[row[-1] // step.page_size])
    assert caught == ({"row", "mapping"} if right[1] else {"row"})


@pytest.mark.parametrize("build", [trtllm_mha, trtllm_mha_graph, fa3, aiter])
def test_checking_only_the_windows_own_positions_would_miss_a_foreign_page(build):
    step = window_step(page_size=64, window=127, lengths=[300])
    slots = step.req_to_token[1, oldest(step) : 300].long()
    step.mapping[step.req_to_token[1, 128]] = FOREIGN_PAGE * 64
    assert oldest(step) == 172 and build(step)[1][0] // 64 == FOREIGN_PAGE
    # Every position in the window has a mapping with the right tag and the right offset.
    assert torch.equal(step.window_tags[step.mapping[slots] // 64], step.tags[slots // 64])
    assert torch.equal(step.mapping[slots] % 64, slots % 64)

    assert check(step)
    assert FOREIGN_PAGE not in {slot // 64 for slot in build(step)[1]}
