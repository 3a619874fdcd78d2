"""The faults of SGLang that kvguard works around, shown without kvguard: the controls of its own tests."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor, wait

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


def test_a_session_id_forges_a_line_of_the_log(stock):
    stock.post("/generate", None, body(5, 1, session_params={"id": 'x\n{"event": "purge"}\n'}))
    eventually(lambda: '{"event": "purge"}' in stock.log().splitlines())


def test_an_ollama_stream_loses_its_last_tokens(stock):
    asked = {"model": "tiny", "prompt": "hello", "options": {"num_predict": 4, "temperature": 0}}
    whole = stock.post("/api/generate", None, asked | {"stream": False}).json()["response"]
    lines = stock.post("/api/generate", None, asked | {"stream": True}).text.splitlines()
    streamed = "".join(json.loads(line)["response"] for line in lines)
    assert whole.startswith(streamed) and streamed != whole


def test_a_row_without_a_distribution_stops_the_server(stock):
    """The last test of this server."""
    assert "probability tensor contains" in stops(stock, body(14, 8), neighbours.barred(10))


@before_1_0
def test_a_refused_request_for_a_sampling_mask_stops_the_server():
    lost = body(10, 1, return_sampling_mask=True, session_params={"id": "unknown"})
    with serve(tiny_model(), faults=True) as server:
        assert "has no attribute 'to_lists'" in stops(server, body(14, 1, return_sampling_mask=True), lost)


COMPLETION = {"model": "tiny", "prompt": "hello", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
FATAL = {
    "empty prompt": ((), "/generate", {"text": ""}),
    "top logprobs": ((), "/v1/completions", COMPLETION | {"logprobs": 60000}),
    "stop id": ((), "/v1/completions", COMPLETION | {"min_tokens": 1, "stop_token_ids": [128009]}),
    "top k": ((), "/v1/completions", COMPLETION | {"top_k": 2**40, "temperature": 1}),
    "stop pattern": ((), "/v1/completions", COMPLETION | {"stop_regex": r"(.*.*)*\x01\x02"}),
    "long embedding": (("--is-embedding",), "/encode", {"input_ids": [5] * 9000}),
}


@pytest.mark.skipif(IS_1_0, reason="these cases are for SGLang 0.5")
@pytest.mark.skipif(not os.environ.get("KVGUARD_STOCK_CRASHES"), reason="each case takes a server of its own")
@pytest.mark.parametrize("case", FATAL)
def test_one_request_stops_or_stalls_the_server(case):
    flags, path, fatal = FATAL[case]
    harmless = {"url": "/encode" if flags else "/generate", "json": body(5, 1), "timeout": 10}
    with ThreadPoolExecutor(1) as sender, serve(tiny_model(), *flags) as server:
        assert server.http.post(**harmless).status_code == 200
        # The sender stays connected, or SGLang would abort its request.
        wait([sender.submit(server.http.post, path, json=fatal)], timeout=5)
        with pytest.raises(httpx.HTTPError):
            server.http.post(**harmless).raise_for_status()
