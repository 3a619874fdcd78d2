"""One prefill server, one decode server and sglang-router. test_disaggregation.py runs this file."""

import itertools
import json
import os
import random
import signal
import socket
import time

import pytest
import torch
import transformers
from traffic import CHECK_BYTES, make_policy

from kvguard.policy import Caller, edits
from kvguard.sglang.features.disaggregation import holds
from kvguard.testing import Fault, fleet, tiny_model
from kvguard.testing.pair import TransferFaults, serve_pair
from kvguard.testing.server import bearer, greedy

PAGE, CHUNK, POOL = 16, 64, 2048
SGLANG_RELEASE_SECONDS = 5
_draw = random.Random(0)
_rooms = itertools.count(1)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    created = make_policy(tmp_path_factory.mktemp("policy"), {"acme": "", "globex": ""}, CHECK_BYTES)
    edits.add_key(created.path, Caller("router"))
    return created


@pytest.fixture(scope="module")
def pair(policy):
    flags = ["--page-size", PAGE, "--chunked-prefill-size", CHUNK, "--max-total-tokens", POOL]
    flags += ["--disaggregation-transfer-backend", os.environ.get("TRANSFER_BACKEND", "mooncake_tcp")]
    decode_flags = ["--num-reserved-decode-tokens", "32"]
    env = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": str(SGLANG_RELEASE_SECONDS)}
    with serve_pair(
        tiny_model(), *map(str, flags), policy=policy.path, decode_flags=decode_flags, env=env
    ) as pair:
        yield pair


@pytest.fixture(scope="module")
def stock():
    """The tokens that the model gives with no server around it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return lambda ids, count: model.generate(torch.tensor([ids]), max_new_tokens=count)[
        0, len(ids) :
    ].tolist()


@pytest.fixture
def harness(pair, policy):
    """Each test ends with every page accounted for and zeroed, and with no alarm that it did not claim."""
    harness = Harness(pair, policy)
    yield harness
    assert harness.alarms() == {}
    for server in harness.servers:
        pool = TransferFaults(server).pool()
        assert (pool["lost"], pool["twice"], pool["residue"]) == (0, 0, 0)
    assert harness.status(pair.decode)["free_tokens"] == POOL


class Harness:
    def __init__(self, pair, policy):
        self.pair, self.servers = pair, [pair.prefill, pair.decode]
        self.acme, self.globex, self.admin = *policy.tenant_keys.values(), policy.admin_key
        self.prefill, self.decode = map(TransferFaults, self.servers)
        self._counted = self._violations()

    def status(self, server):
        return server.get("/kvguard/status", self.admin).raise_for_status().json()["replicas"][0]

    def held(self):
        return self.status(self.pair.decode)["held_tokens"]

    def _violations(self):
        named = {"prefill": self.pair.prefill, "decode": self.pair.decode}
        return {
            (name, kind): count
            for name, server in named.items()
            if server in self.servers
            for kind, count in self.status(server)["violations"].items()
        }

    def alarms(self):
        """Those since the last call."""
        before, self._counted = self._counted, self._violations()
        return {key: count - before[key] for key, count in self._counted.items() if count != before[key]}

    def tokens(self, key, ids, count):
        return self.pair.router.generate(key, ids, count)["output_ids"]

    def both(self, key, body, room=None):
        room = room or next(_rooms)
        return [self.pair.send(server, key, body, room) for server in (self.pair.prefill, self.pair.decode)]

    def start(self, key, ids, count):
        """Return once the request is decoding, with a future for all its tokens."""
        chunks = []

        def read():
            body = greedy(ids, count) | {"stream": True}
            with self.pair.router.http.stream("POST", "/generate", json=body, headers=bearer(key)) as reply:
                chunks.extend(line for line in reply.iter_lines() if line.startswith("data: {"))
            return json.loads(chunks[-1][6:])["output_ids"]

        tokens = self.pair.threads.submit(read)
        wait_until(lambda: len(chunks) > 1 or tokens.done())
        return tokens

    def abort_a_stalled_transfer(self):
        self.decode.arm_transfer("lowest_pages_first")
        self.prefill.arm_transfer("stalled_write")
        replies = self.both(self.acme, greedy(prompt(48), 4) | {"rid": "stalled"})
        wait_until(lambda: self.prefill.stage() == "stalled")
        self.pair.decode.post("/abort_request", self.acme, {"rid": "stalled"}).raise_for_status()
        assert replies[1].result().is_server_error
        replies[0].result()

    def decode_through_the_late_write(self, ids):
        self.decode.arm_transfer("lowest_pages_first")
        tokens = self.start(self.globex, ids, 300)
        self.prefill.resume()
        wait_until(lambda: self.prefill.stage() == "fired")
        assert not tokens.done()
        return tokens.result()


def prompt(length):
    return [_draw.randrange(100, 40_000) for _ in range(length)]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_violation(reply):
    assert reply.status_code == 500, reply.text
    assert "kv_ownership_violation: incident" in reply.text
    assert "output_ids" not in reply.text


def test_the_owner_hits_and_another_tenant_does_not(harness, stock):
    ids = prompt(150)
    replies = [
        harness.pair.router.generate(key, ids, 8) for key in (harness.acme, harness.globex, harness.acme)
    ]
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 144]
    assert [reply["output_ids"] for reply in replies] == [stock(ids, 8)] * 3
    assert not harness.pair.router.post("/generate", None, greedy(ids, 1)).is_success


def test_behind_nginx_and_the_edge_the_pair_keeps_tenants_and_salts_apart(harness, policy, stock):
    ids, router = prompt(150), harness.pair.router
    with fleet.serve_edge(policy.path) as edge, fleet.serve_nginx(edge, router, [router]) as front:
        asks = [(harness.acme, {}), (harness.globex, {}), (None, {"X_Api_Key": harness.acme})]
        asks += [(harness.acme, {"X_Cache_Salt": "own"})] * 2
        replies = [front.post("/generate", key, greedy(ids, 4), **headers).json() for key, headers in asks]
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 144, 0, 144]
        assert [reply["output_ids"] for reply in replies] == [stock(ids, 4)] * 5
        streamed = front.post("/generate", harness.acme, greedy(ids, 4) | {"stream": True})
        assert streamed.text.endswith("data: [DONE]\n\n")
        assert front.post("/generate", "wrong", greedy(ids, 1)).status_code == 401
        assert front.post("/generate", harness.acme, greedy(ids, 1) | {"cache_salt": "dropped"}).is_error


def test_churn_gives_stock_tokens_and_no_false_alarm(harness, stock):
    stems = [prompt(70), prompt(130)]
    jobs = [
        (
            _draw.choice([harness.acme, harness.globex]),
            _draw.choice(stems)[: _draw.randrange(131)] + prompt(length),
            count,
        )
        for length, count in itertools.product([1, 15, 16, 17, 64, 200], [1, 2, 20, 40])
    ]
    checked = [harness.status(server)["pages_checked"] for server in harness.servers]
    outputs = list(harness.pair.threads.map(lambda job: harness.tokens(*job), jobs))
    assert outputs == [stock(ids, count) for _, ids, count in jobs]
    assert all(
        harness.status(s)["pages_checked"] > before
        for s, before in zip(harness.servers, checked, strict=True)
    )


def test_two_tenants_use_one_room_number_at_once(harness, stock):
    prompts, room = {harness.acme: prompt(40), harness.globex: prompt(40)}, next(_rooms)
    replies = {key: harness.both(key, greedy(ids, 6), room) for key, ids in prompts.items()}
    for key, ids in prompts.items():
        assert replies[key][1].result().json()["output_ids"] == stock(ids, 6)
    for again in harness.both(harness.acme, greedy(prompts[harness.acme], 6), room):
        assert (again.result().status_code, "has been used" in again.result().text) == (400, True)


@pytest.mark.parametrize("differs", ["tenant", "prompt"])
def test_pages_for_another_namespace_or_prompt_are_refused_even_in_the_right_room(harness, differs):
    ids, room = prompt(40), 2**40 + next(_rooms)
    for faults in (harness.prefill, harness.decode):
        faults.arm_transfer("same_room", room)
    sent = harness.pair.send(harness.pair.prefill, harness.acme, greedy(ids, 4), 1)
    key, asked = (harness.globex, ids) if differs == "tenant" else (harness.acme, ids[:20])
    assert_violation(harness.pair.send(harness.pair.decode, key, greedy(asked, 4), 1).result())
    assert sent.result().is_success
    assert harness.alarms() == {("decode", "foreign_transfer"): 1}


def test_a_sessions_turn_needs_a_room_too(harness):
    """SGLang asks for one only outside sessions."""
    for server in harness.servers:
        session = server.post("/open_session", harness.acme, {"capacity_of_str_len": 100}).json()
        for fields in ({}, {"session_params": {"id": session}}, {"session_params": {"id": "unknown"}}):
            reply = harness.pair.send(server, harness.acme, greedy(prompt(8), 2) | fields, None).result(30)
            assert (reply.status_code, "needs a bootstrap_room" in reply.text) == (400, True)
        server.post("/close_session", harness.acme, {"session_id": session}).raise_for_status()
    assert all(reply.result().is_success for reply in harness.both(harness.acme, greedy(prompt(8), 2)))


def test_a_tenant_cannot_choose_the_host_that_a_server_connects_to(harness):
    with socket.create_server(("127.0.0.1", 0)) as lure:
        lure.setblocking(False)
        fields = {"bootstrap_port": lure.getsockname()[1]}
        replies = [
            harness.pair.send(harness.pair.decode, harness.acme, greedy(prompt(8), 2) | fields, next(_rooms))
        ]
        # The second is SGLang's mark for a request that skips the transfer.
        for host in ("127.0.0.2", "2.2.2.2", None):
            replies += harness.both(harness.acme, greedy(prompt(8), 2) | {"bootstrap_host": host})
        for reply in replies:
            assert (reply.result().status_code, "bootstrap" in reply.result().text) == (400, True)
        with pytest.raises(BlockingIOError):
            lure.accept()
    assert all(server.get("/health_generate").is_success for server in harness.servers)


def test_more_logprobs_than_a_transfer_holds_do_not_stop_the_prefill_server(harness):
    for count, status in ((129, 400), (128, 200)):
        body = greedy(prompt(8), 2) | {"return_logprob": True, "top_logprobs_num": count}
        assert [reply.result().status_code for reply in harness.both(harness.acme, body)] == [status] * 2


@pytest.mark.parametrize(
    ("side", "kind", "alarm"),
    [
        ("prefill", "flipped_bit", "damaged_transfer"),
        ("prefill", "misplaced_pages", "damaged_transfer"),
        ("decode", "handed_in_use", "in_use"),
    ],
)
def test_a_bad_transfer_ends_one_request(harness, stock, side, kind, alarm):
    victim, other, faults = prompt(50), prompt(50), getattr(harness, side)
    bystander = harness.start(harness.globex, other, 120)
    faults.arm_transfer(kind)
    assert_violation(harness.pair.router.post("/generate", harness.acme, greedy(victim, 4)))
    assert faults.stage() == "fired"
    assert harness.alarms() == {("decode", alarm): 1}
    assert bystander.result() == stock(other, 120)
    assert harness.tokens(harness.acme, victim, 4) == stock(victim, 4)


@pytest.mark.parametrize(
    ("side", "when"),
    [
        ("prefill", {"step": "chunk"}),
        ("prefill", {"step": 0}),
        ("prefill", {"step": 0, "after_launch": True, "position": -2}),  # after the gate, before the send
        ("decode", {"step": 2}),
        ("decode", {"step": 2, "after_launch": True, "retract": True}),  # after the gate, before the backup
    ],
)
def test_a_foreign_page_in_a_row_ends_one_request(harness, stock, side, when):
    victim, other, faults = prompt(150), prompt(160), getattr(harness, side)
    faults.arm(Fault("foreign_page", victim, other, **when))
    bystander = harness.start(harness.globex, other, 120)
    assert_violation(harness.pair.router.post("/generate", harness.acme, greedy(victim, 8)))
    assert faults.fired()["retractions"] == when.get("retract", 0)
    # A fault that is found at the last send voids the manifest. The prefill server's abort may overtake that.
    voided = {("decode", "damaged_transfer"): 1} if side == "prefill" and "after_launch" in when else {}
    TransferFaults(harness.pair.prefill).pool()  # waits until it is idle
    assert harness.alarms() in ({(side, "owner"): 1}, {(side, "owner"): 1} | voided)
    assert bystander.result() == stock(other, 120)
    assert harness.tokens(harness.acme, victim, 8) == stock(victim, 8)


@pytest.mark.parametrize("position", [3, 63], ids=["adopted at admission", "adopted just before the send"])
def test_a_flipped_bit_in_the_prefill_servers_cache_is_not_decoded_from(harness, stock, position):
    """A prompt's last page is computed again, and then gives way to the cached one."""
    ids = prompt(64)
    assert harness.tokens(harness.acme, [*ids, 100], 4) == stock([*ids, 100], 4)
    # The bit flips under a longer prompt that has already compared its prefix, and then ends.
    harness.prefill.arm(Fault("flipped_bit", [*ids, 101], step=0, after_launch=True, position=position))
    # It may flip while that prefix is being sent, and then the manifest ends this request.
    harness.pair.router.post("/generate", harness.acme, greedy([*ids, 101], 1))
    assert harness.prefill.fired()
    assert_violation(harness.pair.router.post("/generate", harness.acme, greedy(ids, 4)))
    harness.prefill.pool()
    assert harness.alarms().items() >= {("prefill", "bytes"): 1}.items()
    assert harness.tokens(harness.acme, ids, 4) == stock(ids, 4)


def test_a_retracted_request_goes_on_with_stock_tokens(harness, stock):
    ids, other = prompt(40), prompt(40)
    bystander = harness.start(harness.globex, other, 120)
    harness.decode.arm(Fault("foreign_page", ids, step=3, count=0, retract=True))
    assert harness.tokens(harness.acme, ids, 12) == stock(ids, 12)
    assert harness.decode.fired()["retractions"] == 1
    assert bystander.result() == stock(other, 120)


def test_a_late_write_changes_another_tenants_output_once_pages_are_released_as_stock_does(harness):
    """The control for the next test."""
    ids = prompt(60)
    right = harness.tokens(harness.globex, ids, 300)
    harness.decode.arm_transfer("early_release")
    harness.abort_a_stalled_transfer()
    wait_until(lambda: harness.held() == 0)
    harness.decode.resume()
    assert harness.decode_through_the_late_write(ids) != right


def test_a_write_delayed_past_an_abort_and_past_the_release_timeout_changes_no_output(harness):
    ids = prompt(60)
    right = harness.tokens(harness.globex, ids, 300)
    harness.abort_a_stalled_transfer()
    # A frozen server misses its heartbeats, and so passes for dead with SGLang.
    os.killpg(harness.pair.prefill.process.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: "Lost connection with prefill instance" in harness.pair.decode.log())
        time.sleep(max(SGLANG_RELEASE_SECONDS, holds.PROBE_SECONDS + holds.DRAIN_SECONDS) + 2)
        assert harness.held() == 48
    finally:
        os.killpg(harness.pair.prefill.process.pid, signal.SIGCONT)
    assert harness.decode_through_the_late_write(ids) == right
    wait_until(lambda: harness.held() == 0)


def test_a_purge_reaches_a_request_that_waits_for_its_transfer(harness):
    waiting = harness.pair.send(harness.pair.decode, harness.acme, greedy(prompt(48), 4), next(_rooms))
    wait_until(lambda: harness.status(harness.pair.decode)["free_tokens"] == POOL - 48)
    receipt = (
        harness.pair.decode.post("/kvguard/purge", harness.admin, {"tenant": "acme"})
        .raise_for_status()
        .json()
    )
    assert receipt["replicas"][0]["requests_still_holding_pages"] == 0
    assert harness.status(harness.pair.decode)["free_tokens"] == POOL
    assert "purged" in waiting.result().text


def test_killing_the_prefill_server_midway_gives_a_clean_error_and_loses_no_page(harness):
    harness.prefill.arm_transfer("stalled_write")
    routed = harness.pair.threads.submit(
        harness.pair.router.post, "/generate", harness.acme, greedy(prompt(48), 4)
    )
    wait_until(lambda: harness.prefill.stage() == "stalled")
    direct = harness.pair.send(harness.pair.decode, harness.globex, greedy(prompt(32), 4), next(_rooms))
    wait_until(lambda: harness.status(harness.pair.decode)["free_tokens"] == POOL - 80)
    harness.servers.remove(harness.pair.prefill)
    os.killpg(harness.pair.prefill.process.pid, signal.SIGKILL)
    for reply in (routed.result(), direct.result()):
        assert reply.is_server_error
        assert reply.json()["error"]["message"]
    wait_until(lambda: harness.status(harness.pair.decode)["free_tokens"] == POOL)
