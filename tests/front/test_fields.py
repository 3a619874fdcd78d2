import pickle
import re

import pytest

from kvguard.policy import Policy
from kvguard.testing.server import greedy


def sampling(**params):
    return {"sampling_params": {"max_new_tokens": 2, "temperature": 0, **params}}


def test_no_salt_or_ticket_from_a_client_reaches_another_namespace(site):
    policy = Policy.load(site.path)
    theirs = policy.namespace("acme")
    stolen = sampling(custom_params={"kvguard_ticket": policy.keyring.issue_ticket(theirs)})
    for fields in ({}, {"cache_salt": ""}, {"cache_salt": "acme"}, {"cache_salt": theirs.salt}, stolen):
        prompt = site.prompt()
        site.hit("acme", prompt)
        assert site.hit("globex", prompt, **fields) < 5
        assert site.hit("acme", prompt) > 50


def test_a_clients_salt_and_extra_key_narrow_its_namespace(site):
    prompt = site.prompt()
    site.hit("acme", prompt)
    for fields in ({"cache_salt": "mine"}, {"extra_key": "mine"}):
        assert site.hit("acme", prompt, **fields) == 0
        assert site.hit("acme", prompt, **fields) > 50
        assert site.hit("globex", prompt, **fields) == 0


def test_users_and_groups_share_as_the_policy_says(site):
    prompt = site.prompt()
    site.hit("peruser", prompt, {"X_User_Id": "ann"})
    assert site.hit("peruser", prompt, {"X_User_Id": "ann"}) > 50
    assert site.hit("peruser", prompt, {"X_User_Id": "bob"}) == 0
    assert "X-User-Id" in site.ask("peruser", prompt).json()["error"]["message"]
    site.hit("prod", prompt)
    assert site.hit("staging", prompt) > 50


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": None, "input_ids": [5, 49152]}, "token ids"),
        ({"text": None, "input_ids": [[5], [-1]]}, "token ids"),
        ({"text": None, "input_ids": [2**62]}, "token ids"),
        ({"text": None, "input_embeds": [[0.5] * 128]}, "input_embeds"),
        ({"positional_embed_overrides": {"embeds": [], "positions": []}}, "positional_embed_overrides"),
        ({"custom_logit_processor": "{}"}, "custom_logit_processor"),
        ({"bootstrap_room": 7}, "bootstrap_room"),
        ({"token_indices_to_pool": [4000]}, "token_indices_to_pool"),
        ({"cache_salt": "s" * 1025}, "1,024 bytes"),
        ({"rid": "r" * 1025}, "1,024 characters"),
        (sampling(beam_width=2), "beam"),
        (sampling(is_normalized=True), "is_normalized"),
    ],
)
def test_a_field_that_cannot_be_guarded_is_refused_by_name(site, fields, cause, stream):
    response = site.ask("globex", "hello", stream=stream, **fields)
    assert response.status_code == 400
    assert cause in response.text
    assert site.ask("globex", "hello").status_code == 200


def test_embedding_overrides_are_refused_on_the_scoring_route(site):
    overrides = {"embed_override_token_id": 7, "query_embed_overrides": [[0.5] * 128]}
    body = {"query": [5, 7], "items": [[6]], "label_token_ids": [9], **overrides}
    response = site.post("/v1/score", "globex", body)
    assert (response.status_code, "overrides" in response.json()["message"]) == (400, True)


def test_neither_priority_nor_its_header_outranks_anybody(site):
    before = len(site.server.log())
    site.hit("globex", "hello", priority=777)
    site.hit("globex", "hello", {"x_override_priority": "777"})
    assert re.findall(r"Receive: obj=.*? priority=(\w+)", site.server.log()[before:]) == ["None", "None"]


def test_an_adapter_serves_only_the_tenants_that_list_it(site):
    def output(who, **fields):
        return site.post("/generate", who, greedy(prompt, 8) | fields).raise_for_status().json()["output_ids"]

    def models(who):
        return {model["id"] for model in site.get("/v1/models", who).json()["data"]}

    prompt = site.prompt()
    assert output("acme", lora_path="legal") != output("acme")
    attempts = [("globex", "legal"), ("acme", "merger"), ("acme", "no-such")]
    refusals = [site.ask(who, prompt, lora_path=adapter) for who, adapter in attempts]
    assert {(response.status_code, response.text) for response in refusals} == {(403, refusals[0].text)}
    assert site.ask("acme", "", text=["a", "b"], lora_path=["legal", "merger"]).status_code == 403
    assert site.post("/v1/completions", "globex", {"model": "tiny:legal", "prompt": "a"}).status_code == 403
    assert [models(who) for who in ("globex", "acme")] == [{"tiny"}, {"tiny", "legal"}]
    assert models("admin") == {"tiny", "legal", "merger"}
    assert site.post("/v1/responses", "globex", {"model": "legal", "input": "a"}).status_code == 404


def test_an_adapters_id_reaches_neither_its_weights_nor_its_cache(site):
    prompt, before = site.prompt(), len(site.server.log())
    adapted = site.post("/generate", "prod", greedy(prompt, 8) | {"lora_path": "legal"}).json()
    [lora_id] = re.findall(r"Finish: obj=.*? lora_id='(\w+)'", site.server.log()[before:])
    assert site.hit("prod", prompt, lora_path="legal") > 50
    for fields in ({"extra_key": lora_id}, {"lora_id": lora_id}):
        posing = site.post("/generate", "staging", greedy(prompt, 8) | fields).json()
        assert posing["meta_info"]["cached_tokens"] < 5
        assert posing["output_ids"] != adapted["output_ids"]


def test_a_grammar_constrains_each_tenant_compiled_or_cached(site):
    for who in ("acme", "acme", "globex"):
        answer = site.ask(who, "hello", **sampling(regex="(yes|no)", max_new_tokens=8))
        assert answer.json()["text"] in ("yes", "no")
        assert site.ask(who, "hello", **sampling(regex="(")).status_code == 400


def test_no_salt_ticket_or_key_is_logged_dumped_or_returned(site, tmp_path):
    prompt = site.prompt()
    dump = {"dump_requests_folder": str(tmp_path), "dump_requests_threshold": 1}
    site.post("/configure_logging", "admin", dump).raise_for_status()
    try:
        answer = site.ask("small", prompt).raise_for_status().text
        dumped = site.until(lambda: b"".join(path.read_bytes() for path in tmp_path.iterdir()))
    finally:
        site.post("/configure_logging", "admin", {"dump_requests_folder": ""})
    log = site.server.log()
    assert prompt in log
    assert prompt.encode() in dumped
    assert dumped.startswith(pickle.PROTO)
    shown = [site.get(path, "admin").text for path in ("/server_info", "/metrics", "/kvguard/status")]
    events = (site.folder / "events.jsonl").read_text()
    everything = "\n".join([log, answer, dumped.decode("latin-1"), events, *shown])
    # A ticket holds its salt.
    for secret in (Policy.load(site.path).namespace("small").salt, "kvg_"):
        assert secret not in everything
    assert prompt not in events
