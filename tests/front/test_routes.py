import anthropic
import openai
import pytest

from kvguard.serving.routes import ROUTES
from kvguard.testing.server import greedy

MOST = 50  # of a prompt's 60 words


def chat(prompt, **more):
    return {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "max_tokens": 2, **more}


def ollama(**given):
    return {"model": "tiny", "options": {"num_predict": 2}, **given}


YES_NO = [{"id": "q", "type": "yes_no", "question": "Is it red?"}]
CALLS = {
    "generate": ("/generate", lambda p: greedy(p, 2)),
    "generate stream": ("/generate", lambda p: greedy(p, 2) | {"stream": True}),
    "generate batch": ("/generate", lambda p: greedy(p, 2) | {"text": [p, p + " more"]}),
    "generate samples": (
        "/generate",
        lambda p: {"text": p, "sampling_params": {"n": 3, "max_new_tokens": 2}},
    ),
    "completions": ("/v1/completions", lambda p: {"model": "tiny", "prompt": p, "max_tokens": 2}),
    "chat": ("/v1/chat/completions", chat),
    "chat stream samples": ("/v1/chat/completions", lambda p: chat(p, stream=True, n=2)),
    "responses": ("/v1/responses", lambda p: {"model": "tiny", "input": p, "max_output_tokens": 16}),
    "messages": ("/v1/messages", chat),
    "messages stream": ("/v1/messages", lambda p: chat(p, stream=True)),
    "ollama chat": ("/api/chat", lambda p: ollama(messages=chat(p)["messages"], stream=False)),
    "ollama generate stream": ("/api/generate", lambda p: ollama(prompt=p, stream=True)),
    "score": (
        "/v1/score",
        lambda p: {"model": "tiny", "query": p, "items": [" yes"], "label_token_ids": [9, 10]},
    ),
    "decisions": ("/v1/decisions", lambda p: {"input": p, "questions": YES_NO}),
    "systemone": (
        "/v1/systemone",
        lambda p: {"model": "tiny", "state": p, "questions": {"q": {"type": "noul", "instructions": "Red?"}}},
    ),
    "vertex": (
        "/vertex_generate",
        lambda p: {"instances": [{"text": p}], "parameters": {"sampling_params": {"max_new_tokens": 2}}},
    ),
    "sagemaker": ("/invocations", chat),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_owner_hits_and_a_neighbour_does_not(site, call):
    path, body = CALLS[call]
    prompt = site.prompt()

    def hit(who, **fields):
        def send():
            response = site.post(path, who, body(prompt) | fields)
            assert response.status_code == 200, response.text

        return site.first_hit(send)

    # Chat templates begin alike, so a tenant may hit its own earlier template.
    assert hit("acme") < MOST
    assert hit("acme") > MOST
    assert hit("globex") < MOST
    assert [hit("acme", cache_salt=salt) > MOST for salt in "aab"] == [False, True, False]


def test_every_item_of_a_batch_stays_in_its_namespace(site):
    prompts = [site.prompt() for _ in range(3)]

    def hits(who, **fields):
        outputs = site.ask(who, "", text=prompts, **fields).raise_for_status().json()
        return [output["meta_info"]["cached_tokens"] > MOST for output in outputs]

    hits("acme")
    assert hits("acme") == [True] * 3
    assert hits("globex") == [False] * 3
    assert hits("acme", cache_salt=["", "narrower", ""]) == [True, False, True]


def test_the_openai_client_needs_only_its_key(site):
    def client(key):
        return openai.OpenAI(base_url=f"{site.server.url}/v1", api_key=key, max_retries=0)

    def hit(who):
        usage = client(site.keys[who]).chat.completions.create(**request).usage
        return usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0

    request = chat(site.prompt())
    hit("acme")
    assert hit("acme") > MOST > hit("globex")
    chunks = list(client(site.keys["acme"]).chat.completions.create(**request, stream=True))
    assert chunks[-1].choices[0].finish_reason == "length"
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        client("wrong").chat.completions.create(**request)
    with pytest.raises(openai.PermissionDeniedError):
        client(site.keys["paused"]).responses.create(model="tiny", input="hello", stream=True)


def test_the_anthropic_client_needs_only_its_key(site):
    def client(key):
        return anthropic.Anthropic(base_url=site.server.url, api_key=key, max_retries=0)

    def hit(who):
        return site.first_hit(lambda: client(site.keys[who]).messages.create(**request))

    request = chat(site.prompt())
    hit("acme")
    assert hit("acme") > MOST > hit("globex")
    with client(site.keys["acme"]).messages.stream(**request) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client("wrong").messages.create(**request)
    assert refused.value.body["error"]["type"] == "authentication_error"


def concrete(route):
    return route.path.replace("{response_id}", "resp_1").replace("{model:path}", "m").replace("{method}", "m")


def test_without_a_key_only_health_answers(site):
    for route in ROUTES.values():
        for method in ("GET", "POST", "OPTIONS") if route.access != "anyone" else ("GET",):
            status = site.server.http.request(method, concrete(route)).status_code
            assert status == (200 if route.access == "anyone" else 401), (method, route.path)


def test_a_tenant_cannot_use_an_operators_route(site):
    closed = [concrete(route) for route in ROUTES.values() if route.access not in ("anyone", "tenant")]
    unknown = ["//flush_cache", "/flush_cache%0A", "/health/x", "/metrics_all", "/added_later"]
    for path in [*closed, "/flush_cache/", *unknown]:
        url, status = site.server.url + path, 404 if path in unknown else 403
        assert site.get(url, "acme").status_code == site.post(url, "acme").status_code == status, path


def test_operators_keys_open_their_own_routes_and_not_the_model(site):
    assert site.get("/server_info", "admin").status_code == 200
    assert site.post("/configure_logging", "admin", {}).status_code == 200
    assert site.get("/server_info", "metrics").status_code == 403
    assert site.post("/kvguard/purge", "metrics", {"tenant": "acme"}).status_code == 403
    assert site.post("/pd_role_switch", "admin", {}).status_code == 403
    for who in ("admin", "metrics"):
        assert site.get("/metrics", who).status_code == site.get("/kvguard/status", who).status_code == 200
        assert site.ask(who, "hello").status_code == 403


def test_a_browsers_preflight_needs_no_key(site):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert site.server.http.options("/v1/chat/completions", headers=headers).status_code == 200
    assert site.server.http.options("/flush_cache", headers=headers).status_code == 401


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/generate", lambda body: body["error"]["message"]),
        ("/v1/completions", lambda body: body["object"] == "error" and body["message"]),
        ("/v1/responses", lambda body: body["error"]["message"]),
        ("/v1/messages", lambda body: body["type"] == "error" and body["error"]["message"]),
        ("/api/chat", lambda body: body["error"]),
    ],
)
def test_a_refusal_has_its_routes_shape(site, path, message):
    response = site.server.post(path, "wrong", {})
    assert message(response.json()) == "the API key is not valid"
    assert response.headers["www-authenticate"] == "Bearer"
