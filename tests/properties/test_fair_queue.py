"""The rules of fair service, on a model of an engine with a pool and request slots."""

import dataclasses
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvguard.policy import Policy
from kvguard.policy.files import create
from kvguard.policy.namespace import PUBLIC
from kvguard.serving.fairness.fair_queue import (
    MAX_IDLE_TENANTS,
    Capacity,
    FairQueue,
    Job,
    keeping_order,
    longest_line,
)
from kvguard.serving.fairness.quotas import Quota, Quotas


@dataclasses.dataclass(eq=False)
class Request:
    tenant: str
    prompt: int
    new_tokens: int
    sent: int
    output: int = 0
    safe_until: int = 0
    began: int | None = None


class Engine:
    """Each step admits in order until a request does not fit, makes room for that one, and decodes."""

    def __init__(self, tokens=8192, slots=64, **quotas):
        self.fair, self.capacity, self.quotas = FairQueue(), Capacity(tokens, slots), quotas
        self.waiting, self.running = [], []
        self.done = Counter()
        self.now = self.retractions = 0

    def send(self, tenant, prompt, new_tokens, count=1):
        self.waiting += [Request(tenant, prompt, new_tokens, self.now) for _ in range(count)]
        return self.waiting[-1]

    def job(self, r):
        left, quota = r.new_tokens - r.output, self.quotas.get(r.tenant, Quota())
        return Job(r, r.tenant, quota, r.prompt + r.output, left, left, r.output >= r.safe_until and left > 8)

    def step(self):
        self.now += 1
        lines, costs = {}, []
        for request in self.waiting:
            lines.setdefault(request.tenant, []).append(request)
        waiting = [map(self.job, line) for line in lines.values()]
        for job in self.fair.order(waiting, map(self.job, self.running), self.capacity):
            request = job.request
            missing = sum(r.prompt + r.new_tokens for r in [*self.running, request]) - self.capacity.tokens
            if missing > 0 or len(self.running) == self.capacity.requests:
                self.fair.found_no_room(job.tenant)
                for victim in self.fair.make_room(job, missing, map(self.job, self.running), self.capacity):
                    self.running.remove(victim.request)
                    self.waiting.insert(0, victim.request)
                    self.retractions += 1
                break
            self.fair.admitted(job.tenant)
            self.waiting.remove(request)
            self.running.append(request)
            costs.append((job.tenant, job.quota, 0 if request.began else job.tokens))
            request.began, request.safe_until = request.began or self.now, request.output + 4
        self.fair.charge(costs + [(job.tenant, job.quota, 1) for job in map(self.job, self.running)])
        for request in list(self.running):
            request.output += 1
            if request.output == request.new_tokens:
                self.running.remove(request)
                self.done[request.tenant] += 1

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def wait_of(self, request):
        while request.began is None and self.now < request.sent + 5000:
            self.step()
        return self.now - request.sent


@pytest.mark.parametrize(
    ("slots", "prompt", "new_tokens", "count"),
    [(64, 16, 64, 300), (4, 16, 2000, 300), (1, 16, 7000, 2), (64, 100, 8090, 2), (64, 90, 4000, 5)],
)
def test_a_light_tenant_waits_a_few_steps_whatever_the_flood(slots, prompt, new_tokens, count):
    engine = Engine(slots=slots)
    engine.send("flood", prompt, new_tokens, count)
    for _ in range(3):
        engine.run(30)
        assert engine.wait_of(engine.send("light", 16, 8)) <= 20
    assert engine.retractions <= 3
    assert any(request.tenant == "flood" for request in engine.waiting)


def test_a_lone_tenant_gets_every_slot_in_its_own_order():
    engine = Engine(slots=8)
    sent = [engine.send("only", 500 - 10 * number, 50) for number in range(20)]
    engine.run(40)
    assert (engine.running, engine.retractions) == (sent[:8], 0)


@pytest.mark.parametrize("slots", [1, 2, 16])
def test_service_follows_weights_with_few_retractions(slots):
    engine = Engine(slots=slots, heavy=Quota(weight=3))
    for tenant in ("heavy", "other"):
        engine.send(tenant, 30, 20, 100)
    while engine.done["heavy"] < 90:
        engine.step()
    assert 25 <= engine.done["other"] <= 35
    assert engine.retractions <= 6


def test_two_floods_of_mixed_sizes_do_not_thrash():
    engine, rng = Engine(slots=32), random.Random(0)
    for tenant in "ab" * 200:
        engine.send(tenant, rng.randint(10, 300), rng.randint(10, 300))
    engine.run(1500)
    assert engine.done.total() > 150 and engine.retractions <= engine.done.total() / 20


def test_an_idle_tenant_banks_no_credit():
    engine = Engine(slots=4)
    engine.send("late", 30, 20)
    engine.send("early", 30, 20, 300)
    engine.run(1000)
    before = engine.done["early"]
    engine.send("late", 30, 20, 100)
    engine.run(400)
    assert abs(engine.done["early"] - before - engine.done["late"]) <= 8


@pytest.mark.parametrize("tenants", [1, 10_000])
def test_a_stream_of_small_requests_does_not_starve_a_large_one(tenants):
    engine = Engine()
    large = None
    while engine.done["large"] == 0:
        assert engine.now < 400
        engine.send(f"small{engine.now % tenants}", 200, 10)
        if engine.now == 20:
            large = engine.send("large", 7900, 100)
        engine.step()
    assert large.began > 22  # it had to wait for room


def test_a_large_request_behind_a_long_generation_blocks_nobody():
    engine = Engine()
    engine.send("long", 100, 4000)
    engine.send("flood", 100, 10, 100)
    engine.run(10)
    engine.send("large", 7000, 10)
    waits = []
    while engine.done["large"] == 0:
        assert engine.now < 3000
        waits.append(engine.wait_of(engine.send("light", 16, 8)))
        engine.run(10)
    assert max(waits) <= 30


def test_a_limit_holds_back_its_tenant_alone_and_a_request_over_it_runs_by_itself():
    engine = Engine(capped=Quota(max_running_tokens=100))
    first, second, third, over = (engine.send("capped", 10, count) for count in (40, 40, 40, 500))
    last, other = engine.send("capped", 1, 1), engine.send("other", 10, 10)
    engine.run(600)
    assert [r.began for r in (first, second, other, third, over, last)] == [1, 1, 1, 41, 81, 581]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 150), st.integers(1, 100), st.integers(0, 9))),
    st.integers(1, 6),
)
def test_every_request_ends_and_a_limit_always_holds(requests, slots):
    engine = Engine(256, slots, a=Quota(0.001), b=Quota(5, 120))
    for tenant, prompt, new_tokens, pause in requests:
        engine.send(tenant, prompt, new_tokens)
        engine.run(pause)
    for _ in range(2 * sum(new_tokens for _, _, new_tokens, _ in requests)):
        engine.step()
        sizes = [r.prompt + r.new_tokens for r in engine.running if r.tenant == "b"]
        assert len(sizes) <= 1 or sum(sizes) <= 120
    assert engine.done.total() == len(requests)


def test_counters_stay_bounded():
    engine = Engine()
    for number in range(4 * MAX_IDLE_TENANTS):
        engine.send(f"t{number}", 10, 1)
        engine.step()
    assert len(engine.fair.served) <= MAX_IDLE_TENANTS + 1


def test_when_the_pool_runs_out_the_tenant_that_holds_most_by_weight_pays():
    held = [("a", 1, 300), ("heavy", 4, 500), ("a", 1, 100), ("heavy", 4, 500), ("b", 1, 200)]
    jobs = [Job(at, tenant, Quota(weight), tokens, 1) for at, (tenant, weight, tokens) in enumerate(held)]
    assert [job.request for job in reversed(keeping_order(jobs))] == [2, 0, 3, 4, 1]


def test_a_full_queue_takes_a_place_only_from_a_longer_line():
    lines = [("a", Quota(), 5), ("heavy", Quota(4), 12), ("single", Quota(0.001), 1)]
    assert [longest_line(lines, newcomer) for newcomer in (1, 4, 5)] == ["a", "a", None]


def test_schedulers_are_told_only_what_differs_from_the_defaults(tmp_path):
    path = create(tmp_path, ["plain", "heavy"]).path
    text = path.read_text().replace("[tenants.heavy]\n", "[tenants.heavy]\nweight = 5\n")
    path.write_text(text.replace("[defaults]\n", "[defaults]\nweight = 2\nmax_running_tokens = 900\n"))
    sent = Quotas.of(Policy.load(path)).plain()
    assert list(sent["listed"]) == ["heavy"]
    quotas = Quotas(**sent)
    assert [quotas[name] for name in ("plain", "unlisted", "heavy")] == [(2, 900), (2, 900), (5, 900)]
    assert quotas[PUBLIC].max_running_tokens is None
