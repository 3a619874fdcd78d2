"""Public prefixes, reservations, expiry, purge and fair service in a real server that schedules by lpm."""

import re
import threading
import types

import pytest
from floods import flood, prompts
from traffic import events, eventually, make_policy, prompt, together

from kvguard.sglang.versions import IS_1_0
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import greedy

PUBLIC = prompt(0, 512)
SYSTEM = "You are a helpful support agent. Answer briefly, and never guess."
TEXT = "Terms of service, section one: the service is provided as it is."
CROWD = [f"t{number}" for number in range(16)]
WHOLE = {"twice": 0, "lost": 0, "residue": 0}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tenants = dict.fromkeys([*CROWD, "flood", "erased"], "") | {
        "reserving": "reserved_tokens = 1000",
        "expiring": 'idle_ttl = "2s"',
        "forgetful": 'scope = "request"',
    }
    prefixes = {"token_ids": PUBLIC, "system": f'"{SYSTEM}"', "text": f'"{TEXT}"'}
    extra = "".join(f'\n[[public_prefixes]]\nname = "{k}"\n{k} = {v}\n' for k, v in prefixes.items())
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants, extra)
    # On SGLang 0.5, the demo, the Engine and the README's commands start their processes in SGLang's own way.
    with serve(
        tiny_model(), "--schedule-policy", "lpm", policy=policy.path, faults=True, spawn=IS_1_0
    ) as server:
        site = types.SimpleNamespace(server=server, policy=policy, faults=Faults(server))
        site.send = lambda name, tokens, count=1, **fields: server.generate(
            policy.tenant_keys[name], tokens, count, **fields
        )
        site.hit = lambda name, tokens: site.send(name, tokens)["meta_info"]["cached_tokens"]
        site.status = lambda: server.get("/kvguard/status", policy.admin_key).json()
        site.cached = lambda name: site.status()["tenants"].get(name, {}).get("cache_tokens", 0)
        yield site
        assert site.faults.pool().items() >= WHOLE.items()


def flush(site):
    site.faults.pool()
    site.server.post("/flush_cache?timeout=60", site.policy.admin_key).raise_for_status()
    eventually(lambda: site.faults.pool()["cached"] > len(PUBLIC))


def test_sixteen_tenants_compute_a_public_prefix_once(site):
    flush(site)
    answers = together(*(lambda name=name: site.send(name, PUBLIC + prompt(1, 32)) for name in CROWD))
    computed = sum(a["meta_info"]["prompt_tokens"] - a["meta_info"]["cached_tokens"] for a in answers)
    assert len(PUBLIC) + computed == 1024
    assert site.hit("t0", PUBLIC + prompt(1, 32)) == 543
    assert not events(site.policy, "incident")


def test_a_prompt_is_private_from_where_it_leaves_the_prefix(site):
    leaving = PUBLIC[:200] + prompt(2, 100)
    assert [site.hit(name, leaving) for name in ("t1", "t1", "t2")] == [200, 299, 200]


def test_answers_on_a_public_prefix_equal_those_computed_from_scratch(site):
    tokens = PUBLIC + prompt(3, 9)
    scratch = site.send("t3", tokens, 8, return_logprob=True, logprob_start_len=0)
    shared = site.send("t4", tokens, 8)
    assert (scratch["meta_info"]["cached_tokens"], shared["meta_info"]["cached_tokens"]) == (0, 512)
    assert scratch["output_ids"] == shared["output_ids"]
    assert len(scratch["meta_info"]["input_token_logprobs"]) == len(tokens)
    assert site.hit("t3", tokens) == 520


def test_a_system_message_and_a_text_can_be_public(site):
    def chat(name):
        messages = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": "My password is plum."},
        ]
        body = {"model": "m", "messages": messages, "max_tokens": 1}
        usage = site.server.post("/v1/chat/completions", site.policy.tenant_keys[name], body).json()["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    first, again, neighbour = chat("t5"), chat("t5"), chat("t6")
    assert again == 1 and first == neighbour < 14
    assert site.hit("t5", TEXT + " Mine.") == site.hit("t6", TEXT + " Mine.") > 10


def test_a_public_page_lost_to_a_fault_is_computed_again(site):
    victim = PUBLIC + prompt(4, 8)
    site.faults.arm(Fault("freed_in_use", victim, step=1, position=100))
    response = site.server.post("/generate", site.policy.tenant_keys["t7"], greedy(victim, 4))
    assert "kv_ownership_violation" in response.text
    eventually(lambda: site.faults.pool()["cached"] > len(PUBLIC) and site.hit("t8", victim) >= 512)
    assert site.hit("t9", victim) == 512


def test_no_public_prefix_is_computed_in_the_middle_of_a_weight_update(site):
    def post(path):
        site.server.post(path, site.policy.admin_key, {}).raise_for_status()

    flush(site)
    post("/begin_weight_update")
    try:
        post("/flush_cache")
        assert site.faults.pool()["cached"] == 0
    finally:
        post("/end_weight_update")
    eventually(lambda: site.faults.pool()["cached"] > len(PUBLIC))


def test_a_reservation_survives_a_flood(site):
    kept = prompt(5, 1000)
    site.send("reserving", kept)
    for name in ("t10", "t11", "t12", "t13", "t14", "t15"):  # each far below its fair share
        site.send(name, kept)
    for seed in (6, 7, 6, 7):
        site.send("flood", prompt(seed, 6000))
    assert site.hit("t10", [*kept, 5]) == 0  # the control: without a reservation it is gone
    assert site.hit("reserving", [*kept, 5]) == 1000


def test_a_request_that_could_never_fit_is_refused_and_blocks_nobody(site):
    response = site.server.post("/generate", site.policy.tenant_keys["flood"], greedy(prompt(8, 7000), 1))
    assert response.status_code == 400
    limit = int(re.search(r"has 7000 tokens.*room for (\d+)", response.text)[1])
    site.send("reserving", prompt(5, 1000))
    assert len(site.send("flood", prompt(8, limit), 5)["output_ids"]) == 1
    assert site.hit("reserving", [*prompt(5, 1000), 5]) == 1000


@pytest.mark.parametrize(("count", "new_tokens"), [(300, 1000), (2, 7000)])
def test_a_neighbour_is_served_while_one_tenant_asks_for_the_whole_pool(site, count, new_tokens):
    flush(site)
    with flood(site.server, site.policy.tenant_keys["flood"], prompts(12, count), new_tokens) as running:
        assert site.hit("t0", PUBLIC + prompt(12, 16)) == 512
        roomy = greedy(prompt(13, 16), 3000)  # it stops at its first word
        roomy["sampling_params"]["stop"] = " "
        assert site.server.post("/generate", site.policy.tenant_keys["t1"], roomy).status_code == 200
        assert site.server.get("/health_generate").status_code == 200
        assert not running.ended and not running.errors
    assert site.faults.pool().items() >= WHOLE.items()


def test_idle_entries_are_freed_and_zeroed_on_an_idle_server(site):
    flush(site)
    before = site.faults.pool()["cached"]
    site.send("t0", prompt(9, 50))
    first, second = site.server.post(
        "/generate", site.policy.tenant_keys["expiring"], greedy([], 3) | {"input_ids": [prompt(9, 70)] * 2}
    ).json()
    assert first["output_ids"] == second["output_ids"]
    assert site.faults.pool()["cached"] == before + 50 + 72
    eventually(lambda: site.faults.pool()["cached"] == before + 50)
    assert site.faults.pool().items() >= WHOLE.items()
    assert (site.hit("expiring", prompt(9, 70)), site.hit("t0", prompt(9, 50))) == (0, 49)
    eventually(lambda: site.cached("expiring") == 0)


def test_request_scope_leaves_nothing_in_the_tree(site):
    before = site.faults.pool()
    assert [site.hit("forgetful", PUBLIC + prompt(10, 40)) for _ in range(2)] == [512, 512]
    assert site.faults.pool() == before


def test_purge_erases_one_tenant_under_load(site):
    flush(site)
    tokens, stop = PUBLIC + prompt(11, 100), threading.Event()
    for name in ("erased", "t0"):
        site.send(name, tokens)

    def load():
        hits = []
        while not stop.is_set() and len(hits) < 2000:
            hits.append(site.hit("t0", tokens))
        return hits

    def purge():
        try:
            eventually(lambda: site.cached("erased") > 100)  # the long request has put its prompt in
            return site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "erased"}).json()
        finally:
            stop.set()

    long_request = greedy([*tokens, 5, 6], 4000)
    hits, receipt, ended = together(
        load, purge, lambda: site.server.post("/generate", site.policy.tenant_keys["erased"], long_request)
    )
    assert ended.status_code >= 400
    assert set(hits) == {611}
    (replica,) = receipt["replicas"]
    assert replica["requests_still_holding_pages"] == 0
    assert replica["tiers"]["device"]["zeroed_tokens"] >= 102
    assert replica["tiers"]["device"]["unreachable_tokens"] == 0
    assert site.faults.pool().items() >= WHOLE.items()
    assert (site.cached("erased"), site.hit("erased", tokens)) == (0, 512)


def test_reservations_beyond_the_pool_fail_the_reload(site):
    good = site.policy.path.read_text()
    site.policy.path.write_text(good.replace("reserved_tokens = 1000", "reserved_tokens = 9000"))
    eventually(lambda: "no room" in (site.status()["policy"]["error"] or ""))
    assert site.hit("t0", [*PUBLIC, 1]) == 512
    site.policy.path.write_text(good)
    eventually(lambda: site.status()["policy"]["error"] is None)
