"""KV events, as a ZMQ subscriber and the replay endpoint get them from real servers."""

import contextlib
import itertools
import json
import types

import msgspec
import pytest
import zmq
from traffic import eventually, make_policy, prompt

from kvguard.testing import Faults, serve, tiny_model
from kvguard.testing.ports import free_port

pytestmark = pytest.mark.long

PAGE, POOL = 16, 256
PUBLIC = prompt(0, 2 * PAGE)
DEVICE, HOST = "GPU", "CPU_PINNED"
FIELDS = {
    "BlockStored": {"block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"},
    "BlockRemoved": {"block_hashes", "medium"},
    "AllBlocksCleared": set(),
}


def free_ports(count):
    """Replicas publish on consecutive ports, of which `free_port` keeps four."""
    first = free_port()
    return [f"tcp://127.0.0.1:{port}" for port in range(first, first + count)]


class Feed:
    """One replica's events."""

    def __init__(self, context, endpoint, replay_endpoint):
        self._live, self._replay = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        self._live.subscribe(b"")
        self._live.connect(endpoint)
        self._replay.setsockopt(zmq.RCVTIMEO, 60_000)
        self._replay.connect(replay_endpoint)
        self._heard, self._read = {}, 0

    def heard(self):
        while self._live.poll(0):
            _, number, payload = self._live.recv_multipart()
            self._heard[number] = payload
        return self._heard

    def replayed(self):
        self._replay.send_multipart([b"", bytes(8)])
        frames = (self._replay.recv_multipart()[-2:] for _ in itertools.count())
        return dict(itertools.takewhile(lambda frame: frame[1], frames))

    def events(self):
        return [event for batch in self.replayed().values() for event in msgspec.msgpack.decode(batch)[1]]

    def stores(self, count):
        """Wait until `count` more blocks are stored on the device, and return each with its parent."""

        def new():
            stored = (e for e in self.events() if e["type"] == "BlockStored" and e["medium"] == DEVICE)
            chains = ([e["parent_block_hash"], *e["block_hashes"]] for e in stored)
            return [pair for chain in chains for pair in itertools.pairwise(chain)][self._read :]

        eventually(lambda: len(new()) >= count)
        found = new()
        self._read += len(found)
        assert len(found) == count
        return found

    def index(self):
        """What a router holds. No block may be stored twice, or removed without being there."""
        tiers = {DEVICE: set(), HOST: set()}
        for event in self.events():
            if event["type"] == "AllBlocksCleared":
                tiers = {DEVICE: set(), HOST: set()}
                continue
            tier, blocks = tiers[event["medium"]], set(event["block_hashes"])
            assert blocks.isdisjoint(tier) if event["type"] == "BlockStored" else blocks <= tier
            tier ^= blocks
        return tiers

    def holds_only_ids(self):
        events = self.events()
        assert {event["type"] for event in events} == FIELDS.keys()
        assert all(event.keys() == {"type", *FIELDS[event["type"]]} for event in events)
        return all(not event.get("token_ids") and event.get("lora_id") is None for event in events)


@contextlib.contextmanager
def publishing(model, *flags, replicas=1, format="default", **options):
    ports = free_ports(2 * replicas)
    config = {"publisher": "zmq", "endpoint": ports[0], "bind": True, "replay_endpoint": ports[replicas]}
    flags += ("--kv-events-config", json.dumps(config | {"format": format}), "--skip-server-warmup")
    context = zmq.Context()
    try:
        feeds = [Feed(context, ports[at], ports[replicas + at]) for at in range(replicas)]
        with serve(model, *flags, **options) as server:
            yield server, feeds
    finally:
        context.destroy(linger=0)


def site_with(folder, public):
    extra = f'\n[[public_prefixes]]\nname = "p"\ntoken_ids = {public}\n'
    return make_policy(folder, {"acme": "", "globex": "", "filler": ""}, extra)


def wait_for_public_prefix(server, replicas, pages):
    for replica in range(replicas):
        eventually(lambda replica=replica: Faults(server, replica=replica).pool()["cached"] == pages)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    policy = site_with(tmp_path_factory.mktemp("policy"), PUBLIC)
    flags = ("--dp-size", "2", "--page-size", str(PAGE), "--max-total-tokens", str(POOL))
    flags += ("--enable-hierarchical-cache", "--hicache-ratio", "4", "--hicache-storage-backend", "file")
    flags += ("--hicache-storage-prefetch-policy", "wait_complete")
    flags += ("--hicache-storage-backend-extra-config", '{"prefetch_threshold": 16}')
    env = {
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path_factory.mktemp("stored")),
    }
    options = {"replicas": 2, "format": "dynamo", "policy": policy.path, "env": env, "faults": True}
    with publishing(tiny_model(), *flags, **options) as (server, feeds):
        wait_for_public_prefix(server, 2, len(PUBLIC) // PAGE)
        yield types.SimpleNamespace(server=server, feeds=feeds, policy=policy, keys=policy.tenant_keys)


def send(site, name, tokens, new_blocks, replica=0, **fields):
    """Return the ids of the blocks that a prompt adds. They must be one chain, which has no parent."""
    site.answer = site.server.generate(site.keys[name], tokens, 1, routed_dp_rank=replica, **fields)
    Faults(site.server, replica=replica).pool()  # waits for the copies to the host and to storage
    parents, blocks = zip(*site.feeds[replica].stores(new_blocks), strict=True)
    assert parents == (None, *blocks[:-1])
    return set(blocks)


def test_ids_are_equal_within_a_namespace_and_never_across(site):
    for tokens in (prompt(1, 2 * PAGE + 1), PUBLIC + prompt(2, 2 * PAGE + 1)):
        here, there = (send(site, "acme", tokens, 2, replica) for replica in (0, 1))
        assert here == there
        assert here.isdisjoint(send(site, "globex", tokens, 2))
        assert here.isdisjoint(send(site, "acme", tokens, 2, replica=1, cache_salt="narrower"))


def test_the_index_follows_both_tiers_storage_and_a_purge(site):
    feed, tokens, admin = site.feeds[0], prompt(3, 4 * PAGE + 1), site.policy.admin_key

    def tiers():
        index = feed.index()
        return {tier: len(blocks & index[tier]) for tier in index}

    blocks = send(site, "acme", tokens, 4)
    eventually(lambda: tiers() == {DEVICE: 4, HOST: 4})
    for seed in (4, 5):
        send(site, "acme", prompt(seed, 7 * PAGE + 1), 7)
    eventually(lambda: tiers() == {DEVICE: 0, HOST: 4})
    on_device = Faults(site.server).pool()["cached"] - len(PUBLIC) // PAGE
    eventually(lambda: len(feed.index()[DEVICE]) == on_device)
    assert send(site, "acme", tokens, 4) == blocks
    assert site.answer["meta_info"]["cached_tokens_details"]["host"] == 4 * PAGE

    site.server.post("/flush_cache?timeout=60", admin).raise_for_status()
    wait_for_public_prefix(site.server, 2, len(PUBLIC) // PAGE)
    eventually(lambda: feed.index() == {DEVICE: set(), HOST: set()})
    assert send(site, "acme", tokens, 4) == blocks
    assert site.answer["meta_info"]["cached_tokens_details"]["storage"] == 4 * PAGE

    neighbours = send(site, "globex", tokens, 4)
    site.server.post("/kvguard/purge", admin, {"tenant": "acme"}).raise_for_status()
    eventually(lambda: feed.index() == {DEVICE: neighbours, HOST: neighbours})


def test_the_live_socket_and_the_replay_send_the_same_and_nothing_but_ids(site):
    for replica in (0, 1):
        send(site, "filler", prompt(6, PAGE + 1), 1, replica, session_id="a session")
    site.server.post("/kvguard/purge", site.policy.admin_key, {"tenant": "filler"}).raise_for_status()
    for feed in site.feeds:
        eventually(lambda feed=feed: feed.events()[-1]["type"] == "BlockRemoved")
        eventually(lambda feed=feed: max(feed.replayed()) in feed.heard())
        assert feed.heard().items() <= feed.replayed().items()
        assert feed.holds_only_ids()


@pytest.mark.matrix
def test_stock_sglang_publishes_tokens_and_salts():
    tokens = prompt(1, PAGE + 1)
    with publishing(tiny_model(), "--page-size", str(PAGE)) as (server, (feed,)):
        server.generate(None, tokens, 1, cache_salt="secret")
        feed.stores(1)
        assert feed.events()[-1].items() >= {"token_ids": tokens[:PAGE], "cache_salt": "secret"}.items()


@pytest.mark.matrix
def test_with_speculation_an_id_covers_the_next_token(tmp_path):
    heads, public = {"num_attention_heads": 2, "num_key_value_heads": 1}, prompt(0, 5)
    policy = site_with(tmp_path, public)
    flags = ("--attention-backend", "triton", "--dtype", "float16", "--triton-attention-num-kv-splits", "1")
    flags += ("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1")
    flags += ("--speculative-num-steps", "1", "--speculative-num-draft-tokens", "2")
    flags += ("--speculative-draft-model-path", str(tiny_model("eagle_draft", **heads)))
    options = {"policy": policy.path, "env": {"TRITON_INTERPRET": "1"}, "faults": True}
    with publishing(tiny_model(**heads), *flags, "--max-total-tokens", "256", **options) as (server, feeds):
        site = types.SimpleNamespace(server=server, feeds=feeds, keys=policy.tenant_keys)
        wait_for_public_prefix(server, 1, 4)
        acme, globex = (send(site, name, [*public, 7, 8, 9], 3) for name in ("acme", "globex"))
        assert acme.isdisjoint(globex)
        # Only the last pair of tokens differs, and only in its second.
        server.generate(site.keys["acme"], [*public, 7, 8, 10], 1)
        ((parent, block),) = feeds[0].stores(1)
        assert parent in acme and block not in acme
        server.post("/kvguard/purge", policy.admin_key, {"tenant": "acme"}).raise_for_status()
        eventually(lambda: feeds[0].index()[DEVICE] == globex)
        assert feeds[0].holds_only_ids()
