"""The edge, the signed identity and the routing key, with no server."""

import asyncio
import dataclasses
import json
import subprocess
import sys
import time
from collections import Counter

import httpx
import pytest
from traffic import make_policy

from kvguard.edge.app import Edge
from kvguard.errors import PolicyError
from kvguard.policy import Caller, Policy, edits, key_digest
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.routing import KEYS_PER_SHARE, Hints, routing_key
from kvguard.serving.identity.signed import read_identity, sign
from kvguard.serving.placement import SLACK, Placement
from kvguard.serving.refusals import Refusal
from kvguard.testing.server import bearer


class Site:
    def __init__(self, folder):
        created = make_policy(folder, {"acme": "", "globex": "", "peruser": 'scope = "user"'})
        self.path = created.path
        self.keys = created.tenant_keys | {"admin": created.admin_key, "metrics": created.metrics_key}
        self.keys |= {role: edits.add_key(self.path, Caller(role)) for role in ("gateway", "router")}
        self.edge = Edge(Policy.load(self.path), settle=0)

    def send(self, method, path, who, headers=None):
        async def run():
            async with httpx.AsyncClient(
                transport=httpx.ASGITransport(self.edge), base_url="http://e"
            ) as http:
                sent = bearer(self.keys.get(who, who)) | (headers or {})
                return await http.request(method, path, headers=sent)

        return asyncio.run(run())

    def ask(self, who, headers=None, target="/v1/completions", method="POST"):
        named = {"X-Original-Method": method, "X-Original-URI": target}
        return self.send("GET", "/nginx", who, named | (headers or {}))

    def identity(self, who, headers=None):
        return self.ask(who, headers).raise_for_status().headers["authorization"].encode()

    def read(self, *values):
        """As a server does, with the policy as it is on disk now."""
        return read_identity(Policy.load(self.path), [(b"authorization", value) for value in values])


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_the_identity_carries_tenant_user_and_hints_and_shows_none_of_them(site):
    headers = {"X-Tenant-Id": "peruser", "X-User-Id": "änn".encode(), "X-Cache-Salt": "pepper"}
    value = site.identity("gateway", headers)
    principal, hints = site.read(value)
    assert (principal.tenant, principal.user, principal.key) == ("peruser", "änn", site.keys["gateway"])
    assert hints == Hints(None, "pepper", via_edge=True)
    assert site.read(value + b"~salted").hints.body_had_salt
    assert not any(text.encode() in value for text in ("peruser", "pepper", site.keys["gateway"]))


def test_every_field_of_a_principal_crosses(site):
    made = Principal("acme", "lone \ud800", site.keys["gateway"], "pro", "gateway")
    assert None not in dataclasses.astuple(made)
    read = site.read(sign(site.edge.policy.keyring, made, Hints())).principal
    assert dataclasses.astuple(read) == dataclasses.astuple(made)


def test_a_forged_foreign_or_expired_identity_is_refused(site, tmp_path):
    (tmp_path / "other").mkdir()
    other, good = Site(tmp_path / "other"), site.identity("acme")
    assert site.read(good).principal.tenant == "acme"
    flipped = [good[:at] + (b"B" if good[at] == ord("A") else b"A") + good[at + 1 :] for at in range(12, 90)]
    bad = [
        *flipped,
        *(good[:-8], good + b"!", b"Bearer kvi1_", b"Bearer kvi1_\xff", good + b"A" * 20000),
        sign(other.edge.policy.keyring, Principal("acme"), Hints()),
        sign(site.edge.policy.keyring, Principal("acme"), Hints(), seconds=-1),
    ]
    for value in bad:
        with pytest.raises(Refusal) as refused:
            read_identity(site.edge.policy, [(b"authorization", value)])
        assert refused.value.status_code == 401


def test_a_revoked_key_ends_its_identities_even_while_the_edge_lags(site):
    edits.revoke_key(site.path, key_digest(site.keys["acme"]))
    late = site.identity("acme")
    with pytest.raises(Refusal, match="not valid"):
        site.read(late)
    assert site.read(site.identity("globex"))
    asyncio.run(site.edge.poll())
    assert site.ask("acme").headers["x-kvguard-status"] == "401"


def test_a_policy_without_a_routers_key_accepts_no_identity_and_starts_no_edge(site):
    value = site.identity("acme")
    assert site.read(value)
    edits.revoke_key(site.path, key_digest(site.keys["router"]))
    with pytest.raises(Refusal, match="not valid"):
        site.read(value)
    with pytest.raises(PolicyError, match="key add --router"):
        Edge(Policy.load(site.path))


def test_identities_end_when_the_last_routers_key_expires(site, monkeypatch):
    now = time.time()
    edits.revoke_key(site.path, key_digest(site.keys["router"]), at=now + 3600)
    policy = Policy.load(site.path)
    headers = [(b"authorization", sign(policy.keyring, Principal("acme"), Hints(), seconds=10_000))]
    assert read_identity(policy, headers).principal.tenant == "acme"
    monkeypatch.setattr(time, "time", lambda: now + 3700)
    with pytest.raises(Refusal, match="not valid"):
        read_identity(policy, headers)


def test_a_server_that_has_no_hook_takes_no_identity_from_one(site):
    with pytest.raises(Refusal, match="not valid"):
        site.read(sign(site.edge.policy.keyring, Principal("acme", source="hook"), Hints()))


def test_a_request_without_a_key_is_the_anonymous_tenants_and_a_wrong_key_is_not(site):
    site.path.write_text('anonymous_tenant = "globex"\n' + site.path.read_text())
    asyncio.run(site.edge.poll())
    principal = site.read(site.identity(None)).principal
    assert (principal.tenant, principal.source) == ("globex", "anonymous")
    assert site.ask("wrong").headers["x-kvguard-status"] == "401"


def test_only_a_routers_key_may_stand_before_an_identity(site):
    value = site.identity("acme")
    assert site.read(f"Bearer {site.keys['router']}".encode(), value).principal.tenant == "acme"
    for first in (f"Bearer {site.keys['globex']}".encode(), site.identity("globex")):
        with pytest.raises(Refusal, match="more than once"):
            site.read(first, value)


def test_an_identity_cannot_be_renewed(site):
    assert site.ask(site.identity("acme").decode().removeprefix("Bearer ")).status_code == 403


@pytest.mark.parametrize(
    ("who", "method", "target", "headers", "status"),
    [
        (None, "POST", "/generate", {}, 401),
        ("wrong", "POST", "/generate", {}, 401),
        ("wrong", "GET", "/workers", {}, 401),
        ("router", "POST", "/generate", {}, 403),
        ("admin", "POST", "/flush_cache", {}, 403),
        ("admin", "GET", "/v1/models", {}, 403),
        ("acme", "POST", "/flush_cache", {}, 403),
        ("acme", "GET", "/health_generate", {}, 403),
        ("acme", "GET", "/workers", {}, 404),
        ("acme", "GET", "/v1/models/%2e%2e%2f%2e%2e%2fworkers", {}, 404),
        ("acme", "GET", "/workers/x%2f%2e%2e%2f%2e%2e%2fgenerate", {}, 404),
        ("acme", "POST", "/generate", {"X-Tenant-Id": "globex"}, 400),
        ("acme", "POST", "/generate", {"X-Conversation-Id": "c" * 1025}, 400),
        ("gateway", "POST", "/generate", {"X-Tenant-Id": "nobody"}, 403),
    ],
)
def test_only_a_tenant_on_a_tenants_route_passes(site, who, method, target, headers, status):
    nginx, envoy = site.ask(who, headers, target, method), site.send(method, f"/envoy{target}", who, headers)
    assert (nginx.status_code, nginx.headers["x-kvguard-status"]) == (403, str(status))
    assert (envoy.status_code, envoy.json()) == (status, json.loads(nginx.headers["x-kvguard-refusal"]))
    assert "authorization" not in {*nginx.headers, *envoy.headers}


def test_both_proxies_get_the_same_routing_key_and_a_user_may_still_come_from_the_body(site):
    envoy = site.send("POST", "/envoy/v1/messages?beta=true", "peruser").raise_for_status()
    assert envoy.headers["x-smg-routing-key"] == site.ask("peruser").headers["x-smg-routing-key"]
    assert site.read(envoy.headers["authorization"].encode()).principal.user is None


def test_a_refused_file_still_tightens_and_the_status_says_so(site):
    edits.set_suspended(site.path, "acme", True)
    site.path.write_text("mistake = 1\n" + site.path.read_text())
    asyncio.run(site.edge.poll())
    assert [site.ask(who).status_code for who in ("acme", "globex")] == [403, 200]
    status = site.send("GET", "/kvguard/status", "metrics").json()
    assert "mistake" in status["policy"]["error"]
    assert (status["admitted"], status["refusals"]) == (1, {"tenant_refused": 1})
    for who in (None, "globex", "router"):
        assert site.send("GET", "/kvguard/status", who).is_client_error


def test_routing_keys_are_steady_bounded_and_unrelated_between_tenants(site):
    policy = site.edge.policy

    def key(name, user=None, conversation=None):
        return routing_key(policy.keyring, policy.tenant(name), user, conversation)

    assert key("acme") == key("acme") != key("globex")
    assert key("acme", "ann", "c") == key("acme", "bob", "c")
    assert len({key("acme", f"user {n}") for n in range(100)}) > 90
    ours, theirs = ([key(name, None, str(n)) for n in range(6000)] for name in ("acme", "globex"))
    assert KEYS_PER_SHARE / 2 < len(set(ours)) <= KEYS_PER_SHARE
    assert set(ours).isdisjoint(theirs)
    together = sum(int(a, 16) % 2 == int(b, 16) % 2 for a, b in zip(ours, theirs, strict=True))
    assert 2500 < together < 3500


def test_a_key_stays_at_home_until_its_own_load_spills_it():
    placement, key, other = Placement(4), "a1", "b1"
    for _ in range(100):
        placement.take(other)
    taken = [placement.take(key) for _ in range(400)]
    assert taken[: SLACK + 1] == [1] * SLACK + [2]
    assert max(Counter(taken).values()) - min(Counter(taken).values()) <= SLACK
    assert set(taken) == {0, 1, 2, 3}
    for replica in taken:
        placement.give_back(key, replica)
    assert placement.take(key) == 1


def test_the_edge_needs_neither_torch_nor_sglang():
    code = "import sys, kvguard.cli, kvguard.edge.app; print({'torch', 'sglang'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
