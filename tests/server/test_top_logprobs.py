import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.layers.logprob_processor import get_top_logprobs_chunk as stock

from kvguard.sglang.scheduler import top_logprobs

pytestmark = pytest.mark.skipif(not top_logprobs.HOOKS, reason="this SGLang makes no lists of them")


def guarded(*args, **options):
    return top_logprobs.get_top_logprobs_chunk(stock, *args, **options)


@given(
    st.lists(st.tuples(st.sampled_from([0, 2, 50]), st.integers(0, 6)), min_size=1, max_size=5),
    *(st.integers(0, 2), st.integers(0, 3), st.booleans()),
)
def test_a_chunk_cut_by_request_equals_stocks(requests, done, left_over, raw_logits):
    widths, lengths = map(list, zip(*requests, strict=True))
    lengths[0] += done
    logits = torch.randn(sum(lengths) - done - min(left_over, requests[-1][1]), 60)
    options = {"log_normalizer": (logits.amax(1), logits.logsumexp(1))} if raw_logits else {}
    results = []
    for function in (stock, guarded):
        values, indices = [[]], [[]]
        results.append((function(logits, widths, lengths, values, indices, done, **options), values, indices))
    assert results[0] == results[1]


def test_a_wide_request_does_not_widen_its_neighbours_long_prompt():
    logprobs, peaks = torch.randn(201, 2000), []
    for function in (stock, guarded):
        tracemalloc.start()
        function(logprobs, [1, 2000], [200, 1], [], [], 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] / 20
