import openai
import pytest

from kvguard.serving.routes import ROUTES
from kvguard.testing import tiny_model

CALLS = {
    "/encode": lambda prompt: {"text": prompt},
    "/classify": lambda prompt: {"text": [prompt]},
    "/v1/embeddings": lambda prompt: {"model": "tiny", "input": prompt},
    "/v1/classify": lambda prompt: {"model": "tiny", "input": prompt},
    "/v1/rerank": lambda prompt: {"query": prompt, "documents": ["a page"]},
    "/v2/embed": lambda prompt: {"model": "tiny", "texts": [prompt], "embedding_types": ["float"]},
}


@pytest.fixture(scope="module")
def embedder(new_site):
    with new_site().running(
        tiny_model(num_labels=128), "--is-embedding", "--served-model-name", "tiny"
    ) as site:
        yield site


@pytest.mark.parametrize("path", CALLS)
def test_the_owner_hits_a_neighbour_does_not_and_a_violation_shows(embedder, path):
    assert ROUTES[path].runs_model
    if path not in embedder.get("/openapi.json", "admin").json()["paths"]:
        pytest.skip("this SGLang has no such route")
    prompt = embedder.prompt()

    def hit(who):
        def send():
            response = embedder.post(path, who, CALLS[path](prompt))
            assert response.status_code == 200, response.text

        return embedder.first_hit(send)

    assert [hit(who) > 50 for who in ("acme", "acme", "globex")] == [False, True, False]
    with embedder.fault(step=0):
        failed = embedder.post(path, "globex", CALLS[path](embedder.prompt()))
    assert (failed.status_code, "kv_ownership_violation" in failed.text) == (500, True)


def test_the_openai_client_gets_one_embedding_from_a_hit_and_a_miss(embedder):
    def embed(who):
        client = openai.OpenAI(base_url=f"{embedder.server.url}/v1", api_key=embedder.keys[who])
        return client.embeddings.create(model="tiny", input=prompt).data[0].embedding

    prompt = embedder.prompt()
    first = embed("acme")
    assert embed("acme") == pytest.approx(first, abs=1e-4)
    assert embed("globex") == pytest.approx(first, abs=1e-4)


def test_health_needs_no_key_and_bad_input_is_refused(embedder):
    assert embedder.get("/health_generate", None).status_code == 200
    assert embedder.post("/encode", None, {"text": "hello"}).status_code == 401
    for body in ({"input_ids": [10**6]}, {"text": "hello", "token_indices_to_pool": [99]}):
        assert embedder.post("/encode", "acme", body).status_code == 400
    assert embedder.post("/encode", "acme", {"text": "hello", "rid": "e1"}).json()["meta_info"]["id"] == "e1"


def test_a_prompt_beyond_the_pool_or_a_wish_to_generate_is_refused_and_blocks_nobody(embedder):
    assert embedder.post("/encode", "acme", {"input_ids": [5] * 9000}).status_code == 400
    assert embedder.post("/generate", "acme", {"text": "hello"}).status_code == 400
    assert embedder.post("/encode", "globex", {"text": "hello"}).status_code == 200


def test_metrics_are_served_without_sglangs_own(embedder):
    assert "kvguard_guard_active 1.0" in embedder.get("/metrics", "metrics").text
