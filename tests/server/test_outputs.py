"""Own outputs, where the shared server of test_faults.py cannot show them.

Most of these call one of SGLang's functions twice: bare, as the control, and through kvguard's hook.
"""

from functools import partial
from types import SimpleNamespace

import neighbours
import pytest
import torch
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.layers.pooler import PoolingType, pool_hidden_states
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams
from traffic import make_policy, prompt, together

from kvguard.sglang.features.disaggregation import hooks as disaggregation
from kvguard.sglang.scheduler.outputs import captures, options, pooling, prefill
from kvguard.testing import Faults, serve, tiny_model


class Row(SimpleNamespace):
    """What the hooks read of a request."""

    __hash__ = object.__hash__
    is_prefill_only = return_logprob = return_hidden_states = True
    token_indices_to_pool = multi_item_delimiter_indices = token_type_ids = discard_output_reason = None


@pytest.mark.long
def test_under_speculation_a_last_hidden_state_is_the_requests_own(tmp_path):
    """The server is to return only last states, while its draft model needs every token's."""
    policy = make_policy(tmp_path, {"acme": ""})
    flags = [
        *("--attention-backend", "triton", "--dtype", "float16", "--triton-attention-num-kv-splits", "1"),
        *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"),
        *("--speculative-num-steps", "2", "--speculative-num-draft-tokens", "3"),
        *("--speculative-draft-model-path", str(tiny_model("eagle_draft"))),
        *("--max-total-tokens", "512", "--max-running-requests", "4", "--return-hidden-states-mode", "last"),
    ]

    def last_state(tokens):
        body = {"model": "tiny", "prompt": tokens, "max_tokens": 1, "return_hidden_states": "last"}
        response = server.post("/v1/completions", policy.tenant_keys["acme"], body)
        return response.raise_for_status().json()["choices"][0]["hidden_states"]

    with serve(
        tiny_model(), *flags, policy=policy.path, env={"TRITON_INTERPRET": "1"}, faults=True
    ) as server:
        Faults(server).gather(2)
        theirs, got = together(partial(last_state, prompt(1, 6)), partial(last_state, prompt(2, 4)))
        assert neighbours.close(got, last_state(prompt(2, 4)))
    assert not neighbours.close(got, theirs)


@pytest.mark.parametrize("neighbour", [float("inf"), 1e30])
def test_a_mean_embedding_owes_nothing_to_the_rows_before_it(neighbour):
    states = torch.tensor([[neighbour], [1.0], [2.0], [4.0], [99.0]])  # the last is padding
    arguments = (PoolingType.MEAN, states, SimpleNamespace(extend_seq_lens=torch.tensor([2, 2])))
    assert pool_hidden_states(*arguments)[1] != 3
    assert pooling._pool_hidden_states(pool_hidden_states, *arguments)[1] == 3


@pytest.mark.parametrize("layout", ["multi_item_delimiter_indices", "token_type_ids"])
def test_rows_of_two_layouts_never_share_a_batch(layout):
    def admit(adder, req):
        adder.can_run_list.append(req)

    adder, special = SimpleNamespace(can_run_list=[]), partial(Row, **{layout: [0]})
    outcomes = [pooling._add_one_req(admit, adder, req) for req in (special(), Row(), special())]
    assert outcomes[1].name == "OTHER"
    assert [getattr(req, layout) for req in adder.can_run_list] == [[0], [0]]


@pytest.mark.parametrize(("position", "outside"), [(2, False), (3, True), (-1, True)])
def test_a_score_is_read_only_inside_its_prompt(position, outside):
    for field in ("token_indices_to_pool", "multi_item_delimiter_indices"):
        assert (
            options._reads_outside_its_row(Row(origin_input_ids=[5, 6, 7], **{field: [position]})) == outside
        )


def test_scores_are_cut_by_their_positions_and_a_result_of_another_size_fails_its_readers():
    def cut(reqs, size):
        result = SimpleNamespace(
            extend_logprob_start_len_per_req=[0, 3, 6],
            extend_input_len_per_req=[4, 5, 6],
            logits_output=SimpleNamespace(input_token_logprobs=torch.zeros(size)),
        )
        spans = prefill._cut_logprobs(SimpleNamespace(reqs=reqs), result)
        return [(span.start, span.stop) for span in spans.values()]

    scored = [Row(token_indices_to_pool=positions) for positions in ([1], [0, 4], [5])]
    assert cut(scored, 4) == [(0, 1), (1, 3), (3, 4)]
    plain = [Row(return_logprob=False), Row(), Row()]
    assert cut(plain, 6) == [(0, 4), (4, 6), (6, 6)]
    assert not any(req.discard_output_reason for req in plain)
    assert cut(plain, 7) == []
    assert [req.discard_output_reason is not None for req in plain] == [False, True, False]


def test_a_prefill_servers_metadata_row_keeps_nothing_of_its_last_request():
    def left_over(set_buf):
        buffers = MetadataBuffers(1, 8, torch.float32, max_sampling_mask_tokens=8)
        for top in (3, 0):
            req = Req("r", "", [1], SamplingParams(), return_logprob=bool(top), top_logprobs_num=top)
            req.output_ids, req.metadata_buffer_index = [5], 0
            req.logprob.output_top_logprobs_idx = [[7, 8, 9]] if top else None
            set_buf(buffers, req)
        return buffers.output_top_logprobs_idx[0, :3].tolist()

    assert left_over(MetadataBuffers.set_buf) == [7, 8, 9]
    assert left_over(partial(disaggregation._set_buf, MetadataBuffers.set_buf)) == [0, 0, 0]


def test_a_decode_server_returns_only_the_routed_experts_that_it_computed():
    req = Row(output_ids_through_stop=[1, 2, 3], retraction_count=0)
    assert captures.keep_computed(req, torch.ones(5)).tolist() == [0, 0, 0, 1, 1]
    assert captures.keep_computed(req, torch.ones(2)).tolist() == [1, 1]
    req.retraction_count = 1
    assert captures.keep_computed(req, torch.ones(5)) is None
    assert req.finished_reason.status_code == 503
