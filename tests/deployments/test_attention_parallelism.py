"""Attention data parallelism: two replicas of two ranks each, which share a model's experts four ways."""

import concurrent.futures
import functools
import itertools
import json
import time
import types

import neighbours
import pytest
from traffic import CHECK_BYTES, Stock, events, eventually, make_policy, prompt, started_together, together

from kvguard.sglang.scheduler.outputs import options
from kvguard.sglang.versions import IS_1_0
from kvguard.testing import Fault, Faults, serve, tiny_model
from kvguard.testing.server import bearer, greedy

pytestmark = pytest.mark.long

PUBLIC, POOL, CHUNK = prompt(0, 16), 512, 64
REPLICAS = (0, 1)
NUMBERS = itertools.count(100)
PLACES = [(replica, rank) for replica in REPLICAS for rank in (0, 1)]
FLAGS = (
    *("--tp-size", "4", "--ep-size", "4", "--max-total-tokens", str(POOL), "--enable-return-hidden-states"),
    *("--chunked-prefill-size", str(2 * CHUNK)),  # SGLang divides it between the replicas
    *("--enable-prefill-delayer", "--prefill-delayer-max-delay-passes", "1"),  # all ranks vote in each pass
    # Between them, the two versions try both spellings, and both ways of computing logits.
    *(
        ("--attn-dp-size", "2", "--enable-dp-lm-head")
        if IS_1_0
        else ("--dp-size", "2", "--enable-dp-attention")
    ),
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tenants = {"acme": "", "globex": "epoch = 0", "expiring": 'idle_ttl = "2s"'}
    extra = f'\n[[public_prefixes]]\nname = "p"\ntoken_ids = {PUBLIC}\n'
    policy = make_policy(tmp_path_factory.mktemp("policy"), tenants, extra + CHECK_BYTES)
    env, model = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1|0|1"}, tiny_model("moe")
    guarded = serve(model, *FLAGS, policy=policy.path, env=env, faults=True)
    with (
        started_together(guarded, serve(model, "--skip-server-warmup")) as (server, stock),
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        yield Site(server, Stock(stock), policy, threads)


class Site:
    def __init__(self, server, stock, policy, threads):
        self.server, self.stock, self.policy, self.threads = server, stock, policy, threads
        self.keys = policy.tenant_keys
        self.faults = {place: Faults(server, rank=place[1], replica=place[0]) for place in PLACES}

    def post(self, name, replica, tokens, count=1, **fields):
        body = greedy(tokens, count) | {"routed_dp_rank": replica} | fields
        return self.server.post("/generate", self.keys[name], body)

    def hit(self, name, replica, tokens, count=1):
        """Return the cached tokens of a request, whose answer must be stock's."""
        answer = self.post(name, replica, tokens, count).raise_for_status().json()
        assert answer["meta_info"]["dp_rank"] == replica
        assert self.stock.agrees(tokens, answer["output_ids"])
        return answer["meta_info"]["cached_tokens"]

    def hits(self, name, tokens):
        return [self.hit(name, replica, tokens) for replica in REPLICAS]

    def start(self, name, replica, tokens, rid):
        """Return once a long request is decoding. `last` is a future for the last chunk of its stream."""
        rid += f"-{next(NUMBERS)}"  # SGLang aborts a stream's id once more, two seconds after its end
        chunks, body = [], greedy(tokens, 300) | {"stream": True, "routed_dp_rank": replica, "rid": rid}

        def read():
            with self.server.http.stream(
                "POST", "/generate", json=body, headers=bearer(self.keys[name])
            ) as r:
                chunks.extend(json.loads(line[6:]) for line in r.iter_lines() if line.startswith("data: {"))
            return chunks[-1]

        last = self.threads.submit(read)
        eventually(lambda: chunks or last.done())
        return types.SimpleNamespace(name=name, rid=rid, tokens=tokens, chunks=chunks, last=last)

    def stop(self, running):
        """Abort a request. It must have been going on, and with stock's tokens."""
        seen = len(running.chunks)
        eventually(lambda: len(running.chunks) > seen)
        self.server.post("/abort_request", self.keys[running.name], {"rid": running.rid}).raise_for_status()
        last = running.last.result()
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        assert self.stock.agrees(running.tokens, last["output_ids"])

    def admin(self, path, body=None):
        return self.server.post(path, self.policy.admin_key, body).raise_for_status()

    def status(self):
        return self.server.get("/kvguard/status", self.policy.admin_key).raise_for_status().json()

    def each(self, key):
        return [replica[key] for replica in self.status()["replicas"]]

    def flush(self):
        self.admin("/flush_cache?timeout=60")
        eventually(lambda: self.each("public_tokens") == [len(PUBLIC)] * 2)

    def cached_pages(self):
        """Every rank is whole, and agrees with its replica's other rank."""
        pools = together(*(self.faults[place].pool for place in PLACES))
        assert all((pool["twice"], pool["lost"], pool["residue"]) == (0, 0, 0) for pool in pools)
        assert pools[0] == pools[1] and pools[2] == pools[3]
        return [pools[0]["cached"], pools[2]["cached"]]

    def decode_as_extend(self, on):
        self.cached_pages()  # waits until no batch runs, since ranks must switch at the same step
        for faults in self.faults.values():
            faults.decode_as_extend(on)


def test_the_owner_hits_on_each_replica_and_a_neighbour_on_none(site):
    eventually(lambda: site.each("public_tokens") == [len(PUBLIC)] * 2)
    tokens = PUBLIC + prompt(1, 40)
    assert [site.hits(name, tokens) for name in ("acme", "acme", "globex")] == [[16, 16], [55, 55], [16, 16]]
    assert "Attention data parallelism" in site.status()["guarded"]


@pytest.mark.parametrize("busy", REPLICAS)
def test_an_idle_replica_steps_along_and_touches_no_page(site, busy):
    cached, checked = site.cached_pages(), site.each("pages_checked")
    site.hit("acme", busy, prompt(2, CHUNK + 10), 4)
    assert site.cached_pages()[1 - busy] == cached[1 - busy]
    now = site.each("pages_checked")
    assert now[busy] > checked[busy] and now[1 - busy] == checked[1 - busy]


def test_churn_raises_no_false_alarm_and_gives_stocks_tokens(site):
    """Replica 0 gets twice its pool. Its tenants take turns, so it skips passes that replica 1 does not."""
    prompts = [prompt(seed, 30 + seed * 37 % 130) for seed in range(10, 26)]
    site.stock.learn(prompts, 6)
    site.decode_as_extend(True)
    together(
        *(
            functools.partial(site.hit, ("acme", "globex")[at % 2], int(at % 3 == 2), tokens, 6)
            for at, tokens in enumerate(prompts)
        )
    )
    site.decode_as_extend(False)
    assert not events(site.policy, "incident")


def test_a_reply_is_what_its_request_gets_alone(site):
    """The replicas' rows are gathered for the experts and the logits, and then cut apart again."""
    bodies = [body | {"routed_dp_rank": at % 2} for at, body in enumerate(neighbours.mixed_options())]
    for (replica, _), faults in site.faults.items():
        faults.gather(sum(body["routed_dp_rank"] == replica for body in bodies))
    key = site.keys["acme"]
    responses = together(*(functools.partial(site.server.post, "/generate", key, body) for body in bodies))
    assert not neighbours.differences(site.server, key, bodies, responses)


@pytest.mark.parametrize("gathers", [False, True])
def test_a_score_that_is_read_at_several_positions_is_refused(monkeypatch, gathers):
    """SGLang takes such a request only without a radix cache, so the real server never gets one."""
    monkeypatch.setattr(options, "get_parallel", lambda: types.SimpleNamespace(attn_dp_enabled=gathers))
    scheduler = types.SimpleNamespace(is_generation=True, enable_hierarchical_cache=False)
    req = types.SimpleNamespace(
        sampling_params=types.SimpleNamespace(min_p=0),
        return_sampling_mask=False,
        is_prefill_only=True,
        token_indices_to_pool=[3, 5],
    )
    assert (options._objection(scheduler, req) is not None) == gathers


def assert_ended_by_an_incident(site, response, place):
    assert site.faults[place].fired()
    incident = events(site.policy, "incident")[-1]
    assert (response.status_code, incident["replica"], incident["rank"]) == (500, *place)
    assert f"kv_ownership_violation: incident {incident['id']}" in response.text


@pytest.mark.parametrize(
    ("place", "fault"),
    [
        ((1, 1), {"kind": "foreign_page", "step": 2, "count": 8}),
        ((0, 1), {"kind": "freed_in_use", "step": 2, "position": -2, "after_launch": True}),
        ((1, 0), {"kind": "handed_in_use", "step": 1}),
    ],
)
def test_a_fault_on_one_rank_ends_one_request_while_the_other_replica_serves(site, place, fault):
    site.flush()
    replica, other, victim = place[0], prompt(3, 40), prompt(4, 30)
    counted = [sum(kinds.values()) for kinds in site.each("violations")]
    site.faults[place].arm(Fault(victim=victim, other=other, **fault))
    site.hit("acme", replica, other)
    bystander = site.start("globex", 1 - replica, victim, "bystander")
    assert_ended_by_an_incident(site, site.post("globex", replica, victim, 6), place)
    site.stop(bystander)
    site.cached_pages()
    counted[replica] += 1
    assert [sum(kinds.values()) for kinds in site.each("violations")] == counted
    site.hit("globex", replica, victim, 6)
    assert site.hit("acme", replica, other) == len(other) - 1


def test_a_fault_in_a_decode_step_that_runs_as_an_extend_is_withheld(site):
    site.decode_as_extend(True)
    victim = prompt(5, 30)
    site.faults[1, 1].arm(Fault("swap", victim, step="extend"))
    running = site.start("globex", 1, victim, "victim")
    site.hit("acme", 0, prompt(6, 20))
    assert "kv_ownership_violation" in json.dumps(running.last.result())
    assert site.faults[1, 1].fired()
    sent = [chunk["output_ids"] for chunk in running.chunks if "output_ids" in chunk]
    assert site.stock.agrees(victim, sent[-1])
    site.decode_as_extend(False)


def test_ranks_plan_alike_when_one_alone_finds_its_pool_full(site):
    """The rank that has lost its free pages would evict `kept` alone, and later prefill it alone."""
    site.flush()
    kept, victim = prompt(7, 60), prompt(8, 20)
    site.hit("acme", 0, kept)
    site.faults[0, 1].arm(Fault("free_pages_lost", victim, step=1, after_launch=True))
    site.hit("globex", 0, victim, 6)
    assert site.faults[0, 1].fired()
    assert site.hit("acme", 0, kept) == len(kept) - 1
    assert events(site.policy, "incident")[-1]["kind"] == "lost_pages"
    site.cached_pages()


def test_a_tenant_that_names_no_replica_keeps_its_hits(site):
    tokens = prompt(90, 24)
    metas = [site.server.generate(site.keys["acme"], tokens, 1)["meta_info"] for _ in range(2)]
    assert metas[0]["dp_rank"] == metas[1]["dp_rank"]
    assert [meta["cached_tokens"] for meta in metas] == [0, 23]


def test_a_sessions_turns_stay_on_one_replica(site):
    key, history, last = site.keys["acme"], [], None
    session = site.server.post("/open_session", key, {"capacity_of_str_len": 100}).json()
    for seed in (30, 31, 32):
        turn = prompt(seed, 8)
        answer = site.server.generate(key, turn, 2, session_params={"id": session, "rid": last})
        assert site.stock.agrees(history + turn, answer["output_ids"])
        history, last = history + turn + answer["output_ids"], answer["meta_info"]["id"]
    for replica in REPLICAS:
        assert site.post("globex", replica, [5], session_params={"id": session}).status_code == 400


def test_a_purge_ends_requests_and_erases_pages_on_every_replica(site):
    site.flush()
    for name, length in (("acme", 50), ("globex", 60)):
        site.hits(name, prompt(9, length))
    running = [site.start("acme", replica, prompt(40, 10), f"job-{replica}") for replica in REPLICAS]
    receipt = site.admin("/kvguard/purge", {"tenant": "acme"}).json()
    assert [replica["replica"] for replica in receipt["replicas"]] == [0, 1]
    for replica, one in zip(receipt["replicas"], running, strict=True):
        assert replica["tiers"]["device"]["zeroed_tokens"] >= 60
        assert replica["requests_still_holding_pages"] == 0
        assert "abort" in json.dumps(one.last.result()) or "error" in one.last.result()
    assert site.cached_pages() == [len(PUBLIC) + 60] * 2
    assert site.status()["tenants"]["globex"]["cache_tokens"] == 2 * 60


def test_a_purge_does_not_overtake_a_request_on_its_way_to_another_replica(site):
    site.flush()
    site.faults[1, 0].delay_messages(2)
    late = site.threads.submit(site.post, "acme", 1, prompt(41, 30))
    time.sleep(0.5)  # the status would show when it has been sent, but is held up too
    site.admin("/kvguard/purge", {"tenant": "acme"})
    late.result()
    assert site.cached_pages() == [len(PUBLIC)] * 2


def test_expiry_and_a_reload_reach_every_replica(site):
    site.flush()
    for name in ("globex", "expiring"):
        assert site.hits(name, prompt(42, 40)) == [0, 0]
    eventually(lambda: site.status()["tenants"]["expiring"]["cache_tokens"] == 0)
    assert site.cached_pages() == [len(PUBLIC) + 40] * 2
    limit = "epoch = 1\nmax_running_tokens = 100"
    site.policy.path.write_text(site.policy.path.read_text().replace("epoch = 0", limit))
    eventually(lambda: not any(site.each("cached_tokens")))
    assert site.cached_pages() == [len(PUBLIC)] * 2
    running = [site.start("globex", replica, prompt(43, 10), f"job-{replica}") for replica in REPLICAS]
    waiting = [site.threads.submit(site.hit, "globex", replica, prompt(42, 40)) for replica in REPLICAS]
    site.hits("acme", prompt(44, 10))
    assert not any(request.done() for request in waiting)
    for one in running:
        site.stop(one)
    assert [request.result() for request in waiting] == [0, 0]
