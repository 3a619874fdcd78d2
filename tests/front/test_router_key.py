"""What a server does for a fleet: a router's probes, signed identities, and the salt in a header."""

import pytest

from kvguard.policy import Policy, key_digest
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.routing import Hints
from kvguard.serving.identity.signed import sign
from kvguard.serving.routes import ROUTES
from kvguard.testing.server import greedy

PROBES = {
    "/server_info",
    "/get_server_info",
    "/model_info",
    "/get_model_info",
    "/v1/models",
    "/v1/loads",
    "/metrics",
}


@pytest.fixture(scope="module", autouse=True)
def routed(site):
    site.document["router_keys"] = [key_digest(site.keys["router"])]
    site.reload()


def signed(site, who, **hints):
    return sign(Policy.load(site.path).keyring, Principal(who, key=site.keys[who]), Hints(**hints)).decode()


def test_a_routers_key_probes_and_does_nothing_else(site):
    site.hit("acme", site.prompt())
    answers = {path: site.get(path, "router").raise_for_status() for path in PROBES}
    assert answers["/server_info"].json().items() >= {"served_model_name": "tiny", "tp_size": 1}.items()
    assert "sglang:" in answers["/metrics"].text
    assert "api_key" not in answers["/server_info"].text
    for path, answer in answers.items():
        assert not any(name in answer.text for name in ("acme", "legal", str(site.folder))), path
    for path, route in ROUTES.items():
        if route.access != "anyone":
            assert site.post(path, "router", {}).status_code == 403, path
            assert path in PROBES or site.get(path, "router").status_code == 403, path


def test_a_signed_identity_is_its_tenant_and_revoking_its_key_ends_its_stream(site):
    name, prompt = site.add_tenant(), site.prompt()
    identity = {"Authorization": signed(site, name)}
    site.hit(name, prompt)
    assert site.hit(None, prompt, identity) > 50
    assert site.hit(None, prompt, {"Authorization": signed(site, "globex")}) < 5
    assert site.post("/flush_cache", None, **identity).status_code == 403
    with site.stream(name, identity) as events:
        site.document["tenants"][name]["keys"] = []
        site.reload()
        assert any("error" in event for event in events)
    assert site.ask(None, prompt, identity).status_code == 401


def test_a_salt_in_a_header_is_the_bodys_salt_and_none_is_ignored(site):
    prompt = site.prompt()
    site.hit("acme", prompt, cache_salt="one")
    assert site.hit("acme", prompt, {"X_Cache_Salt": "one"}) > 50
    assert site.hit(None, prompt, {"Authorization": signed(site, "acme", cache_salt="one")}) > 50
    assert site.hit("acme", prompt, {"X_Cache_Salt": "two"}) < 5
    assert site.ask("acme", prompt, {"X_Cache_Salt": "two"}, cache_salt="one").status_code == 400
    marked = {"Authorization": signed(site, "acme") + "~salted"}
    assert site.hit(None, prompt, marked, cache_salt="one") > 50
    lost = site.post("/generate", None, greedy(prompt, 1), **marked)
    assert (lost.status_code, "X-Cache-Salt" in lost.text) == (400, True)
