"""Public prefixes, reservations, caps, expiry and purge, on SGLang's real radix cache."""

import random

import pytest

from kvguard.testing.census import census
from kvguard.testing.oracle import OracleRig

# isort: split
from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings

PUBLIC = list(range(100, 116))


def tokens(seed, count):
    return [1000 * seed + i for i in range(count)]


def cached(rig, policy, tenant):
    share = rig.cache.shares.resident.get(policy.tenant(tenant).share)
    return share.cached if share else 0


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("followed", [16, 10, 3])
def test_only_the_public_part_of_a_prompt_is_shared(policy, page_size, followed):
    rig = OracleRig(policy, page_size=page_size, public=[PUBLIC, PUBLIC[:4] + tokens(9, 8)])
    prompt = PUBLIC[:followed] + tokens(1, 25 - followed)
    public = followed - followed % page_size
    hits = [rig.serve(policy.namespace(name), prompt) for name in ("acme", "acme", "globex", "keeps-nothing")]
    assert hits == [public, 24, public, public]
    assert rig.cache.tree_core.protected_size() == rig.cache.pins.public.pinned_tokens == 24
    assert not rig.pages.incidents.counts.total()


@pytest.mark.parametrize("fields", [{"extra_key": "x"}, {"lora_id": "adapter"}])
def test_a_request_whose_kv_differs_has_no_public_part(policy, fields):
    rig = OracleRig(policy, public=[PUBLIC])
    prompt = [*PUBLIC, 1]
    assert [rig.serve(policy.namespace(name), prompt, **fields) for name in ("acme", "acme", "globex")] == [
        0,
        16,
        0,
    ]


def test_public_prefixes_survive_floods_and_come_back_after_a_flush(policy):
    rig = OracleRig(policy, public=[PUBLIC])
    for seed in range(1, 20):
        rig.serve(policy.namespace("globex"), tokens(seed, 100))
    assert rig.serve(policy.namespace("acme"), [*PUBLIC, 1]) == 16
    rig.flush()
    assert rig.serve(policy.namespace("acme"), [*PUBLIC, 1]) == 0
    assert rig.serve(policy.namespace("globex"), [*PUBLIC, 1]) == 0  # a tenant never makes them public
    rig.between_steps()
    assert rig.serve(policy.namespace("left"), [*PUBLIC, 1]) == 16


def test_eviction_stops_at_the_reservation_even_inside_a_node(policy):
    rig = OracleRig(policy, pool_tokens=128)
    rig.serve(policy.namespace("reserving"), tokens(1, 60))
    assert rig.serve(policy.namespace("globex"), tokens(2, 100)) == 0
    assert rig.serve(policy.namespace("globex"), tokens(3, 104)) is None  # it would need reserved pages
    assert 24 <= rig.serve(policy.namespace("reserving"), tokens(1, 60)) <= 28
    assert rig.cache.reservations_broken == 0


def test_an_unused_reservation_is_anyones(policy):
    rig = OracleRig(policy, pool_tokens=128)
    for _ in range(2):
        hits = [rig.serve(policy.namespace("globex"), tokens(seed, 40)) for seed in (1, 2, 3)]
    assert hits == [39, 39, 39]


def test_an_allocation_breaks_a_reservation_rather_than_fail(policy):
    rig = OracleRig(policy, pool_tokens=128)
    rig.serve(policy.namespace("reserving"), tokens(1, 24))
    assert len(rig.allocator.alloc(110)) == 110
    assert rig.cache.reservations_broken > 0
    assert rig.allocator.alloc(100) is None


def test_the_tenant_furthest_over_its_fair_share_is_evicted_first(policy):
    rig = OracleRig(policy, pool_tokens=256)
    rig.serve(policy.namespace("acme"), tokens(1, 60))
    for seed in range(2, 30):
        rig.serve(policy.namespace("globex"), tokens(seed, 30))
    assert rig.serve(policy.namespace("acme"), tokens(1, 60)) == 59  # the oldest entry, and no reservation


def test_within_fair_shares_eviction_is_stocks(policy):
    """Over many evictions, with entries that are used again while they wait."""
    rng, namespaces = random.Random(0), [policy.namespace("acme", cache_salt=str(n)) for n in range(4)]
    guarded = OracleRig(policy, shares={namespaces[0].share: CacheSettings()})
    guarded.cache.shares.over_fair_share = tuple
    stock = OracleRig(None, salted=True)
    sent = [(rng.choice(namespaces), tokens(rng.randrange(12), 10)) for _ in range(400)]
    hits = [[rig.serve(*request) for request in sent] for rig in (guarded, stock)]
    assert hits[0] == hits[1]
    assert 100 < hits[0].count(0) < 300


def test_a_capped_tenant_evicts_its_own_oldest(policy):
    rig = OracleRig(policy)
    capped = policy.namespace("capped")
    for seed in (1, 2, 3):
        rig.serve(capped, tokens(seed, 8))
        assert cached(rig, policy, "capped") <= 16
    assert [rig.serve(capped, tokens(seed, 8)) for seed in (3, 2, 1)] == [7, 7, 0]
    assert [rig.serve(capped, tokens(4, 40)) for _ in range(2)] == [0, 16]


@pytest.mark.parametrize("page_size", [1, 4])
def test_with_reservation_equal_to_cap_hits_depend_on_own_requests_alone(policy, page_size):
    def hits(neighbour):
        rig = OracleRig(policy, pool_tokens=128, page_size=page_size)
        own, other, seen = random.Random(1), random.Random(2), []
        for _ in range(60):
            seen.append(rig.serve(policy.namespace("capped"), tokens(own.randrange(3), own.randrange(4, 14))))
            for _ in range(neighbour):
                rig.serve(policy.namespace("globex"), tokens(other.randrange(9), other.randrange(20, 80)))
        return seen

    alone = hits(0)
    assert 0 in alone[10:] and max(alone) >= 8
    assert hits(2) == alone


def test_reservations_beyond_the_pool_are_refused_and_change_nothing(policy):
    rig = OracleRig(policy, pool_tokens=128)
    rig.serve(policy.namespace("acme"), tokens(1, 9))
    with pytest.raises(PolicyError, match=r"add up to 200.*pool of 128"):
        rig.cache.configure({"tenant/0/x": CacheSettings(reserved_tokens=200)}, None)
    assert rig.serve(policy.namespace("acme"), tokens(1, 9)) == 8


def test_idle_entries_expire_and_used_ones_stay(policy):
    rig = OracleRig(policy)
    expiring, acme = policy.namespace("expiring"), policy.namespace("acme")
    rig.serve(expiring, tokens(1, 20))
    rig.serve(acme, tokens(1, 20))
    rig.cache.expire(now=0)
    rig.cache.expire(now=6)
    rig.serve(expiring, tokens(1, 8))
    rig.cache.expire(now=9)
    assert cached(rig, policy, "expiring") == 20
    rig.cache.expire(now=11)
    assert cached(rig, policy, "expiring") == 8
    rig.cache.expire(now=20)
    assert (cached(rig, policy, "expiring"), cached(rig, policy, "acme")) == (0, 20)
    assert census(rig.cache) == {"free": 236, "cached": 20, "twice": 0, "lost": 0, "residue": 0}


@pytest.mark.parametrize("how", ["purge", "removed from the policy"])
def test_a_running_request_cannot_put_back_what_was_erased(policy, how):
    rig = OracleRig(policy, public=[PUBLIC])
    acme, globex, prompt = policy.namespace("acme"), policy.namespace("globex"), PUBLIC + tokens(1, 10)
    for namespace in (acme, globex):
        rig.serve(namespace, prompt)
    running, waiting = rig.request(acme, [*prompt, 1]), rig.request(acme, tokens(2, 9))
    slots = rig.prefill(running)
    rig.gate(running, slots)
    if how == "purge":
        rig.cache.purge([acme.share])
    else:
        rig.cache.configure({globex.share: CacheSettings()}, None)
    rig.finish(running)
    rig.run(waiting)
    rig.between_steps()
    assert census(rig.cache) == {"free": 230, "cached": 26, "twice": 0, "lost": 0, "residue": 0}
    assert (rig.serve(acme, prompt), rig.serve(globex, prompt)) == (16, 25)
    assert rig.serve(acme, prompt) == (25 if how == "purge" else 16)
    assert not rig.pages.incidents.counts.total()
