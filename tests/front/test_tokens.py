"""Who a token, a gateway, the hook or a request without a key is taken for. No server is needed."""

import asyncio
import base64
import contextlib
import hmac
import http.server
import json
import threading
import time
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from kvguard import Policy, PolicyError
from kvguard.edge.decisions import admit
from kvguard.policy import key_digest
from kvguard.serving.identity import key_sets
from kvguard.serving.identity.callers import identify, look_up, may_name_user
from kvguard.serving.identity.signed import read_identity
from kvguard.serving.refusals import Refusal
from kvguard.serving.routes import ROUTES
from kvguard.serving.tenancy import Tenancy


@pytest.fixture
def site(new_site, provider):
    site = new_site()
    del site.document["gateway"]["identity_hook"]
    site.document |= {"jwt": dict(provider.table), "plans": {"free": {"max_running_requests": 2}}}
    (site.folder / "jwks.json").write_text(provider.jwks("one"))
    return site


def load(site):
    site.save()
    return Policy.load(site.path)


async def ask(policy, key=None, hook=None, path="/generate", **named):
    """The request's context, or its refusal."""
    named |= {"authorization": f"Bearer {key}"} if key else {}
    headers = [(name.replace("_", "-").encode(), value.encode()) for name, value in named.items()]
    try:
        return look_up(policy, await identify(policy, ROUTES[path], headers, hook))
    except Refusal as refusal:
        return refusal


def who(policy, *key, **more):
    """The tenant, user and plan, or the reason of the refusal."""
    found = asyncio.run(ask(policy, *key, **more))
    return found.reason if isinstance(found, Refusal) else (found.tenant.name, found.user, found.tenant.plan)


def test_claims_are_text_or_integers_and_may_be_nested(site, provider):
    policy = load(site)
    assert who(policy, provider.token("initech", sub="ann", plan="free")) == ("initech", "ann", "free")
    assert who(policy, provider.token(42, sub=0, jti=1)) == ("42", "0", None)
    assert who(policy, provider.token("a", aud=["other", "inference"], iat=time.time() + 5))[0] == "a"
    assert who(policy, "EMPTY", x_api_key=provider.token("a"))[0] == "a"
    site.document["jwt"] |= {"tenant_claim": "https://example.com/org", "plan_claim": "billing.plan"}
    claims = {"https://example.com/org": "é", "billing": {"plan": "free"}}
    assert who(load(site), provider.token(None, **claims)) == ("é", None, "free")


WRONG = {
    "another issuer": {"iss": "https://id.example.com/"},
    "another audience": {"aud": "inference2"},
    "lacks exp, iss or aud": {"exp": None},
    "lacks exp, iss": {"iss": None},
    "iss or aud": {"aud": None},
    "exp is not a number": {"exp": "9999999999"},
    "has not come yet": {"nbf": 2**40},
    "malformed": {"nbf": float("inf")},
    "lacks the claim org": {"org": ""},
    "org is neither text nor an integer": {"org": True},
    "sub is neither": {"sub": 1.5},
    "plan is neither": {"plan": ["free"]},
    "none of the provider's keys": {"kid": "other"},
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_token_is_told_from_an_expired_one(site, provider, cause):
    policy = load(site)
    for expiry in ({}, {"exp": 1}):
        wrong = asyncio.run(ask(policy, provider.token(**{"org": "hunter2"} | expiry | WRONG[cause])))
        assert (wrong.reason, wrong.status_code) == ("token_invalid", 401)
        assert cause in str(wrong) and "hunter2" not in str(wrong)
    expired = asyncio.run(ask(policy, provider.token("a", exp=time.time() - 1)))
    assert (expired.reason, expired.status_code, str(expired)) == (
        "token_expired",
        401,
        "the token has expired",
    )


def test_only_the_policys_algorithms_and_keys_count(site, provider):
    def part(value):
        raw = value if isinstance(value, bytes) else json.dumps(value).encode()
        return base64.urlsafe_b64encode(raw).decode().rstrip("=")

    policy, claims, stranger = load(site), provider.claims("a"), provider.keys["stranger"]
    pem = (
        provider.keys["one"]
        .public_key()
        .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    with_public_key = f"{part({'alg': 'HS256', 'kid': 'one'})}.{part(claims)}"
    head, body, signature = provider.token("a").split(".")
    tokens = [
        f"{part({'alg': 'none', 'kid': 'one'})}.{body}.",
        f"{with_public_key}.{part(hmac.digest(pem, with_public_key.encode(), 'sha256'))}",
        jwt.encode(claims, stranger, "ES256", {"kid": "one"}),
        jwt.encode(claims, stranger, "ES256", {"jwk": json.loads(provider.jwks("stranger"))["keys"][0]}),
        f"{head}.{part(provider.claims('b'))}.{signature}",
        f"{head}.{body}.",
        *(
            f"{part(header)}.{body}.{signature}"
            for header in ({"alg": ["ES256"]}, {"alg": "ES256", "kid": 1}, {"alg": "RS256"}, {"alg": "EdDSA"})
        ),
        part(b'{"a":' + b"[" * 5000) + f".{body}.{signature}",
    ]
    assert [who(policy, token) for token in tokens] == ["token_invalid"] * len(tokens)
    assert who(policy, jwt.encode(claims, provider.keys["one"], "ES256"))[0] == "a"
    site.document["jwt"]["algorithms"] = ["RS256"]
    assert who(load(site), provider.token("a")) == "token_invalid"


def test_a_key_file_as_providers_publish_it_is_read_and_weak_keys_are_not(site, provider):
    signers = {"RS256": rsa.generate_private_key(65537, 2048), "EdDSA": ed25519.Ed25519PrivateKey.generate()}
    entries = [jwt.get_algorithm_by_name(a).to_jwk(k.public_key(), as_dict=True) for a, k in signers.items()]
    weak = jwt.algorithms.RSAAlgorithm.to_jwk(
        rsa.generate_private_key(65537, 1024).public_key(), as_dict=True
    )
    private = jwt.algorithms.RSAAlgorithm.to_jwk(signers["RS256"], as_dict=True)
    unusable = [weak, private, entries[0] | {"use": "enc"}, {"kty": "oct", "k": "c2VjcmV0"}, {"kty": "EC"}, 7]
    path = site.folder / "jwks.json"
    path.write_text(json.dumps({"keys": [*unusable, *entries]}, indent=2), "utf-8-sig", newline="\r\n")
    for algorithm, key in signers.items():
        assert who(load(site), jwt.encode(provider.claims("a"), key, algorithm))[0] == "a"
    for text, cause in ((json.dumps({"keys": unusable}), "no public signing key"), ("[]", "not a JWKS")):
        path.write_text(text)
        with pytest.raises(PolicyError, match=f"jwt.jwks_file.*{cause}"):
            Tenancy(None, load(site))


@pytest.fixture
def remote(site, provider, monkeypatch):
    """The provider's keys at a URL, and a clock for the key set that only the test moves."""
    state = SimpleNamespace(body=provider.jwks("one"), status=200, fetches=0, now=0.0, open=threading.Event())
    state.open.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.fetches += 1
            state.open.wait(30)
            self.send_response(state.status)
            self.send_header("Location", "/moved")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(state.body.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(key_sets, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(key_sets, "WAIT_SECONDS", 30)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        del site.document["jwt"]["jwks_file"]
        site.document["jwt"]["jwks_url"] = f"http://127.0.0.1:{server.server_port}/{site.folder.name}"
        state.policy = load(site)
        try:
            yield state
        finally:
            state.open.set()
            server.shutdown()


def finish_fetching(policy):
    if (fetching := key_sets.key_set_of(policy).refresh()) is not None:
        fetching.result(30)


def test_keys_rotate_and_unknown_ids_do_not_hammer_the_provider(remote, provider):
    async def flood():
        tokens = [jwt.encode({}, provider.keys["one"], "ES256", {"kid": str(n)}) for n in range(200)]
        return {refusal.reason for refusal in await asyncio.gather(*(ask(remote.policy, t) for t in tokens))}

    assert [asyncio.run(flood()), asyncio.run(flood())] == [{"token_invalid"}] * 2
    assert (who(remote.policy, provider.token("a"))[0], remote.fetches) == ("a", 1)
    remote.body, remote.now = provider.jwks("one", "two"), 10
    assert (who(remote.policy, provider.token("a", "two"))[0], remote.fetches) == ("a", 2)
    remote.body, remote.now = provider.jwks("two"), 1000
    assert [who(remote.policy, provider.token("a", kid)) for kid in ("one", "two")] == [
        "token_invalid",
        ("a", None, None),
    ]
    assert remote.fetches == 3


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (503, "", "HTTP 503"),
        (302, "", "HTTP 302"),
        (200, "<html>", "not a JWKS"),
        (200, " " * 2**21, "limit"),
    ],
    ids=["down", "redirect", "a page", "too large"],
)
def test_a_provider_that_is_down_lets_nobody_new_in_and_locks_nobody_out(
    remote, provider, status, body, cause
):
    working = remote.body
    remote.status, remote.body = status, body
    assert who(remote.policy, provider.token("a")) == "provider_down"
    assert cause in key_sets.key_set_of(remote.policy).error
    remote.status, remote.body, remote.now = 200, working, 10
    assert who(remote.policy, provider.token("a"))[0] == "a"
    remote.status, remote.body, remote.now = status, body, 3600
    assert who(remote.policy, provider.token("a"))[0] == "a"
    assert who(remote.policy, provider.token("a", "two")) == "token_invalid"
    assert remote.fetches == 3
    remote.now += key_sets.TRUST_SECONDS
    assert who(remote.policy, provider.token("a")) == "provider_down"
    finish_fetching(remote.policy)


def test_a_provider_that_hangs_stalls_no_known_key(site, remote, provider, monkeypatch):
    assert who(remote.policy, provider.token("a"))[0] == "a"
    remote.open.clear()
    remote.body, remote.now = provider.jwks("one", "two"), 301

    async def meanwhile():
        waiting = asyncio.create_task(ask(remote.policy, provider.token("a", "two")))
        await asyncio.sleep(0)
        served = [await ask(remote.policy, key) for key in (provider.token("b"), site.keys["acme"])]
        assert ([context.tenant.name for context in served], waiting.done()) == (["b", "acme"], False)
        monkeypatch.setattr(key_sets, "WAIT_SECONDS", 0.01)
        assert (await ask(remote.policy, provider.token("a", "three"))).reason == "token_invalid"
        remote.open.set()
        assert (await waiting).tenant.name == "a"

    asyncio.run(meanwhile())
    assert remote.fetches == 2


def test_a_token_enters_a_listed_tenant_only_where_the_policy_says_so(site, provider):
    site.document["tenants"]["initech"] = {"keys": [], "external": True, "weight": 3}
    site.document["tenants"]["fixed"] = {"keys": [], "external": True, "plan": "free"}
    policy = load(site)
    for name in ("acme", "ACME", "corp", "paused", "Initech", "kvguard/system", "a\nb"):
        assert who(policy, provider.token(name)) == "tenant_refused"
    assert who(policy, provider.token("initech", plan="free")) == ("initech", None, "free")
    assert who(policy, provider.token("fixed", plan="gold")) == ("fixed", None, "free")
    assert who(policy, provider.token("other", plan="gold")) == "unknown_plan"
    assert who(policy, provider.token("other"), x_tenant_id="acme") == "bad_header"
    assert who(policy, site.keys["gateway"], x_tenant_id="other") == "tenant_refused"
    site.document["jwt"]["listed_tenants"] = "any"
    assert who(load(site), provider.token("acme", plan="free")) == ("acme", None, None)


def test_only_the_token_names_the_user_if_the_policy_has_a_claim_for_it(site, provider):
    site.document["plans"]["free"]["scope"] = "user"
    policy = load(site)
    context = asyncio.run(ask(policy, provider.token("a", sub="ann", plan="free"), x_user_id="bob"))
    assert (context.user, may_name_user(policy, context.principal)) == ("ann", False)
    assert "needs the claim sub" in str(
        asyncio.run(ask(policy, provider.token("a", plan="free"), x_user_id="b"))
    )
    del site.document["jwt"]["user_claim"]
    context = asyncio.run(
        ask(policy := load(site), provider.token("a", sub="ann", plan="free"), x_user_id="bob")
    )
    assert (context.user, may_name_user(policy, context.principal)) == ("bob", True)


def test_a_gateways_headers_have_the_policys_names_and_no_others(site):
    gateway, sent = site.keys["gateway"], {"x_tenant_id": "acme", "x_user_id": "eve", "x_plan": "free"}
    site.document["gateway"]["unlisted_tenants"] = "defaults"
    assert who(load(site), gateway, x_tenant_id="kong", x_plan="free") == ("kong", None, None)
    names = {"tenant_header": "X-Consumer-Custom-ID", "user_header": "x-sub", "plan_header": "X-PLAN"}
    site.document["gateway"] |= names
    policy = load(site)
    assert who(policy, gateway, x_consumer_custom_id="kong", **sent) == ("kong", None, "free")
    assert who(policy, gateway, x_consumer_custom_id="peruser", x_sub="ann", **sent) == (
        "peruser",
        "ann",
        None,
    )
    assert "needs X-Consumer-Custom-ID" in str(asyncio.run(ask(policy, gateway, **sent)))
    assert who(policy, site.keys["globex"], x_consumer_custom_id="acme") == "bad_header"
    assert who(policy, site.keys["globex"], x_tenant_id="acme") == "bad_header"
    assert who(policy, site.keys["peruser"], x_user_id="ann", x_plan="free") == ("peruser", "ann", None)


def test_the_hook_gives_a_plan_and_can_be_kept_out_of_listed_tenants(site):
    site.document["gateway"]["unlisted_tenants"] = "defaults"
    assert who(load(site), hook=lambda _: ("new", None, "free")) == ("new", None, "free")
    assert who(load(site), hook=lambda _: "globex")[0] == "globex"
    site.document["gateway"]["listed_tenants"] = "external"
    assert who(load(site), hook=lambda _: "globex") == "tenant_refused"
    assert who(load(site), site.keys["gateway"], x_tenant_id="globex") == "tenant_refused"
    assert who(load(site), hook=lambda _: "new")[0] == "new"


def test_the_anonymous_tenant_gets_requests_without_a_key_and_no_others(site, provider):
    assert who(load(site)) == "no_key"
    site.document["anonymous_tenant"] = "globex"
    policy = load(site)
    assert who(policy) == who(policy, hook=lambda _: None) == ("globex", None, None)
    assert who(policy, "kvg_mistyped") == "unknown_key"
    assert who(policy, provider.token("a", exp=1)) == "token_expired"
    assert who(policy, x_tenant_id="acme") == who(policy, path="/flush_cache") == "no_key"


def test_the_plan_crosses_the_edge_and_the_servers_own_policy_has_the_last_word(site, provider):
    site.document["router_keys"] = [key_digest(site.keys["router"])]
    sent = [(b"authorization", f"Bearer {provider.token('a', sub='ann', plan='free')}".encode())]
    admission = asyncio.run(admit(load(site), None, ROUTES["/generate"], sent))

    def on_the_server():
        policy = load(site)
        return look_up(policy, read_identity(policy, [(b"authorization", admission.authorization)]).principal)

    context = on_the_server()
    assert (context.tenant.plan, context.tenant.max_running_requests, context.user) == ("free", 2, "ann")
    site.document["tenants"]["a"] = {"keys": []}
    with pytest.raises(Refusal, match="may not use this server"):
        on_the_server()


def test_a_reload_ends_the_requests_that_it_would_not_have_let_in(site, provider):
    site.document["anonymous_tenant"] = "globex"
    tenancy = Tenancy(None, load(site))
    keys = [None, provider.token("a", plan="free"), provider.token("b"), site.keys["globex"]]
    running = [tenancy.open(asyncio.run(ask(tenancy.policy, key)).principal) for key in keys]

    def ended():
        tenancy.adopt(load(site), None)
        return [context.refusal and context.refusal.reason for context in running]

    assert ended() == [None] * 4
    del site.document["anonymous_tenant"], site.document["plans"]
    assert ended() == ["no_key", "unknown_plan", None, None]
    site.document["jwt"]["issuer"] = "https://other.example.com"
    assert ended() == ["no_key", "unknown_plan", "unknown_key", None]
