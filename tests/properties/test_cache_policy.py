"""Public prefixes, reservations, caps, expiry and purge, on SGLang's real radix cache."""

import random
import types

import pytest

from kvguard.testing.census import census
from kvguard.testing.oracle import OracleHarness

# isort: split
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings
from kvguard.sglang import versions

PUBLIC = list(range(100, 116))


def tokens(seed, count):
    return [1000 * seed + i for i in range(count)]


def cached(harness, policy, tenant):
    share = harness.cache.shares.resident.get(policy.tenant(tenant).share)
    return share.cached if share else 0


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("followed", [16, 10, 3])
def test_only_the_public_part_of_a_prompt_is_shared(policy, page_size, followed):
    harness = OracleHarness(policy, page_size=page_size, public=[PUBLIC, PUBLIC[:4] + tokens(9, 8)])
    prompt = PUBLIC[:followed] + tokens(1, 25 - followed)
    public = followed - followed % page_size
    hits = [
        harness.serve(policy.namespace(name), prompt) for name in ("acme", "acme", "globex", "keeps-nothing")
    ]
    assert hits == [public, 24, public, public]
    assert harness.cache.tree_core.protected_size() == harness.cache.pins.public.pinned_tokens == 24
    assert not harness.guard.incidents.counts.total()


@pytest.mark.parametrize("fields", [{"extra_key": "x"}, {"lora_id": "adapter"}])
def test_a_request_whose_kv_differs_has_no_public_part(policy, fields):
    harness = OracleHarness(policy, public=[PUBLIC])
    prompt = [*PUBLIC, 1]
    assert [
        harness.serve(policy.namespace(name), prompt, **fields) for name in ("acme", "acme", "globex")
    ] == [
        0,
        16,
        0,
    ]


def test_public_prefixes_survive_floods_and_come_back_after_a_flush(policy):
    harness = OracleHarness(policy, public=[PUBLIC])
    for seed in range(1, 20):
        harness.serve(policy.namespace("globex"), tokens(seed, 100))
    assert harness.serve(policy.namespace("acme"), [*PUBLIC, 1]) == 16
    harness.flush()
    assert harness.serve(policy.namespace("acme"), [*PUBLIC, 1]) == 0
    assert harness.serve(policy.namespace("globex"), [*PUBLIC, 1]) == 0  # a tenant never makes them public
    harness.between_steps()
    assert harness.serve(policy.namespace("left"), [*PUBLIC, 1]) == 16


def test_a_reservation_is_counted_rightly_when_the_pins_go_under_a_running_request(policy):
    harness = OracleHarness(policy, public=[PUBLIC])
    req = harness.request(policy.namespace("reserving"), PUBLIC + tokens(1, 8))
    harness.gate(req, harness.prefill(req))
    harness.checkpoint(req)
    assert harness.cache.shares.held_back == 0
    harness.cache.pins.unpin()
    harness.finish(req)
    assert harness.cache.shares.held_back == 8


def test_sglang_takes_our_request_for_room_in_the_window_pool():
    allocator = types.SimpleNamespace(target_window_pool=lambda: "window")
    params = EvictParams(**versions.window_demand(allocator, 8))
    assert (params.window_num_tokens["window"] if versions.IS_1_0 else params.swa_num_tokens) == 8


def test_eviction_stops_at_the_reservation_even_inside_a_node(policy):
    harness = OracleHarness(policy, pool_tokens=128)
    harness.serve(policy.namespace("reserving"), tokens(1, 60))
    assert harness.serve(policy.namespace("globex"), tokens(2, 100)) == 0
    assert harness.serve(policy.namespace("globex"), tokens(3, 104)) is None  # it would need reserved pages
    assert 24 <= harness.serve(policy.namespace("reserving"), tokens(1, 60)) <= 28
    assert harness.cache.reservations_broken == 0


def test_an_unused_reservation_is_anyones(policy):
    harness = OracleHarness(policy, pool_tokens=128)
    for _ in range(2):
        hits = [harness.serve(policy.namespace("globex"), tokens(seed, 40)) for seed in (1, 2, 3)]
    assert hits == [39, 39, 39]


def test_an_allocation_breaks_a_reservation_rather_than_fail(policy):
    harness = OracleHarness(policy, pool_tokens=128)
    harness.serve(policy.namespace("reserving"), tokens(1, 24))
    assert len(harness.allocator.alloc(110)) == 110
    assert harness.cache.reservations_broken > 0
    assert harness.allocator.alloc(100) is None


def test_the_tenant_furthest_over_its_fair_share_is_evicted_first(policy):
    harness = OracleHarness(policy, pool_tokens=256)
    harness.serve(policy.namespace("acme"), tokens(1, 60))
    for seed in range(2, 30):
        harness.serve(policy.namespace("globex"), tokens(seed, 30))
    assert (
        harness.serve(policy.namespace("acme"), tokens(1, 60)) == 59
    )  # the oldest entry, and no reservation


def test_within_fair_shares_eviction_is_stocks(policy):
    """Over many evictions, with entries that are used again while they wait."""
    rng, namespaces = random.Random(0), [policy.namespace("acme", cache_salt=str(n)) for n in range(4)]
    guarded = OracleHarness(policy, shares={namespaces[0].share: CacheSettings()})
    guarded.cache.shares.over_fair_share = tuple
    stock = OracleHarness(None, salted=True)
    sent = [(rng.choice(namespaces), tokens(rng.randrange(12), 10)) for _ in range(400)]
    hits = [[harness.serve(*request) for request in sent] for harness in (guarded, stock)]
    assert hits[0] == hits[1]
    assert 100 < hits[0].count(0) < 300


def test_a_capped_tenant_evicts_its_own_oldest(policy):
    harness = OracleHarness(policy)
    capped = policy.namespace("capped")
    for seed in (1, 2, 3):
        harness.serve(capped, tokens(seed, 8))
        assert cached(harness, policy, "capped") <= 16
    assert [harness.serve(capped, tokens(seed, 8)) for seed in (3, 2, 1)] == [7, 7, 0]
    assert [harness.serve(capped, tokens(4, 40)) for _ in range(2)] == [0, 16]


@pytest.mark.parametrize("page_size", [1, 4])
def test_with_reservation_equal_to_cap_hits_depend_on_own_requests_alone(policy, page_size):
    def hits(neighbour):
        harness = OracleHarness(policy, pool_tokens=128, page_size=page_size)
        own, other, seen = random.Random(1), random.Random(2), []
        for _ in range(60):
            seen.append(
                harness.serve(policy.namespace("capped"), tokens(own.randrange(3), own.randrange(4, 14)))
            )
            for _ in range(neighbour):
                harness.serve(policy.namespace("globex"), tokens(other.randrange(9), other.randrange(20, 80)))
        return seen

    alone = hits(0)
    assert 0 in alone[10:] and max(alone) >= 8
    assert hits(2) == alone


def test_reservations_beyond_the_pool_are_refused_and_change_nothing(policy):
    harness = OracleHarness(policy, pool_tokens=128)
    harness.serve(policy.namespace("acme"), tokens(1, 9))
    with pytest.raises(PolicyError, match=r"add up to 200.*pool of 128"):
        harness.cache.configure({"tenant/0/x": CacheSettings(reserved_tokens=200)}, None)
    assert harness.serve(policy.namespace("acme"), tokens(1, 9)) == 8


def test_idle_entries_expire_and_used_ones_stay(policy):
    harness = OracleHarness(policy)
    expiring, acme = policy.namespace("expiring"), policy.namespace("acme")
    harness.serve(expiring, tokens(1, 20))
    harness.serve(acme, tokens(1, 20))
    harness.cache.expire(now=0)
    harness.cache.expire(now=6)
    harness.serve(expiring, tokens(1, 8))
    harness.cache.expire(now=9)
    assert cached(harness, policy, "expiring") == 20
    harness.cache.expire(now=11)
    assert cached(harness, policy, "expiring") == 8
    harness.cache.expire(now=20)
    assert (cached(harness, policy, "expiring"), cached(harness, policy, "acme")) == (0, 20)
    assert census(harness.cache) == {"free": 236, "cached": 20, "twice": 0, "lost": 0, "residue": 0}


@pytest.mark.parametrize("how", ["purge", "removed from the policy"])
def test_a_running_request_cannot_put_back_what_was_erased(policy, how):
    harness = OracleHarness(policy, public=[PUBLIC])
    acme, globex, prompt = policy.namespace("acme"), policy.namespace("globex"), PUBLIC + tokens(1, 10)
    for namespace in (acme, globex):
        harness.serve(namespace, prompt)
    running, waiting = harness.request(acme, [*prompt, 1]), harness.request(acme, tokens(2, 9))
    slots = harness.prefill(running)
    harness.gate(running, slots)
    if how == "purge":
        harness.cache.purge([acme.share])
    else:
        harness.cache.configure({globex.share: CacheSettings()}, None)
    harness.finish(running)
    harness.run(waiting)
    harness.between_steps()
    assert census(harness.cache) == {"free": 230, "cached": 26, "twice": 0, "lost": 0, "residue": 0}
    assert (harness.serve(acme, prompt), harness.serve(globex, prompt)) == (16, 25)
    assert harness.serve(acme, prompt) == (25 if how == "purge" else 16)
    assert not harness.guard.incidents.counts.total()
