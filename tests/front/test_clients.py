"""What client libraries do on stock SGLang."""

import anthropic
import openai
import pytest

from kvguard.testing import tiny_model
from kvguard.testing.server import bearer

MOST = 50  # of a prompt's 60 words


def chat(prompt):
    return {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "max_tokens": 2}


def openai_client(site, who, **options):
    return openai.OpenAI(base_url=f"{site.server.url}/v1", api_key=site.keys[who], max_retries=0, **options)


def anthropic_client(site, key, token=None):
    headers = bearer(token) | {"X-Api-Key": key} if token else None
    return anthropic.Anthropic(base_url=site.server.url, api_key=key, max_retries=0, default_headers=headers)


def test_sglangs_own_client_connects_and_learns_no_path(site):
    import sglang

    @sglang.function
    def program(s):
        s += "The sea is" + sglang.gen("answer", max_tokens=2, temperature=0, ignore_eos=True)

    endpoint = sglang.RuntimeEndpoint(site.server.url, api_key=site.keys["acme"])
    assert program.run(backend=endpoint).get_meta_info("answer")["completion_tokens"] == 2
    assert endpoint.get_model_name() == "tiny"
    assert str(tiny_model()) in site.get("/model_info", "admin").text
    assert "/" not in site.get("/model_info", "acme").text


def test_a_wrong_path_gets_stocks_status_once_the_key_is_known(site):
    moved = site.post("/v1/chat/completions/?a=1", "acme", chat("a"))
    assert (moved.status_code, moved.headers["location"]) == (
        307,
        f"{site.server.url}/v1/chat/completions?a=1",
    )
    assert openai_client(site, "acme").post("/chat/completions/", body=chat("a"), cast_to=object)["choices"]
    for who, status in (("acme", 404), ("peruser", 404), ("paused", 403), (None, 401)):
        assert site.post("/v1/v1/chat/completions", who, chat("a")).status_code == status
    assert site.server.http.patch("/generate", headers=bearer(site.keys["acme"])).status_code == 405


def test_a_valid_key_is_served_beside_an_unknown_one(site):
    request = chat(site.prompt())
    anthropic_client(site, "unknown", token=site.keys["acme"]).messages.create(**request)
    other_way = anthropic_client(site, site.keys["acme"], token="unknown")
    assert site.first_hit(lambda: other_way.messages.create(**request)) > MOST
    with pytest.raises(anthropic.BadRequestError, match="different keys"):
        anthropic_client(site, site.keys["globex"], token=site.keys["acme"]).messages.create(**request)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(site, "unknown", token="other").messages.create(**request)


def test_openais_user_fields_name_the_user_and_the_header_wins(site):
    def hit(**fields):
        return site.first_hit(lambda: client.chat.completions.create(**request, **fields)) > MOST

    client, request = openai_client(site, "peruser"), chat(site.prompt())
    assert [hit(user="ann"), hit(safety_identifier="ann"), hit(user="bob")] == [False, True, False]
    assert not hit(user="ann", extra_headers={"X-User-Id": "cy"})
    assert hit(user="dan", extra_headers={"X-User-Id": "ann"})
    with pytest.raises(openai.BadRequestError, match="user id"):
        client.chat.completions.create(**request)
    stored = client.responses.create(model="tiny", input="a", max_output_tokens=4, user="ann")
    assert client.responses.retrieve(stored.id, extra_headers={"X-User-Id": "ann"}).id == stored.id
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model="tiny", input="a", previous_response_id=stored.id, user="bob")


def test_anthropics_metadata_names_the_user(site):
    def hit(user):
        return site.first_hit(lambda: client.messages.create(**request, metadata={"user_id": user})) > MOST

    client, request = anthropic_client(site, site.keys["peruser"]), chat(site.prompt())
    assert [hit("ann"), hit("ann"), hit("bob")] == [False, True, False]


def test_look_ups_need_no_user(site):
    assert [model.id for model in openai_client(site, "peruser").models.list()] == ["tiny"]
    counting = anthropic_client(site, site.keys["peruser"]).messages
    assert counting.count_tokens(model="tiny", messages=chat("a")["messages"]).input_tokens > 0
    assert site.post("/open_session", "peruser", {"capacity_of_str_len": 1}).status_code == 400


def test_a_body_names_no_user_where_the_identity_hook_names_the_tenant(site):
    body = chat("a") | {"user": "ann"}
    assert site.post("/v1/chat/completions", None, body, X_Badge="p").status_code == 400
    assert site.post("/v1/chat/completions", None, body, X_Badge="u").status_code == 200
