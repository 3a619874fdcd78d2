import asyncio
import json
import threading
from array import array

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.entrypoints.openai.responses_adapters import encode_reasoning_state

from kvguard.serving.asgi.bodies import Body
from kvguard.serving.bounds import json_shape
from kvguard.serving.bounds.json_shape import JsonShape, ShapeError
from kvguard.serving.bounds.prompts import PromptError, PromptLimit
from kvguard.serving.fairness import large_requests
from kvguard.serving.refusals import Refusal
from kvguard.serving.routes import ROUTES
from kvguard.sglang.http.ranges import check_token_ids
from kvguard.testing import tiny_model
from kvguard.testing.server import bearer, greedy


def user(text):
    return {"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 2}


OLLAMA = {"model": "tiny", "stream": False, "options": {"num_predict": 2}}
GENERATING = {
    "/generate": lambda p: greedy(p, 2),
    "/v1/completions": lambda p: {"model": "tiny", "prompt": p, "max_tokens": 2},
    "/v1/chat/completions": user,
    "/invocations": user,
    "/v1/responses": lambda p: {"model": "tiny", "input": p, "max_output_tokens": 4},
    "/v1/messages": user,
    "/api/chat": lambda p: user(p) | OLLAMA,
    "/api/generate": lambda p: {"prompt": p} | OLLAMA,
    "/v1/score": lambda p: {"query": p, "items": [" yes"], "label_token_ids": [9, 10]},
    "/v1/decisions": lambda p: {"input": p, "questions": [{"id": "q", "type": "yes_no", "question": "Red?"}]},
    "/v1/systemone": lambda p: {
        "model": "tiny",
        "state": p,
        "questions": {"q": {"type": "noul", "instructions": "Red?"}},
    },
    "/vertex_generate": lambda p: {
        "instances": [{"text": p}],
        "parameters": {"sampling_params": {"max_new_tokens": 2}},
    },
}
COUNTING = {
    "/v1/tokenize": lambda p: {"prompt": p},
    "/v1/messages/count_tokens": user,
}
EMBEDDING = {
    "/encode": lambda p: {"text": p},
    "/v1/embeddings": lambda p: {"input": p},
    "/v1/classify": lambda p: {"input": p},
    "/v1/rerank": lambda p: {"query": p, "documents": ["a"]},
}
BOMB = {
    "type": "reasoning",
    "id": "r",
    "summary": [],
    "encrypted_content": encode_reasoning_state("a" * 2**21),
}
PROMPTED = GENERATING | COUNTING | EMBEDDING


def send(site, path, content, **headers):
    headers = {"content-type": "application/json", **bearer(site.keys["acme"]), **headers}
    return site.server.http.post(path, content=content, headers=headers)


def parts(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(parts, value.values()))
    return 1 + sum(map(parts, value)) if isinstance(value, list) else isinstance(value, str)


TRICKY = st.text('"\\[]{},a\né', max_size=6)
JSON = st.recursive(st.integers() | TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


@given(value=JSON, size=st.integers(1, 9))
def test_a_shape_is_counted_alike_wherever_the_body_is_cut(value, size):
    shape, content = JsonShape(0), json.dumps(value).encode()
    for start in range(0, len(content), size):
        shape.feed(content[start : start + size])
    assert shape.parts == parts(value)


@pytest.mark.parametrize("size", [1, 100, 10**6])
def test_the_limit_on_depth_is_exact_wherever_the_body_is_cut(size):
    def feed(depth):
        shape, content = JsonShape(0), b"[" * depth + b"]" * depth
        for start in range(0, len(content), size):
            shape.feed(content[start : start + size])

    feed(json_shape.MAX_DEPTH)
    with pytest.raises(ShapeError, match="nested"):
        feed(json_shape.MAX_DEPTH + 1)


@pytest.mark.parametrize("length", [1, 1000])
@pytest.mark.parametrize("wrong", [-1, 500, 2**63, 2**64, 1.0, "1", None, [1]])
def test_one_wrong_token_id_is_found_in_a_short_or_a_long_prompt(length, wrong):
    right = [499] * length
    for ids in (right, [right, right], array("q", right)):
        check_token_ids(ids, 500)
    for ids in ([*right, wrong], [right, [*right, wrong]], array("q", [*right, -1])):
        with pytest.raises(Refusal, match="below 500"):
            check_token_ids(ids, 500)


def test_a_text_among_token_ids_counts_at_its_length():
    assert PromptLimit(100).check({"prompt": [1, 2, 3]}, ()) == 12
    with pytest.raises(PromptError, match="context length"):
        PromptLimit(100).check({"prompt": [1, 2, "a" * 10_000]}, ())


def test_a_million_tokens_pass_only_where_the_model_takes_them():
    ids, text = json.dumps({"input_ids": [12345] * 10**6}).encode(), '{"a": [1, 2]}, ' * 300_000
    for content in (ids, json.dumps({"text": text}).encode()):
        JsonShape(2**20).feed(content)
    with pytest.raises(ShapeError, match="262,144 items"):
        JsonShape(16384).feed(ids)
    assert PromptLimit(2**20).check(json.loads(ids), ("input_ids",)) == 4 * 10**6
    assert PromptLimit(2**20).fit(text, lambda piece: len(piece) // 5) is text


def test_no_more_of_a_prompt_is_tokenized_than_the_model_could_take():
    def count(piece):
        counted.append(len(piece))
        return len(piece.split())

    counted, text = [], " ".join(map(str, range(100_000)))
    with pytest.raises(PromptError, match="context length of 16,384"):
        PromptLimit(16384).fit(text, count)
    assert sum(counted) < len(text) / 5
    start, end = (PromptLimit(16384, keep).fit(text, count).split() for keep in ("start", "end"))
    assert (start[:16384], end[-16384:]) == (text.split()[:16384], text.split()[-16384:])
    assert len(start) + len(end) < 40_000


def test_an_inline_image_is_no_prompt():
    image = "A" * 5_000_000
    for part in (
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "image", "source": {"type": "base64", "data": image}},
    ):
        assert PromptLimit(16384).check(user([part]), ()) < 100
    with pytest.raises(PromptError):
        PromptLimit(16384).check(user([{"type": "text", "text": image}]), ())


def read(chunks, limit, **headers):
    """The parsed body or the refusal, and how many chunks were left unread."""

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    body = Body({"type": "http", "headers": raw}, receive, limit)
    try:
        return asyncio.run(body.read_json(0, decompress=True)), len(chunks)
    except Refusal as refusal:
        return refusal.status_code, len(chunks)


def test_a_body_is_refused_as_soon_as_it_is_known_to_be_too_large():
    assert read([b" " * 1000] * 9 + [b"7"], 9001) == (7, 0)
    assert read([b" " * 1000] * 9 + [b"7"], 2500) == (413, 7)
    assert read([b" " * 1000] * 9 + [b"7"], 2500, content_length="9001") == (413, 10)


def test_a_compressed_body_counts_at_its_full_size():
    packed = zstandard.compress(b" " * 10**6 + b"7")
    assert read([packed], 10**6 + 1, x_body_compressed="zstd") == (7, 0)
    assert read([packed], 10**6, x_body_compressed="zstd") == (413, 0)
    assert read([b"not zstd"], 10**6, x_body_compressed="zstd") == (400, 0)


def test_a_handler_begins_in_a_thread_and_goes_on_in_the_loop():
    async def handler():
        first = threading.current_thread()
        await large_requests.rejoin()
        await asyncio.sleep(0.001)
        return first, threading.current_thread()

    first, then = asyncio.run(large_requests.begin_in_thread(handler()))
    assert first is not then is threading.current_thread()


def test_the_policys_limit_on_a_body_gives_413_in_each_routes_shape(site):
    site.document["limits"] = {"max_body_bytes": 4096}
    site.reload()
    try:
        content = json.dumps(user("a") | {"padding": "a" * 4096}).encode()
        for sent in (content, iter([content[:3000], content[3000:]])):
            error = send(site, "/v1/messages", sent).json()["error"]
            assert (error["type"], "4,096 bytes" in error["message"]) == ("request_too_large", True)
        assert send(site, "/v1/chat/completions", content).json()["code"] == 413
        assert site.post("/v1/messages", "acme", user("a")).status_code == 200
    finally:
        del site.document["limits"]
        site.reload()


@pytest.mark.parametrize("path", PROMPTED)
def test_a_prompt_that_cannot_fit_is_refused_by_kvguard(site, path):
    # The first is refused by its characters, and the second by the tokens of its beginning.
    for words in (2_500_000, 200_000) if path in GENERATING else (2_500_000,):
        response = site.post(path, "acme", PROMPTED[path]("red " * words))
        assert response.status_code == 400
        assert "is longer than the" in response.text or path == "/v1/systemone"


@pytest.mark.parametrize("path", GENERATING | COUNTING)
def test_a_large_request_that_fits_is_served(site, path):
    # Long in characters and short in tokens, so it is cheap to run.
    response = site.post(path, "acme", PROMPTED[path]("-" * 32 * 600 + " red"))
    assert response.status_code == 200, response.text


def test_tokens_can_be_counted_beyond_the_context(site):
    tokens = site.post("/v1/tokenize", "acme", {"prompt": " red" * 30_000}).json()["tokens"]
    assert site.post("/v1/detokenize", "acme", {"tokens": tokens}).json()["text"] == " red" * 30_000
    assert site.post("/v1/detokenize", "acme", {"tokens": [-1]}).status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/chat/completions", user("a") | {"n": 10**6}, 400, "the limit is 4,096"),
        ("/v1/completions", {"prompt": ["a"] * 3000, "n": 2}, 400, "6,000 sequences"),
        ("/generate", {"input_ids": [[5], [5] * 20_000]}, 400, "maximum context length of 16,384"),
        ("/v1/decisions", dict.fromkeys(map(str, range(2000))), 400, "2,002 fields"),
        ("/v1/responses", {"model": "tiny", "input": [BOMB]}, 400, "encrypted_content expands"),
        ("/v1/embeddings", {"input": ["a"] * 5000}, 400, "the limit is 4,096"),
        ("/v1/score", {"query": "a" * 60_000, "items": ["a"] * 4000}, 400, "a copy for each"),
        ("/v1/chat/completions", user("a") | {"tools": [{"type": "function"}] * 20_000}, 400, "JSON values"),
        ("/generate", {"text": "a", "x": [[]] * 300_000}, 413, "strings, arrays and objects"),
        ("/generate", {"text": "a", "x": [[0] * 1000] * 3000}, 413, f"{json_shape.MAX_VALUES:,} values"),
        ("/generate", {"text": "a", "x": json.loads("[" * 200 + "]" * 200)}, 413, "128 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_told_the_limit(site, path, body, status, cause):
    response = site.post(path, "acme", body)
    assert (response.status_code, cause in response.text) == (status, True), response.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "echo" * 10}] * 5000}),
        ("/v1/chat/completions", {"padding": "echo" * 100_000}),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": ["echo"] * 100_000}),
        ("/v1/responses", {"input": "a", "tools": ["echo"] * 10_000}),
        ("/generate", {"input_ids": [1], "token_ids_logprob": ["echo"] * 100_000}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_validation_error_is_short_and_does_not_quote_the_body(site, path, body):
    response = site.post(path, "acme", body)
    assert (response.status_code, "echo" in response.text) == (400, False)
    assert response.text.count("'loc'") <= 12


def test_a_malformed_body_is_a_400_on_every_route(site):
    paths = [route.path for route in ROUTES.values() if route.runs_model or route.counts_tokens]
    for path in [*paths, "/open_session", "/close_session", "/abort_request", "/api/show"]:
        for content in (b'{"a', b"[7]", b'{"text": "\\ud800"}', b'{"temperature": NaN}', b"\xff"):
            status = send(site, path, content).status_code
            # System One documents 422, and only SGLang 1.0 has Cohere's route.
            assert status == 400 or (path, status) in (("/v1/systemone", 422), ("/v2/embed", 404)), path


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/vertex_generate", {"instances": [{"text": "a"}], "parameters": {"unknown": 1}}),
        ("/api/chat", {"model": "tiny", "messages": [], "stream": False}),
        ("/v1/chat/completions", user("a") | {"chat_template_kwargs": {"tokenize": True}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_on_which_its_route_fails_is_a_400(site, path, body):
    response = site.post(path, "acme", body)
    assert (response.status_code, "SGLang cannot read this request" in response.text) == (400, True)


@pytest.mark.long
def test_a_server_that_truncates_keeps_the_beginning_of_any_prompt(new_site):
    flags = ("--allow-auto-truncate", "--context-length", "1024", "--served-model-name", "tiny")
    with new_site().running(tiny_model(), *flags) as site:
        prompt = site.prompt(2000)
        for path, field in (("/generate", "meta_info"), ("/v1/chat/completions", "usage")):
            short, long = (
                site.post(path, "acme", GENERATING[path](text)).raise_for_status().json()[field]
                for text in (prompt, prompt + " red" * 2_500_000)
            )
            assert long["prompt_tokens"] == short["prompt_tokens"] > 1000
            assert long.get("prompt_tokens_details", long)["cached_tokens"] > 1000
        assert site.post("/generate", "acme", greedy([5] * 300_000, 2)).status_code == 200
