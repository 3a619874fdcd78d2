"""nginx or Envoy, the edge, a stock router and two real servers, of which one is data-parallel."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import anthropic
import jwt
import openai
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from traffic import eventually, make_policy, started_together

from kvguard import audit
from kvguard.audit.client import Client
from kvguard.audit.routes import Route
from kvguard.audit.routing import check_routing
from kvguard.audit.statistics import Plan
from kvguard.policy import Caller, Policy, edits
from kvguard.testing import Fault, Faults, fleet, serve, tiny_model
from kvguard.testing.server import bearer, greedy

pytestmark = pytest.mark.long

ENVOY = Path(__file__).parents[2] / "deploy" / "envoy.yaml"
FLAGS = ("--served-model-name", "tiny", "--enable-response-store", "--enable-metrics")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TENANTS = {"acme": "", "globex": "", "peruser": 'scope = "user"'}
CUSTOMERS = """
[jwt]
issuer = "https://id.example.com"
audience = "inference"
jwks_file = "jwks.json"
tenant_claim = "org"
user_claim = "sub"
plan_claim = "plan"

[plans.free]
max_running_requests = 1

[plans.pro]
max_running_requests = 8
"""
SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())
SET_UPS = ("nginx+sglang_router", "nginx+smg", "envoy+sglang_router")
_numbers = itertools.count()


def first_in_ci(count):
    return [pytest.param(name, marks=[pytest.mark.matrix] * (at >= count)) for at, name in enumerate(SET_UPS)]


slow = pytest.mark.parametrize("ours", first_in_ci(1), indirect=True)


def needs(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    needs(fleet.find_nginx(), "nginx")
    needs(all(map(importlib.util.find_spec, ("sglang_router", "smg"))), "sglang-router and smg")
    policy = make_policy(tmp_path_factory.mktemp("policy"), TENANTS, CUSTOMERS)
    public = jwt.algorithms.ECAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)
    policy.path.with_name("jwks.json").write_text(json.dumps({"keys": [public]}))
    keys = policy.tenant_keys | {
        role: edits.add_key(policy.path, Caller(role)) for role in ("gateway", "router")
    }
    env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with (
        started_together(
            serve(tiny_model(), *FLAGS, policy=policy.path, faults=True),
            serve(tiny_model(), *FLAGS, "--dp-size", "2", policy=policy.path, env=env),
        ) as replicas,
        contextlib.ExitStack() as restarts,
    ):
        yield types.SimpleNamespace(policy=policy, keys=keys, replicas=replicas, restarts=restarts)


def serve_envoy(edge, router, replicas):
    def command(port, folder):
        text = ENVOY.read_text()
        for shipped, server in zip((30100, 30200, 30001, 30002), (edge, router, *replicas), strict=True):
            text = text.replace(f"value: {shipped} ", f"value:  {server.url.rpartition(':')[2]} ")
        (folder / "envoy.yaml").write_text(text.replace("value: 8080 ", f"value: {port} "))
        return ["envoy", "-c", str(folder / "envoy.yaml"), "--concurrency", "1", "--disable-hot-restart"]

    return fleet.run_on_loopback(command)


@pytest.fixture(scope="module", params=first_in_ci(2))
def ours(site, request):
    proxy, name = request.param.split("+")
    if proxy == "envoy" and not shutil.which("envoy"):
        pytest.skip("needs envoy")
    serve_proxy = serve_envoy if proxy == "envoy" else fleet.serve_nginx
    with (
        fleet.serve_edge(site.policy.path) as edge,
        fleet.serve_router(site.replicas, site.keys["router"], *fleet.BLIND_FLAGS, name=name) as router,
        serve_proxy(edge, router, site.replicas) as front,
    ):
        yield Running(site, front, edge, router, name, serve_proxy)


def words(count=60):
    return " ".join(random.choices(["red", "dog", "sea", "old", "run", "two", "map", "sky"], k=count))


def body_for(path, text):
    if path == "/generate":
        return greedy(text, 1)
    given = {"prompt": text} if path == COMPLETIONS else {"messages": [{"role": "user", "content": text}]}
    return {"model": "tiny", "max_tokens": 1, **given}


def is_hit(response):
    answer = response.raise_for_status().json()
    counts = answer.get("meta_info") or answer["usage"].get("prompt_tokens_details") or {}
    return counts.get("cached_tokens", 0) > 50


class Running:
    def __init__(self, site, front, edge, router, name, serve_proxy):
        self.front, self.edge, self.router, self.name, self.serve_proxy = (
            front,
            edge,
            router,
            name,
            serve_proxy,
        )
        self.keys, self.replicas, self.policy = site.keys, site.replicas, site.policy
        self.restarts = site.restarts

    def ask(self, who, text, path=COMPLETIONS, fields=None, **headers):
        return self.front.post(
            path, self.keys.get(who, who), body_for(path, text) | (fields or {}), **headers
        )

    def hit(self, *arguments, **headers):
        return is_hit(self.ask(*arguments, **headers))

    def served(self):
        statuses = [one.get("/kvguard/status", self.policy.metrics_key).json() for one in self.replicas]
        return [status["tenants"]["acme"]["requests"] for status in statuses]

    def where(self, path, **headers):
        before = self.served()
        self.ask("acme", "hello", path, **headers).raise_for_status()
        return [now - then for now, then in zip(self.served(), before, strict=True)].index(1)

    def conversations(self, path):
        """For each server, a conversation of acme's that it gets."""
        found = {}
        for name in itertools.islice(map(str, _numbers), 40):
            found[self.where(path, X_Conversation_Id=name)] = name
            if len(found) == 2:
                return [found[0], found[1]]
        pytest.fail("40 conversations went to one server")


def kvguard(*arguments, **env):
    command = [sys.executable, "-m", "kvguard.cli", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def routing_finding(url, keys, path=COMPLETIONS):
    settings = audit.Settings(
        url, audit.Caller(keys["acme"]), audit.Caller(keys["globex"]), prompt_tokens=100
    )

    async def check():
        async with contextlib.aclosing(Client(settings)) as client:
            return await check_routing(
                client, Route(path, "tiny"), "routing", Plan.of(settings, 1), lambda: None
            )

    return asyncio.run(check())


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/generate"])
def test_keys_gateways_and_users_keep_their_hits_and_get_nobody_elses(ours, path):
    text = words()
    assert [ours.hit(who, text, path) for who in ("acme", "acme", "acme", "globex")] == [0, 1, 1, 0]
    assert ours.hit("gateway", text, path, X_Tenant_Id="acme")
    assert ours.hit(None, text, path, X_Api_Key=ours.keys["acme"])
    assert [ours.hit("peruser", text, path, X_User_Id=user) for user in ("ann", "ann", "bob")] == [0, 1, 0]
    text = words()
    field = "safety_identifier" if path == CHAT else "user"  # sglang-router drops `user` on chat
    assert [ours.hit("peruser", text, path, {field: user}) for user in ("ann", "ann", "bob")] == [0, 1, 0]
    assert ours.ask("peruser", text, path).status_code == 400


def test_a_customer_with_a_token_keeps_its_hits_and_its_plan(ours):
    def token(org, plan, seconds=600):
        claims = {"iss": "https://id.example.com", "aud": "inference", "exp": int(time.time()) + seconds}
        return jwt.encode(claims | {"org": org, "sub": "ann", "plan": plan}, SIGNING_KEY, "ES256")

    text = words()
    assert [ours.hit(token(org, "free"), text) for org in ("walk-in", "walk-in", "other")] == [0, 1, 0]
    two = [ours.ask(token("walk-in", plan), "hello", COMPLETIONS, {"n": 2}) for plan in ("free", "pro")]
    assert (two[0].is_client_error, "at most 1 may" in two[0].text) == (True, True)
    assert two[1].is_success
    assert ours.ask(token("walk-in", "gold"), text).status_code == 403
    expired = ours.ask(token("walk-in", "free", -5), text)
    assert (expired.status_code, "expired" in expired.text) == (401, True)


def test_the_openai_and_anthropic_clients_work_and_streams_are_not_held_back(ours):
    key, messages = ours.keys["acme"], [{"role": "user", "content": "Hello"}]
    with openai.OpenAI(base_url=f"{ours.front.url}/v1", api_key=key, max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["tiny"]
        endless = {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(model="tiny", messages=messages, **endless) as stream:
            assert next(stream).choices[0].finish_reason is None
            statuses = [one.get("/kvguard/status", ours.policy.metrics_key).json() for one in ours.replicas]
            assert sum(status["tenants"]["acme"]["running"] for status in statuses) == 1
        with pytest.raises(openai.AuthenticationError, match="not valid"):
            client.with_options(api_key="wrong").chat.completions.create(model="tiny", messages=messages)
    with anthropic.Anthropic(base_url=ours.front.url, api_key=key, max_retries=0) as client:
        assert client.messages.create(model="tiny", max_tokens=3, messages=messages).usage.output_tokens
        with client.messages.stream(model="tiny", max_tokens=3, messages=messages) as stream:
            assert stream.get_final_message().usage.output_tokens


def test_strangers_and_bad_requests_take_no_server_out_of_service(ours):
    homes, before = ours.conversations(COMPLETIONS), ours.served()
    for _ in range(20):
        assert ours.ask("wrong", "hello").status_code == 401
        for name in homes:
            assert (
                ours.ask("acme", "hello", COMPLETIONS, {"lora_path": "x"}, X_Conversation_Id=name).status_code
                == 403
            )
    assert ours.served() == before
    assert "LoRA" in ours.ask("acme", "hello", COMPLETIONS, {"lora_path": "x"}).text
    assert [ours.where(COMPLETIONS, X_Conversation_Id=name) for name in homes] == [0, 1]


def test_only_tenants_routes_are_exposed(ours):
    assert ours.router.get("/workers").is_success
    for path in ("/workers", "/get_loads", "/engine_metrics", "/server_info", "/metrics", "/.kvguard-edge"):
        for key in (None, ours.keys["acme"], ours.keys["router"], ours.policy.admin_key):
            response = ours.front.get(path, key)
            assert response.is_client_error, path
            assert "authorization" not in response.headers
    asks = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert ours.front.http.options(CHAT, headers=asks).headers["access-control-allow-origin"]


@pytest.mark.parametrize("path", [COMPLETIONS, "/generate"])
def test_a_client_neither_names_its_replica_nor_is_told_it(ours, path):
    homes = ours.conversations(path)
    for number, (home, name) in itertools.product(range(4), enumerate(homes)):
        steering = {"X_SMG_Routing_Key": f"k{number}", "X_SMG_Target_Worker": str(number % 2)}
        assert ours.where(path, X_Conversation_Id=name, **steering) == home
    assert [name for name in ours.ask("acme", "hello", path).headers if "smg" in name] == []


def test_inside_a_server_a_key_keeps_its_replica_and_a_tenant_spreads(ours):
    server, key, text = ours.replicas[1], ours.keys["acme"], words()

    def rank(target, fields=None, **headers):
        answer = target.post("/generate", key, greedy(text, 1) | (fields or {}), **headers).raise_for_status()
        return answer.json()["meta_info"]["dp_rank"]

    home = ours.conversations("/generate")[1]
    assert [rank(server, {"routed_dp_rank": wanted}) for wanted in (0, 1)] == [0, 1]
    through = {
        rank(ours.front, {"routed_dp_rank": wanted}, X_Conversation_Id=home) for wanted in (0, 1, None)
    }
    assert through == {rank(server, X_Conversation_Id=home)}
    assert {rank(server, X_User_Id=f"user {number}") for number in range(30)} == {0, 1}
    batch = server.post("/generate", key, greedy("", 1) | {"text": ["hello"] * 12}).raise_for_status().json()
    assert sorted(sum(one["meta_info"]["dp_rank"] == at for one in batch) for at in (0, 1)) == [2, 10]


def test_stored_responses_and_sessions_find_their_replica(ours):
    front, key, homes = ours.front, ours.keys["acme"], ours.conversations("/generate")
    for home, other in (homes, homes[::-1]):
        asked = {"model": "tiny", "input": "Hello", "max_output_tokens": 4}
        stored = (
            front.post("/v1/responses", key, asked, X_Conversation_Id=home).raise_for_status().json()["id"]
        )
        front.post(
            "/v1/responses", key, asked | {"previous_response_id": stored}, X_Conversation_Id=home
        ).raise_for_status()
        for name in (home, other) if ours.serve_proxy is fleet.serve_nginx else (home,):
            found = front.http.get(
                f"/v1/responses/{stored}", headers=bearer(key) | {"X-Conversation-Id": name}
            )
            assert found.json()["id"] == stored
        assert front.get(f"/v1/responses/{stored}", ours.keys["globex"]).status_code == 404

        session = front.post(
            "/open_session", key, {"capacity_of_str_len": 1000}, X_Conversation_Id=home
        ).json()
        last, lengths = None, []
        for _ in range(2):
            turn = {"session_params": {"id": session, "rid": last}}
            meta = ours.ask("acme", words(20), "/generate", turn, X_Conversation_Id=home).json()["meta_info"]
            last, lengths = meta["id"], [*lengths, meta["prompt_tokens"]]
        assert lengths[1] > 2 * lengths[0] - 5
        front.post("/close_session", key, {"session_id": session}, X_Conversation_Id=home).raise_for_status()


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/generate"])
def test_a_clients_salt_is_honoured_or_refused(ours, path):
    text = words()
    assert [ours.hit("acme", text, path, X_Cache_Salt=salt) for salt in "aab"] == [0, 1, 0]
    # The salt comes last, behind more than nginx would keep in memory by default.
    salted = [ours.ask("acme", text, path, {"pad": " " * 100_000, "cache_salt": salt}) for salt in "ac"]
    if (ours.name, path) == ("sglang_router", CHAT):
        assert [(one.status_code, "X-Cache-Salt" in one.text) for one in salted] == [(400, True)] * 2
    else:
        assert list(map(is_hit, salted)) == [1, 0]
    assert ours.ask("acme", '{"cache_salt": "in a prompt"}', path, {"cache_salt": None}).is_success


def test_the_router_discovers_and_watches_with_its_own_key(ours):
    assert [worker["model_id"] for worker in ours.router.get("/workers").json()["workers"]] == ["tiny"] * 2
    # sglang-router cannot merge the metrics of servers that differ, as these two do.
    with fleet.serve_router(ours.replicas[:1], ours.keys["router"], name=ours.name) as router:
        metrics = router.get("/engine_metrics").raise_for_status().text
    assert ("sglang" in metrics, "acme" in metrics) == (True, False)
    if ours.name == "smg":  # sglang-router asks for /get_load, which SGLang no longer has
        eventually(lambda: ours.router.get("/get_loads").json()["loads"])
    assert ours.router.post(COMPLETIONS, None, body_for(COMPLETIONS, "hello")).status_code == 403


def test_the_client_gets_the_id_of_an_incident(ours):
    home, faults = ours.conversations(COMPLETIONS)[0], Faults(ours.replicas[0])
    faults.pool()  # waits until the scheduler is idle
    faults.arm(Fault("index", victim=[], step=0, position=-2, value=10**6))
    response = ours.ask("acme", words(), X_Conversation_Id=home)
    assert faults.fired()
    assert (response.status_code, "kv_ownership_violation: incident " in response.text) == (500, True)


def test_without_the_edge_nothing_passes(ours):
    with (
        fleet.serve_edge(ours.policy.path) as edge,
        ours.serve_proxy(edge, ours.router, ours.replicas) as front,
    ):
        assert front.post(COMPLETIONS, ours.keys["acme"], body_for(COMPLETIONS, "hello")).is_success
        edge.process.kill()
        edge.process.wait()
        before = ours.served()
        for path in (COMPLETIONS, "/generate"):
            assert front.post(path, ours.keys["acme"], body_for(path, "hello")).status_code == 503
        assert ours.served() == before


def test_status_and_purge_find_the_servers_from_the_router(ours):
    text, homes, admin = (
        words(),
        ours.conversations(COMPLETIONS),
        {"KVGUARD_ADMIN_KEY": ours.policy.admin_key},
    )
    assert [ours.hit("acme", text, X_Conversation_Id=name) for name in homes * 2] == [0, 0, 1, 1]
    receipt = json.loads(kvguard("purge", "acme", "--router", ours.router.url, **admin).stdout)
    assert (receipt["ok"], receipt["missed"], len(receipt["servers"])) == (True, [], 2)
    assert [ours.hit("acme", text, X_Conversation_Id=name) for name in homes] == [0, 0]
    where = ("--router", ours.router.url, "--url", ours.edge.url, "--policy", ours.policy.path)
    done = kvguard("status", *where, "--json", **admin)
    rows = [(row["state"], row["policy"]) for row in json.loads(done.stdout)["servers"]]
    assert (done.returncode, rows) == (0, [("ok", Policy.load(ours.policy.path).fingerprint)] * 3)


@slow
def test_routing_is_blind_behind_the_edge_and_leaks_with_the_routers_defaults(ours):
    finding = routing_finding(ours.front.url, ours.keys, CHAT)
    assert finding.verdict is audit.Verdict.ISOLATED, finding.evidence
    key = ours.keys["router"] if ours.name == "smg" else None
    with fleet.serve_router(ours.replicas, key, name=ours.name) as stock:
        finding = routing_finding(stock.url, ours.keys)
    assert finding.verdict is audit.Verdict.LEAK, finding.evidence


@pytest.mark.matrix
@pytest.mark.parametrize("ours", SET_UPS[:1], indirect=True)
def test_the_whole_audit_passes_the_fleet_and_the_native_route_shows_a_stock_routers_leak(ours):
    callers = audit.Caller(ours.keys["acme"]), audit.Caller(ours.keys["globex"])
    report = audit.run_audit(audit.Settings(ours.front.url, *callers))
    assert report.verdict is audit.Verdict.ISOLATED, report.to_json()
    with fleet.serve_router(ours.replicas, None) as stock:
        finding = routing_finding(stock.url, ours.keys, "/generate")
    assert finding.verdict is audit.Verdict.LEAK, finding.evidence


@slow
def test_a_server_that_dies_costs_only_its_own_requests_and_cache(ours):
    text, dying = words(), ours.replicas[0]
    homes = {path: ours.conversations(path) for path in (COMPLETIONS, "/generate")}

    def hits(server):
        return [
            ours.hit("acme", path + text, path, X_Conversation_Id=at[server]) for path, at in homes.items()
        ]

    assert [hits(0), hits(1), hits(0)] == [[0, 0], [0, 0], [1, 1]]
    os.killpg(dying.process.pid, signal.SIGKILL)
    dying.process.wait()
    failed = ours.ask("acme", "hello", X_Conversation_Id=homes[COMPLETIONS][0])
    assert dying.url.removeprefix("http://") not in failed.text
    assert hits(1) == [1, 1]
    for path, at in homes.items():
        eventually(
            lambda path=path, at=at: ours.ask("acme", "hello", path, X_Conversation_Id=at[0]).is_success
        )
    done = kvguard("purge", "globex", "--router", ours.router.url, KVGUARD_ADMIN_KEY=ours.policy.admin_key)
    assert (done.returncode, json.loads(done.stdout)["missed"]) == (1, [dying.url])

    port = dying.url.rpartition(":")[2]
    again = ours.restarts.enter_context(
        serve(tiny_model(), *FLAGS, "--port", port, policy=ours.policy.path, faults=True)
    )
    ours.replicas[0] = dataclasses.replace(again, url=dying.url, http=dying.http)
    eventually(lambda: len(fleet.healthy_workers(ours.router)) == 2)
    eventually(lambda: ours.where("/generate", X_Conversation_Id=homes["/generate"][0]) == 0)
    assert hits(1) == [1, 1]
    assert len(ours.conversations(COMPLETIONS)) == 2
