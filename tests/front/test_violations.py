"""Stock routes hide, reword or drop the scheduler's error. Each must show a failed page check."""

import re

import anthropic
import openai
import pytest

from kvguard.testing.server import greedy

INCIDENT = r"kv_ownership_violation: incident (\w+)"
TOKENS = 16


def chat(prompt):
    return {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS}


STREAMING = {
    "/generate": lambda prompt: greedy(prompt, TOKENS),
    "/v1/completions": lambda prompt: {"model": "tiny", "prompt": prompt, "max_tokens": TOKENS},
    "/v1/chat/completions": chat,
    "/invocations": chat,
    "/v1/messages": chat,
    "/v1/responses": lambda prompt: {"model": "tiny", "input": prompt, "max_output_tokens": TOKENS},
    "/api/chat": lambda prompt: chat(prompt) | {"options": {"num_predict": TOKENS}},
    "/api/generate": lambda prompt: {"model": "tiny", "prompt": prompt, "options": {"num_predict": TOKENS}},
}
WHOLE = {
    "/v1/score": lambda prompt: {"query": prompt, "items": [" yes"], "label_token_ids": [9, 10]},
    "/vertex_generate": lambda prompt: {
        "instances": [{"text": prompt}],
        "parameters": {"sampling_params": {"max_new_tokens": 2}},
    },
}


@pytest.mark.parametrize("path", STREAMING | WHOLE)
def test_a_violation_is_a_500_with_its_incident_and_the_retry_works(site, path):
    body = WHOLE[path](site.prompt()) if path in WHOLE else STREAMING[path](site.prompt()) | {"stream": False}
    with site.fault(step=0):
        response = site.post(path, "globex", body)
    assert response.status_code == 500
    assert re.search(INCIDENT, response.text)[1] in (site.folder / "events.jsonl").read_text()
    assert site.post(path, "globex", body).status_code == 200


@pytest.mark.parametrize("step", [0, 8])
@pytest.mark.parametrize("path", STREAMING)
def test_a_violation_ends_a_stream_with_its_error(site, path, step):
    with site.fault(step):
        response = site.post(path, "globex", STREAMING[path](site.prompt()) | {"stream": True})
    # Only the Responses API says anything before the first token.
    assert response.status_code == (200 if step or path == "/v1/responses" else 500)
    last = response.text.removesuffix("data: [DONE]\n\n").strip().splitlines()[-1]
    assert re.search(INCIDENT, last)
    assert '"error"' in last


def test_the_official_clients_raise_on_a_violation_in_a_stream(site):
    given = {"api_key": site.keys["globex"], "max_retries": 0}
    client = openai.OpenAI(base_url=f"{site.server.url}/v1", **given)
    messages = anthropic.Anthropic(base_url=site.server.url, **given).messages
    for create, path in (
        (client.chat.completions.create, "/v1/chat/completions"),
        (client.responses.create, "/v1/responses"),
        (messages.create, "/v1/messages"),
    ):
        with site.fault(step=8), pytest.raises((openai.APIError, anthropic.APIError), match=INCIDENT):
            list(create(**STREAMING[path](site.prompt()), stream=True))


def test_a_background_response_records_its_violation(site):
    with site.fault(step=5):
        body = STREAMING["/v1/responses"](site.prompt()) | {"background": True}
        path = "/v1/responses/" + site.post("/v1/responses", "globex", body).json()["id"]
        site.until(lambda: site.get(path, "globex").json()["status"] == "failed")
    assert re.search(INCIDENT, site.get(path, "globex").json()["error"]["message"])


def test_a_violation_is_counted_by_kind(site):
    def count():
        return sum(map(float, re.findall(r'kvguard_violations_total\{kind="\w+"\} (\S+)', metrics())))

    def metrics():
        return site.get("/metrics", "metrics").text

    before = count()
    with site.fault(step=0):
        site.ask("globex", site.prompt())
    assert count() > before
