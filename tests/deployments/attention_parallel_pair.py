"""A prefill and a decode server with attention data parallelism. test_disaggregation.py runs this file."""

import functools
import itertools

import pytest
from traffic import CHECK_BYTES, Stock, events, eventually, make_policy, prompt, started_together, together

from kvguard.testing import Fault, serve, tiny_model
from kvguard.testing.pair import TransferFaults, serve_pair
from kvguard.testing.server import greedy

REPLICAS = (0, 1)
FLAGS = (
    *("--tp-size", "2", "--attn-dp-size", "2", "--ep-size", "2"),
    *("--page-size", "16", "--chunked-prefill-size", "128", "--max-total-tokens", "1024"),
)
_rooms = itertools.count(1)


class Site:
    def __init__(self, pair, stock, policy):
        self.pair, self.stock, self.policy, self.keys = pair, stock, policy, policy.tenant_keys
        self.servers = {"prefill": pair.prefill, "decode": pair.decode}

    def faults(self, side, replica):
        return TransferFaults(self.servers[side], replica=replica)

    def send(self, name, tokens, count, replica, **fields):
        """Return the future reply of one decode replica. The room picks the prefill replica."""
        body, room = greedy(tokens, count), next(_rooms)
        self.pair.send(self.pair.prefill, self.keys[name], body, room)
        body = body | {"routed_dp_rank": replica} | fields
        return self.pair.send(self.pair.decode, self.keys[name], body, room)

    def check(self, tokens, response):
        assert self.stock.agrees(tokens, response.raise_for_status().json()["output_ids"])

    def hit(self, name, tokens):
        answer = self.pair.router.generate(self.keys[name], tokens, 4)
        assert self.stock.agrees(tokens, answer["output_ids"])
        return answer["meta_info"]["cached_tokens"]

    def replicas(self, side):
        return self.servers[side].get("/kvguard/status", self.policy.admin_key).json()["replicas"]

    def assert_whole(self):
        for side, replica in itertools.product(self.servers, REPLICAS):
            assert self.faults(side, replica).pool().items() >= {"twice": 0, "lost": 0, "residue": 0}.items()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    policy = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""}, CHECK_BYTES)
    model, env = tiny_model("moe"), {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    decode_flags = ["--num-reserved-decode-tokens", "32"]
    pair = serve_pair(model, *FLAGS, policy=policy.path, decode_flags=decode_flags, env=env)
    with started_together(pair, serve(model, "--skip-server-warmup")) as (pair, stock):
        yield Site(pair, Stock(stock), policy)


def test_the_owner_hits_on_each_prefill_replica_and_a_neighbour_on_none(site):
    tokens = prompt(1, 70)
    eventually(lambda: site.hit("acme", tokens) and all(r["cached_tokens"] for r in site.replicas("prefill")))
    assert [site.hit(name, tokens) for name in ("acme", "globex")] == [64, 0]


def test_churn_raises_no_false_alarm(site):
    prompts = [prompt(seed, 60 + seed * 37 % 200) for seed in range(10, 30)]
    site.stock.learn(prompts, 4)
    together(*(functools.partial(site.hit, ("acme", "globex")[at % 2], p) for at, p in enumerate(prompts)))
    assert not events(site.policy, "incident")
    site.assert_whole()


def test_a_fault_on_one_decode_replica_ends_one_request(site):
    victim, other = prompt(2, 50), prompt(3, 50)
    site.faults("decode", 1).arm(Fault("swap", victim, step=2))
    bystander = site.send("acme", other, 30, 0)
    assert "kv_ownership_violation" in site.send("globex", victim, 6, 1).result().text
    assert site.faults("decode", 1).fired() and events(site.policy, "incident")[-1]["replica"] == 1
    site.check(other, bystander.result())
    site.check(victim, site.send("globex", victim, 6, 1).result())
    site.assert_whole()


def test_a_damaged_transfer_from_each_prefill_replica_ends_one_request(site):
    senders, seeds, ended = [site.faults("prefill", replica) for replica in REPLICAS], itertools.count(40), []
    for faults in senders:
        faults.arm_transfer("flipped_bit")

    def both_fired():
        tokens = prompt(next(seeds), 40)
        response = site.send("acme", tokens, 4, len(ended) % 2).result()
        if "kv_ownership_violation" in response.text:
            ended.append(events(site.policy, "incident")[-1])
        else:
            site.check(tokens, response)
        return all(faults.stage() == "fired" for faults in senders)

    eventually(both_fired)
    assert [(one["kind"], one["replica"]) for one in ended] == [("damaged_transfer", r) for r in REPLICAS]
    site.assert_whole()


def test_a_request_without_a_room_or_for_a_replica_that_does_not_exist_ends_alone(site):
    tokens = prompt(4, 20)
    for server in site.servers.values():
        assert server.post("/generate", site.keys["acme"], greedy(tokens, 2)).status_code == 400
    body = greedy(tokens, 2) | {"disagg_prefill_dp_rank": 7}
    assert site.pair.send(site.pair.decode, site.keys["acme"], body, next(_rooms)).result().is_error
    site.hit("acme", tokens)


def test_a_purge_reaches_every_replica_of_both(site):
    for server, name in itertools.product(site.servers.values(), site.keys):
        receipt = server.post("/kvguard/purge", site.policy.admin_key, {"tenant": name}).json()
        assert [replica["requests_still_holding_pages"] for replica in receipt["replicas"]] == [0, 0]
    assert [site.faults("prefill", replica).pool()["cached"] for replica in REPLICAS] == [0, 0]
    site.assert_whole()
