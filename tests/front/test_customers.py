"""A platform's customers on a real server: tokens, plans, usage, live prefixes and the first rollout."""

import contextlib
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomlkit

from kvguard import Policy
from kvguard.policy import key_digest
from kvguard.testing import tiny_model
from kvguard.testing.faults import Fault, Faults
from kvguard.testing.server import bearer, greedy

TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% if loop.first and tools %}
Tools:{% for tool in tools %}
{{ tool | tojson }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""
SYSTEM = "You are a helpful agent. Use a tool wherever one fits, and answer briefly."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"{name} a file in the customer's café",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
        },
    }
    for name in ("read", "write")
]
KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


@pytest.fixture(scope="module")
def site(new_site, provider):
    site = new_site()
    (site.folder / "jwks.json").write_text(provider.jwks("one"))
    (site.folder / "tools.json").write_text(json.dumps(TOOLS))
    (site.folder / "chat.jinja").write_text(TEMPLATE)
    site.document |= {
        "usage_log": "usage.jsonl",
        "jwt": provider.table,
        "plans": {
            "free": {"max_running_requests": 1, "max_cached_tokens": 100},
            "pro": {"max_running_requests": 8},
            "brief": {"idle_ttl": "1s"},
            "family": {"scope": "user"},
        },
        "public_prefixes": [
            {"name": "agent", "system": SYSTEM, "tools_file": "tools.json"},
            {"name": "stale", "system": "You are an agent that no client asks for."},
        ],
    }
    site.save()
    with site.running(
        tiny_model(),
        *("--served-model-name", "tiny", "--enable-response-store", "--chunked-prefill-size", "128"),
        *("--chat-template", str(site.folder / "chat.jinja"), "--max-total-tokens", "16384"),
    ):
        ready(site, "agent")
        yield site


@pytest.fixture
def customer(site, provider):
    """Returns the name under which `site` knows a token with these claims."""

    def sign_in(org, **claims):
        name = f"{org}{claims}"
        site.keys[name] = provider.token(org, **claims)
        return name

    return sign_in


def ready(site, name):
    return site.until(lambda: (one := site.status()["public_prefixes"].get(name, {})).get("ready") and one)


def tokens(count):
    return [random.randrange(1000, 40000) for _ in range(count)]


def generate(site, who, prompt, new_tokens=2, **fields):
    return site.server.generate(who and site.keys[who], prompt, new_tokens, **fields)


def cached(site, who, prompt):
    return generate(site, who, prompt)["meta_info"]["cached_tokens"]


def metric(site, name):
    lines = site.get("/metrics", "metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"kvguard_{name} ")).split()[1])


def command(site, *words):
    """Runs `kvguard`, and waits until the server has the policy that it leaves."""
    env = {"KVGUARD_POLICY": str(site.path), "KVGUARD_ADMIN_KEY": site.keys["admin"]}
    env["PYTHONPATH"] = ":".join(sys.path)
    done = subprocess.run(
        [sys.executable, "-m", "kvguard.cli", *words], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    site.document = tomlkit.loads(site.path.read_text()).unwrap()
    wanted = Policy.load(site.path).fingerprint
    site.until(lambda: site.status()["policy"]["fingerprint"] == wanted)
    return done


def test_a_customers_whole_life_by_token_alone(site, customer):
    free, pro, neighbour = customer(4711, plan="free"), customer(4711, plan="pro"), customer("next door")
    secret, long, told = tokens(60), tokens(300), []

    def hit(who, prompt):
        told.append(generate(site, who, prompt)["meta_info"])
        return told[-1]["cached_tokens"]

    def purge(name):
        done = command(site, "purge", name, "--url", site.server.url)
        return json.loads(done.stdout)["servers"][0]["answer"], done.stderr

    # Its first requests, within the free plan's limits.
    assert [hit(free, secret), hit(free, secret)] == [0, 59]
    assert [cached(site, neighbour, secret), cached(site, neighbour, secret)] == [0, 59]
    assert site.post("/generate", free, {"input_ids": [secret, long]}).status_code == 400
    assert hit(free, long) == 0 < hit(free, long) <= 100

    # A new plan keeps the cache, and lifts the limits.
    assert [hit(pro, long) > 0, hit(pro, long)] == [True, 299]
    batch = site.post("/generate", pro, greedy(long, 2) | {"input_ids": [long, long]}).raise_for_status()
    told += [one["meta_info"] for one in batch.json()]

    # Its bill.
    lines = site.usage("4711", 8)
    assert [(line["plan"], line["status"]) for line in lines] == [
        *[("free", status) for status in (200, 200, 400, 200, 200)],
        *[("pro", 200)] * 3,
    ]
    assert {line["route"] for line in lines} == {"/generate"}
    for kind in KINDS:
        assert sum(line[kind] for line in lines) == sum(meta[kind] for meta in told)
    assert "4711" not in "".join(line.partition("}")[0] for line in labelled_metrics(site))

    # Suspended by name, in the middle of a stream. It is listed from now on, and has lost nothing.
    body = {"model": "tiny", "input": "hello", "max_output_tokens": 16}
    stored = f"/v1/responses/{site.post('/v1/responses', pro, body).json()['id']}"
    with site.stream(pro, tokens=15000) as events:
        command(site, "tenant", "suspend", "4711")
        assert list(events)[-1]["error"]["code"] == 403
    assert [site.ask(who, "hello").status_code for who in (pro, free, neighbour)] == [403, 403, 200]
    assert [line["status"] for line in site.usage("4711", 12)[9:]] == [403] * 3
    command(site, "tenant", "resume", "4711")
    assert (cached(site, pro, long), site.get(stored, pro).status_code) == (299, 200)
    assert site.post("/generate", free, {"input_ids": [secret, long]}).status_code == 400

    # Erased. A typo erases nothing, and says so.
    receipt, remarks = purge("4712")
    assert not receipt["held"] and "check its spelling" in receipt["note"] and "nothing was held" in remarks
    receipt, remarks = purge("4711")
    assert receipt["held"] and receipt["replicas"][0]["tiers"]["device"]["zeroed_tokens"] > 300
    assert "nothing was held" not in remarks
    assert (cached(site, pro, long), site.get(stored, pro).status_code) == (0, 404)
    assert cached(site, neighbour, secret) == 59

    # Barred for good.
    command(site, "tenant", "remove", "4711", "--bar")
    assert site.ask(pro, "hello").status_code == 403
    assert site.keys[pro] not in site.server.log() + json.dumps(site.events())


def labelled_metrics(site):
    return [line for line in site.get("/metrics", "metrics").text.splitlines() if "{" in line]


def test_a_purge_covers_what_a_tenant_had_while_it_was_unlisted_at_any_epoch(site, customer):
    who = customer("mover")
    cached(site, who, tokens(50))
    site.document["gateway"]["epoch"] = 1
    site.reload()
    cached(site, who, tokens(70))
    site.document["tenants"]["mover"] = {"keys": [key_digest(site.keys["mover"])], "id": "m1"}
    site.reload()
    assert site.ask(who, "hello").status_code == 403
    cached(site, "mover", tokens(90))
    held = {
        s: n for s, n in site.status()["replicas"][0]["cached_tokens"].items() if s.endswith(("mover", "m1"))
    }
    assert list(held) == ["unlisted/0/mover", "unlisted/1/mover", "tenant/0/m1"]
    receipt = site.post("/kvguard/purge", "admin", {"tenant": "mover"}).json()
    assert receipt["replicas"][0]["tiers"]["device"]["zeroed_tokens"] == sum(held.values())
    assert held.keys().isdisjoint(site.status()["replicas"][0]["cached_tokens"])


def test_a_plan_sets_expiry_and_scope_and_keys_rotate(site, customer, provider):
    prompt = tokens(50)
    for who in (customer("hasty", plan="brief"), customer("patient")):
        cached(site, who, prompt)
    (site.folder / "jwks.json").write_text(provider.jwks("one", "two"))
    site.until(lambda: site.get("/v1/models", customer("patient", kid="two")).is_success)
    site.until(lambda: not any("hasty" in share for share in site.status()["replicas"][0]["cached_tokens"]))
    assert cached(site, customer("patient", kid="two"), prompt) == 49
    ann, bob = (customer("smiths", plan="family", sub=user) for user in ("ann", "bob"))
    assert [cached(site, ann, prompt), cached(site, ann, prompt)] == [0, 49]
    assert generate(site, bob, prompt, user="ann")["meta_info"]["cached_tokens"] == 0


def sse(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def openai_usage(usage):
    details = usage.get("prompt_tokens_details") or {}
    return [usage["prompt_tokens"], details.get("cached_tokens", 0), usage["completion_tokens"]]


def test_each_line_holds_what_the_client_was_told_on_every_api(site, customer):
    who, prompt, told = customer("billed"), site.prompt(), []
    chat = {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "max_tokens": 3}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    for path, body in (
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"n": 3}),
        ("/v1/completions", {"model": "tiny", "prompt": [prompt, "hello"], "n": 2, "max_tokens": 3}),
    ):
        told.append(openai_usage(site.post(path, who, body).raise_for_status().json()["usage"]))
        told.append(openai_usage(sse(site.post(path, who, body | streamed))[-1]["usage"]))
    sampled = greedy(prompt, 2)
    sampled["sampling_params"]["n"] = 2
    metas = [one["meta_info"] for one in site.post("/generate", who, sampled).json()]
    told.append([sum(meta[kind] for meta in metas) for kind in KINDS])
    usage = site.post("/v1/messages", who, chat).json()["usage"]
    hits = usage.get("cache_read_input_tokens", 0)
    told.append([usage["input_tokens"] + hits, hits, usage["output_tokens"]])
    body = {"model": "tiny", "input": prompt, "max_output_tokens": 16, "background": True}
    stored = f"/v1/responses/{site.post('/v1/responses', who, body).json()['id']}"
    usage = site.until(lambda: site.get(stored, who).json().get("usage"))
    told.append(
        [usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]]
    )
    lines = site.usage("billed", len(told))
    assert [[line[kind] for kind in KINDS] for line in lines] == told
    assert {(line["status"], line["plan"]) for line in lines} == {(200, None)}
    assert all(completion for _, _, completion in told) and told[1][1] > 50


def test_a_stream_that_the_client_drops_is_counted(site, customer):
    with site.stream(customer("fickle"), tokens=15000) as events:
        seen = [next(events) for _ in range(5)][-1]["meta_info"]
    [line] = site.usage("fickle", 1)
    assert (line["status"], line["prompt_tokens"]) == (499, seen["prompt_tokens"])
    assert seen["completion_tokens"] <= line["completion_tokens"] < 15000
    site.until(lambda: not site.status()["tenants"]["(unlisted)"]["running"])


def test_a_full_disk_raises_the_alert_stops_no_request_and_loses_no_line(site, customer):
    log = site.folder / "usage.jsonl"
    (site.folder / "full").symlink_to("/dev/full")
    (site.folder / "full").replace(log)
    try:
        assert [site.ask(customer("patient 2"), "hello").status_code for _ in range(3)] == [200] * 3
        site.until(lambda: metric(site, "usage_lines_waiting") >= 3)
        assert [e["error"] for e in site.events() if e["event"] == "usage_log_failed"] == [
            "No space left on device"
        ]
    finally:
        (site.folder / "empty").touch()
        (site.folder / "empty").replace(log)
    assert len(site.usage("patient 2", 3)) == 3
    site.until(lambda: site.status()["usage_log"] == {"waiting": 0, "lost": 0})


def ask_agent(site, who, tools):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Sort my files."}]
    body = {"model": "tiny", "messages": messages, "tools": tools, "max_tokens": 1}
    response = site.post("/v1/chat/completions", who, body | {"return_cached_tokens_details": True})
    assert "kvguard" not in response.raise_for_status().text
    return openai_usage(response.json()["usage"])


def test_tools_are_part_of_a_prefix_and_the_status_shows_which_prefix_hits(site, customer):
    before = site.status()["public_prefixes"]
    prompt, hits, _ = ask_agent(site, customer("agent 1"), TOOLS)
    assert hits == before["agent"]["tokens"] > 100 and prompt - hits < 12
    assert ask_agent(site, customer("agent 1"), TOOLS)[1] == prompt - 1
    assert [(line["cached_tokens"], line["public_tokens"]) for line in site.usage("agent 1", 2)] == [
        (hits, hits),
        (prompt - 1, hits),
    ]
    after = site.status()["public_prefixes"]
    assert (after["agent"]["hits"] - before["agent"]["hits"], after["stale"]["hits"]) == (2, 0)

    assert ask_agent(site, customer("agent 2"), TOOLS[::-1])[1] < 50
    (site.folder / "tools.json").write_text(json.dumps({"tools": TOOLS[::-1]}))
    site.until(lambda: ready(site, "agent")["hits"] == 0)
    assert ask_agent(site, customer("agent 3"), TOOLS[::-1])[1] == hits


@contextlib.contextmanager
def traffic(site, customer, prompts):
    """Several tenants ask all the while, and each answer must be the one that a cold server gives."""
    expected = [generate(site, "brief", prompt, 8)["output_ids"] for prompt in prompts]
    running = True

    def keep_asking(who):
        count = 0
        while running or count < len(prompts):
            index = random.randrange(len(prompts))
            assert generate(site, who, prompts[index], 8)["output_ids"] == expected[index]
            count += 1

    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(keep_asking, who) for who in ("acme", "brief", customer("busy"))]
        try:
            yield
        finally:
            running = False
    for sender in senders:
        sender.result()


def test_prefixes_are_added_changed_and_removed_while_requests_run(site, customer):
    rng = random.Random(0)
    first, tail, own = ([rng.randrange(1000, 40000) for _ in range(count)] for count in (200, 100, 150))
    second, prefixes, names = first[:100] + tail + tail, site.document["public_prefixes"], iter(range(100))
    site.document["tenants"]["acme"]["reserved_tokens"] = 2000
    pinned = site.status()["replicas"][0]["public_tokens"]

    def new_tenants_hits():
        return [cached(site, customer(f"new {next(names)}"), prefix + own) for prefix in (first, second)]

    with traffic(site, customer, [first + own, second + own, own]):
        assert new_tenants_hits() == [0, 0]
        prefixes.append({"name": "live", "token_ids": first})
        site.reload()
        assert (ready(site, "live")["tokens"], new_tenants_hits()) == (200, [200, 100])
        prefixes[-1]["token_ids"] = second
        site.reload()
        assert (ready(site, "live")["tokens"], new_tenants_hits()) == (300, [100, 300])
        cached(site, "acme", second + own)
        prefixes.pop()
        site.reload()
        site.until(lambda: "live" not in site.status()["public_prefixes"])
        assert new_tenants_hits() == [0, 0]
    pool, replica = Faults(site.server).pool(), site.status()["replicas"][0]
    assert (pool["twice"], pool["lost"], pool["residue"]) == (0, 0, 0)
    assert (replica["public_tokens"], sum(replica["violations"].values())) == (pinned, 0)


def test_a_busy_server_computes_each_new_prefix(site, customer):
    """SGLang 1.0 drops a health check that waits beside other requests. A warm-up is not one."""
    rng, prefixes = random.Random(1), site.document["public_prefixes"]
    prompts = [[rng.randrange(1000, 40000) for _ in range(300)] for _ in range(11)]
    prefixes.append(live := {"name": "live"})
    try:
        with traffic(site, customer, prompts[:3]):
            for length, prompt in enumerate(prompts[3:], 200):
                live["token_ids"] = prompt[:length]
                site.reload()
                assert ready(site, "live")["tokens"] == length
    finally:
        prefixes.pop()
        site.reload()


def test_a_prefix_that_the_model_cannot_take_is_refused_and_the_old_ones_serve_on(site):
    wrong = {"name": "wrong", "token_ids": [10**6]}
    site.write(tomlkit.dumps(site.document | {"public_prefixes": [wrong]}))
    try:
        assert "outside the model's vocabulary" in site.until(lambda: site.status()["policy"]["error"])
        assert site.status()["public_prefixes"]["agent"]["ready"]
    finally:
        site.reload()


def test_a_first_rollout_reports_loudly_changes_no_answer_and_ends_without_a_restart(site):
    faults, shared = Faults(site.server), tokens(60)

    def answer_with_a_fault(who, end):
        """Its row names another tenant's pages of the same tokens, which give the same answer if read."""
        faults.pool()
        faults.arm(Fault("foreign_page", victim=[*shared, end], other=[*shared, end + 1], step=1, count=60))
        generate(site, "globex", [*shared, end + 1])
        response = site.post("/generate", who, greedy([*shared, end], 6))
        assert faults.fired()
        return response

    def state():
        status = site.status()
        alerts = metric(site, "violations_only_logged"), metric(site, "anonymous_allowed")
        return status["on_violation"], status["anonymous_tenant"], len(status["given_up"]), alerts

    right = generate(site, "brief", [*shared, 100], 6)["output_ids"]
    site.document["tenants"]["legacy"] = {"keys": [key_digest("EMPTY")]}
    site.document |= {"anonymous_tenant": "legacy", "guard": {"on_violation": "log"}}
    site.reload()
    assert state() == ("log", "legacy", 2, (1, 1))
    assert site.server.log().count("NOT FULLY ENFORCED") == 2
    assert answer_with_a_fault(None, 100).raise_for_status().json()["output_ids"] == right
    [incident] = (event for event in site.events() if event["event"] == "incident")
    expected = {"kind": "owner", "tenant": "legacy", "page_owner": "globex", "on_violation": "log"}
    assert incident.items() >= expected.items()
    pool = faults.pool()
    assert (pool["twice"], pool["lost"], pool["residue"], cached(site, "globex", shared)) == (0, 0, 0, 59)
    prompt = tokens(40)
    assert [cached(site, None, prompt), cached(site, "acme", prompt)] == [0, 0]
    assert site.server.generate("EMPTY", prompt)["meta_info"]["cached_tokens"] == 39
    assert site.server.http.post("/flush_cache").status_code == 401

    del site.document["anonymous_tenant"], site.document["guard"]
    site.reload()
    assert state() == ("abort", None, 0, (0, 0))
    assert site.ask(None, "hello").status_code == 401
    assert "kv_ownership_violation" in answer_with_a_fault("acme", 200).text
    assert site.server.http.get("/v1/models", headers=bearer("EMPTY")).is_success
