"""A value outside its type or range is a 400 that names the field, and one that did no harm still works."""

import json
import math

import pytest

from kvguard.testing.server import bearer


def native(text="hello", logprobs=None, **params):
    body = {"text": text, "sampling_params": {"max_new_tokens": 2, **params}}
    return "/generate", body | ({} if logprobs is None else {"return_logprob": True, **logprobs})


def fields(**given):
    return "/generate", native()[1] | given


def vertex(**params):
    """No schema stands before this route's sampling parameters."""
    parameters = {"sampling_params": {"max_new_tokens": 2, **params}}
    return "/vertex_generate", {"instances": [{"text": "hello"}], "parameters": parameters}


def completion(**given):
    return "/v1/completions", {"model": "tiny", "prompt": "hello", "max_tokens": 2, **given}


def chat(**given):
    messages = [{"role": "user", "content": "hello"}]
    return "/v1/chat/completions", {"model": "tiny", "messages": messages, "max_tokens": 2, **given}


def send(site, path, body, who="globex"):
    """`json.dumps` writes NaN and lone surrogates, as a client's library would."""
    headers = bearer(site.keys[who]) | {"content-type": "application/json"}
    return site.server.http.post(path, content=json.dumps(body), headers=headers)


REFUSED = [
    (native(""), "prompt is empty"),
    (native(["x", ""]), "prompt is empty"),
    (native("", n=2), "prompt is empty"),
    (native([]), "empty"),
    (fields(text=None, input_ids=[[5], []]), "prompt is empty"),
    (fields(text="", session_params={"id": None}), "prompt is empty"),
    (fields(text="", stream=True), "prompt is empty"),
    (completion(prompt=["", "x"], logprobs=3), "prompt is empty"),
    (completion(prompt=[[5], []]), "prompt is empty"),
    (("/v1/score", {"query": "", "items": ["", "x"], "label_token_ids": [9]}), "empty"),
    (("/vertex_generate", {"instances": [{"text": "x"}, {"text": ""}]}), "prompt is empty"),
    (("/vertex_generate", {"instances": [{"text": "x"}, {"text": 5}]}), "text"),
    (fields(input_ids=[[5]]), "input_ids"),
    (chat(logprobs=True, top_logprobs=60000), "top_logprobs"),
    (native(logprobs={"top_logprobs_num": -1}), "top_logprobs_num"),
    (native(logprobs={"logprob_start_len": -2}), "logprob_start_len"),
    (native(logprobs={"top_logprobs_num": [1]}), "top_logprobs_num"),
    (native(logprobs={"token_ids_logprob": [49152]}), "token_ids_logprob"),
    (native(["a", "b"], logprobs={"token_ids_logprob": [[1]]}), "token_ids_logprob"),
    (native(logprobs={"top_logprobs_num": 40000}, max_new_tokens=500), "top_logprobs_num"),
    (fields(text=["a", "b"], sampling_params=[{}]), "sampling_params"),
    (fields(session_params={"id": "s", "offset": "3"}), "offset"),
    (fields(session_params={"id": "s", "ofset": 3}), "ofset"),
    *((native(n=n), "sampling_params.n") for n in (0, -1000, 1_000_000, 1.5, "2")),
    (completion(n=1_000_000), "4,096"),
    (native(["a"] * 2049, n=2), "4,096"),
    (native(n=4096, logit_bias=dict.fromkeys(map(str, range(1000)), 1)), "too large"),
    (fields(text=None, input_ids=[5] * 9000, sampling_params={"n": 4096}), "33,554,432 tokens"),
    (native("word " * 7000, n=4096), "134,217,728 characters"),
    *((native(temperature=value), "temperature") for value in (-1, "hot", [1])),
    *((native(logit_bias=bias), "logit_bias") for bias in ({"5": "up"}, {"5": 1e39}, {"x": 1}, [5])),
    (native(repetition_penalty=1e-45), "repetition_penalty"),
    *((route(top_k=1.5), "top_k") for route in (native, vertex)),
    *((vertex(**{name: "2"}), name) for name in ("n", "max_new_tokens", "top_p", "stream_interval")),
    (vertex(logit_bias={"5": "up"}), "logit_bias"),
    (vertex(regex=5), "regex"),
    (native(max_new_tokens=None, min_new_tokens=2**40), "min_new_tokens"),
    (native(stop=[5]), "stop"),
    (native(stream_interval="2"), "stream_interval"),
    (native(skip_special_tokens=[]), "skip_special_tokens"),
    (native(json_schema={"type": "object"}), "json_schema"),
    (native(custom_params={"thinking_budget": "all"}), "thinking_budget"),
]


@pytest.mark.parametrize(("call", "named"), REFUSED, ids=[named for _, named in REFUSED])
def test_a_value_out_of_range_is_refused_by_name(site, call, named):
    response = send(site, *call)
    assert (response.status_code, named in response.text) == (400, True), response.text
    assert site.ask("acme", "hello").status_code == 200


@pytest.mark.parametrize("call", [native("\ud800"), native(stop="\ud800"), native(top_p=math.nan)])
def test_what_only_lax_json_can_say_is_refused(site, call):
    assert send(site, *call).status_code == 400


SERVED = [
    completion(min_tokens=1, stop_token_ids=[128009]),
    vertex(min_new_tokens=1, stop_token_ids=[-1, None, "5", 2**40]),
    native(top_k=2**40),
    vertex(top_k=5.0, max_new_tokens=2.0, temperature=1, ignore_eos=1, stop=None, n=None),
    native(temperature=1e300, min_new_tokens=1),
    native(top_p=1e-300),
    native(logit_bias={"5": -1e300, "6": 1e30}, temperature=1e-6, repetition_penalty=1e-20),
    native(logprobs={"top_logprobs_num": 49152}),
    native(custom_params={"mine": [1, 2]}),
    fields(top_logprobs_num=60000),
    fields(text=["a", "b"], sampling_params=[{"max_new_tokens": 1}] * 3),
    fields(sampling_params=[{"max_new_tokens": 1, "n": 2}]),
]


@pytest.mark.parametrize("call", SERVED)
def test_a_harmless_oddity_is_served(site, call):
    response = send(site, *call)
    assert response.status_code == 200, response.text


def test_an_ollama_stream_holds_the_whole_reply(site):
    asked = {"model": "tiny", "prompt": "hello", "options": {"num_predict": 4, "temperature": 0}}
    whole = site.post("/api/generate", "acme", asked | {"stream": False}).json()["response"]
    lines = site.post("/api/generate", "acme", asked | {"stream": True}).text.splitlines()
    assert "".join(json.loads(line)["response"] for line in lines) == whole


def test_a_refused_n_moves_no_count_and_lifts_no_limit(site):
    before = site.status()["tenants"]["small"]["requests"]
    assert [send(site, *native(n=n), who="small").status_code for n in (0, -1000, 3)] == [400] * 3
    assert site.status()["tenants"]["small"]["requests"] == before
