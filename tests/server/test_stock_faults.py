"""The faults of SGLang that kvguard works around, shown without kvguard: the controls of its own tests."""

import contextlib

import httpx
import neighbours
import pytest
from neighbours import body, send_together
from traffic import eventually

from kvguard.sglang.versions import IS_1_0
from kvguard.testing import serve, tiny_model

pytestmark = pytest.mark.long

CHUNK = 32
FLAGS = ("--chunked-prefill-size", str(CHUNK), "--enable-mixed-chunk", "--enable-return-hidden-states")
before_1_0 = pytest.mark.skipif(IS_1_0, reason="SGLang 1.0 has mended this")


@pytest.fixture(scope="module")
def stock():
    with serve(tiny_model(), *FLAGS, faults=True) as server:
        yield server


def stops(server, *bodies):
    with contextlib.suppress(httpx.TransportError):
        send_together(server, None, *bodies)
    eventually(lambda: server.process.poll() is not None)
    return server.log()


def test_an_empty_prompt_gets_its_neighbours_next_token(stock):
    secret = body(14, 2, return_logprob=True, top_logprobs_num=3)
    empty = secret | {"input_ids": None, "text": ""}
    own, stolen = (response.json()["meta_info"] for response in send_together(stock, None, secret, empty))
    assert stolen["prompt_tokens"] == 0
    assert stolen["output_top_logprobs"][0] == own["output_top_logprobs"][0]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        pytest.param("prompt logprobs behind a retracted row", "input_token_logprobs", marks=before_1_0),
        ("hidden states in chunks that a neighbour shifts", "hidden_states"),
        ("hidden states of a decode step in a mixed batch", "hidden_states"),
        ("hidden states across a retraction", "hidden_states"),
        ("no new tokens beside some", "output_token_logprobs"),
        ("a greedy row's temperature", "output_token_ids_logprobs"),
        ("a tiny probability", "output_token_ids_logprobs"),
        pytest.param("penalties behind a neighbour's prefill", "output_token_ids_logprobs", marks=before_1_0),
        pytest.param("penalties across a retraction", "output_token_ids_logprobs", marks=before_1_0),
    ],
)
def test_a_reply_depends_on_its_neighbour(stock, name, field):
    assert field in neighbours.pair_differences(stock, None, neighbours.pairs(CHUNK)[name])


def test_a_row_without_a_distribution_stops_the_server(stock):
    """The last test of this server."""
    assert "probability tensor contains" in stops(stock, body(14, 8), neighbours.barred(10))


@before_1_0
def test_a_refused_request_for_a_sampling_mask_stops_the_server():
    lost = body(10, 1, return_sampling_mask=True, session_params={"id": "unknown"})
    with serve(tiny_model(), faults=True) as server:
        assert "has no attribute 'to_lists'" in stops(server, body(14, 1, return_sampling_mask=True), lost)
