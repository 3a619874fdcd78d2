"""One fault at a time on SGLang's real cache, and the sabotages that must turn these tests red."""

import itertools
import json
import types

import pytest
import torch

from kvguard.testing.census import census
from kvguard.testing.oracle import OracleHarness

# isort: split
from kvguard.errors import TicketError
from kvguard.pages import Ledger, Scrubber
from kvguard.pages.guard import PageGuard
from kvguard.pages.streams import Readback
from kvguard.policy import CacheSettings, Keyring
from kvguard.sglang import namespaces
from kvguard.sglang.scopes import FREER, passing
from kvguard.sglang.tree import radix_cache
from kvguard_kernels import reference
from kvguard_kernels.tags import POSITION_BITS

PROMPT = list(range(1, 13))
OTHER = list(range(21, 33))


def start(harness, namespace, prompt, checkpoint=True):
    req = harness.request(namespace, prompt)
    step(harness, req, harness.prefill(req))
    if checkpoint:
        harness.checkpoint(req)
    return req


def step(harness, req, slots=None):
    slots = harness.decode(req, 7) if slots is None else slots
    harness.gate(req, slots)
    harness.forward(req, slots)


def last_incident(harness, policy, req):
    harness.guard.settle()
    assert req.kvguard.incident is not None
    events = [json.loads(line) for line in policy.event_log.read_text().splitlines()]
    return next(event for event in events if event["id"] == req.kvguard.incident)


def assert_whole(harness):
    while harness.running:
        harness.finish(harness.running[0])
    harness.between_steps()
    counts = census(harness.cache)
    assert (counts["twice"], counts["lost"], counts["residue"]) == (0, 0, 0)


def test_owner_hits_and_neighbour_does_not(policy):
    harness = OracleHarness(policy)
    hits = [
        harness.serve(policy.namespace(name), PROMPT) for name in ("acme", "acme", "globex", "left", "right")
    ]
    assert hits == [0, 11, 0, 0, 11]


def test_another_tenants_page_is_never_read(policy):
    harness = OracleHarness(policy)
    owner, victim = (start(harness, policy.namespace(name), PROMPT) for name in ("acme", "globex"))
    harness.row(victim)[5] = page = int(harness.row(owner)[5])
    step(harness, victim)
    assert harness.row(victim)[5] == 0
    incident = last_incident(harness, policy, victim)
    assert incident.items() >= {"kind": "owner", "tenant": "globex", "page_owner": "acme"}.items()
    assert (incident["page"], incident["position"]) == (page, 5)
    assert owner.kvguard.incident is None
    assert_whole(harness)


def test_swapped_pages_are_caught(policy):
    harness = OracleHarness(policy)
    victim = start(harness, policy.namespace("acme"), PROMPT)
    harness.row(victim)[[2, 9]] = harness.row(victim)[[9, 2]]
    step(harness, victim)
    assert last_incident(harness, policy, victim)["kind"] == "position"
    assert_whole(harness)


@pytest.mark.parametrize(("adopted", "kind"), [(True, "seal"), (False, "serial")])
def test_a_siblings_page_at_the_same_position_is_caught(policy, adopted, kind):
    harness = OracleHarness(policy)
    sibling, victim = (
        start(harness, policy.namespace("acme"), p, checkpoint=adopted) for p in (OTHER, PROMPT)
    )
    harness.row(victim)[5] = harness.row(sibling)[5]
    step(harness, victim)
    assert victim.read_wrong
    assert last_incident(harness, policy, victim)["kind"] == kind
    assert_whole(harness)


def test_a_step_with_a_pending_verdict_is_not_cached(policy):
    """The seal only flags, so this step's KV is wrong in pages whose tags are right."""
    harness = OracleHarness(policy)
    acme = policy.namespace("acme")
    sibling = start(harness, acme, OTHER)
    harness.serve(acme, PROMPT[:8])
    victim = harness.request(acme, PROMPT)
    slots = harness.prefill(victim)
    harness.row(victim)[5] = harness.row(sibling)[5]
    step(harness, victim, slots)
    assert victim.read_wrong
    harness.checkpoint(victim)
    retry = start(harness, acme, PROMPT)
    assert (retry.cached_tokens, retry.read_wrong) == (8, False)
    assert_whole(harness)


@pytest.mark.parametrize("page_size", [1, 4])
def test_evicting_a_stale_node_leaves_the_pages_new_holder_alone(policy, page_size):
    acme = policy.namespace("acme")
    harness = OracleHarness(policy, pool_tokens=48, page_size=page_size, shares={acme.share: CacheSettings()})
    first = start(harness, acme, PROMPT)
    page = int(harness.row(first)[0]) // page_size
    harness.finish(first)
    harness.allocator.free_page_ids(torch.tensor([page]))
    harness.allocator.free_pages = harness.allocator.free_pages.sort().values
    holder = start(harness, policy.namespace("globex"), OTHER, checkpoint=False)
    assert int(harness.row(holder)[0]) // page_size == page
    harness.cache.make_room(12)
    newcomer = start(harness, policy.namespace("left"), list(range(40, 66)), checkpoint=False)
    step(harness, holder)
    harness.guard.settle()
    assert (holder.kvguard.incident, holder.read_wrong, newcomer.kvguard.incident) == (None, False, None)
    assert_whole(harness)
    assert harness.guard.incidents.counts["stray_free"] == 1


@pytest.mark.parametrize("has_twins", [False, True])
def test_a_stray_page_leaves_the_free_list_and_beside_other_ranks_its_length_stays(policy, has_twins):
    harness = OracleHarness(policy, pool_tokens=48)
    harness.runtime.pools[0].has_twins = has_twins
    holder = start(harness, policy.namespace("acme"), PROMPT, checkpoint=False)
    with passing(FREER, holder.kvguard.claim.serial + 1):
        harness.allocator.free(harness.row(holder)[:1])
    listed = harness.allocator.available_size()
    slots = harness.allocator.alloc(listed - 1)
    assert not {0, int(harness.row(holder)[0])} & set(slots.tolist())
    assert harness.allocator.get_all_free_pages().tolist() == [0] * has_twins


def test_a_stale_node_does_not_vouch_for_its_reused_page(policy):
    harness = OracleHarness(policy)
    acme = policy.namespace("acme")
    first = start(harness, acme, PROMPT)
    page = int(harness.row(first)[0])
    harness.finish(first)
    harness.allocator.free(torch.tensor([page]))
    harness.allocator.free_pages = harness.allocator.free_pages.sort().values
    start(harness, acme, OTHER)  # the same owner and position, in the same page
    adopter = start(harness, acme, PROMPT)
    assert adopter.read_wrong
    assert last_incident(harness, policy, adopter)["kind"] == "seal"
    assert_whole(harness)
    assert (harness.serve(acme, PROMPT), harness.serve(acme, OTHER)) == (0, 11)


def test_kv_that_fused_attention_flags_late_is_taken_out_of_the_tree(policy):
    harness = OracleHarness(policy)
    acme = policy.namespace("acme")
    writer = start(harness, acme, PROMPT)
    harness.guard.ledger.fused = True
    step(harness, writer)
    harness.guard.ledger.flags[writer.kv.req_pool_idx] = 2 << 32 | 9
    flagged = harness.guard.last_step
    harness.finish(writer)
    reader, bystander = start(harness, acme, [*PROMPT, 7, 8]), start(harness, acme, [*PROMPT, 9])
    assert (reader.cached_tokens, bystander.cached_tokens) == (13, 12)
    harness.runtime.settle_result(flagged)
    assert last_incident(harness, policy, reader)["kind"] == "stale_entry"
    assert bystander.kvguard.incident is None
    assert_whole(harness)
    assert harness.serve(acme, [*PROMPT, 7, 8]) == 12


def test_a_stale_public_prefix_is_computed_again(policy):
    harness = OracleHarness(policy, public=[PROMPT])
    victim = start(harness, policy.namespace("reserving"), PROMPT + OTHER)
    harness.allocator.free(harness.row(victim)[3:4].long())
    step(harness, victim)
    assert last_incident(harness, policy, victim)["page_owner"] == "kvguard/free"
    assert_whole(harness)
    after = start(harness, policy.namespace("globex"), PROMPT + OTHER)
    assert (after.cached_tokens, after.read_wrong, harness.cache.shares.held_back) == (12, False, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("mla", [False, True])
@pytest.mark.parametrize("page_size", [1, 4])
def test_no_byte_is_left_after_finish_abort_eviction_or_flush(policy, page_size, mla, dtype):
    harness = OracleHarness(policy, page_size=page_size, mla=mla, dtype=dtype)
    ends = {
        "finish": ("keeps-nothing", harness.finish),
        "abort": ("acme", harness.retract),
        "eviction": ("acme", lambda req: (harness.finish(req), harness.cache.make_room(100))),
        "flush": ("acme", lambda req: (harness.finish(req), harness.flush())),
    }
    for name, (tenant, end) in ends.items():
        req = start(harness, policy.namespace(tenant), [*PROMPT, 13], checkpoint=False)
        assert all(buffer.view(torch.uint8).any() for buffer in harness.buffers)
        end(req)
        assert not any(buffer.view(torch.uint8).any() for buffer in harness.buffers), name


def test_sparse_attentions_indexer_cache_is_guarded_with_its_pages(policy):
    acme, globex, tokens = policy.namespace("acme"), policy.namespace("globex"), list(range(1, 131))
    shares = {acme.share: CacheSettings(), globex.share: CacheSettings()}
    harness = OracleHarness(policy, sparse=True, page_size=64, pool_tokens=1024, shares=shares)
    indexer = harness.allocator.get_kvcache().index_k_with_scale_buffer
    owner, victim = start(harness, acme, tokens), start(harness, globex, tokens)
    for layer, req in itertools.product(indexer, (owner, victim)):
        layer[harness.row(req)[:130:64].long() // 64] = 0xA5
    assert (victim.cached_tokens, harness.serve(acme, tokens)) == (0, 128)
    harness.row(victim)[:64] = harness.row(owner)[:64]  # the indexer finds its pages through the same row
    step(harness, victim)
    assert last_incident(harness, policy, victim)["page_owner"] == "acme"
    assert not harness.row(victim)[:64].any()
    assert owner.kvguard.incident is None
    assert_whole(harness)
    assert all(layer.any() for layer in indexer)
    harness.cache.purge([acme.share, globex.share])
    assert not any(layer.any() for layer in indexer)


def test_a_forged_ticket_is_refused(policy):
    def request(ticket):
        return types.SimpleNamespace(
            sampling_params=types.SimpleNamespace(custom_params={namespaces.TICKET: ticket})
        )

    acme = policy.namespace("acme")
    assert namespaces.open_ticket(policy.keyring, request(policy.keyring.issue_ticket(acme))) == acme
    with pytest.raises(TicketError):
        namespaces.open_ticket(policy.keyring, request(Keyring(b"x" * 32).issue_ticket(acme)))


def gate_blind_to(word, mask):
    """A gate that is shown, for each slot read, the bits of the tag that it expects."""

    def sabotage(patch):
        gate = reference.gate

        def blind(tags, claims, table, rows, lens, loc, spans, page_size, out):
            start = int(spans[0, 0])
            pages = table[rows[0], :start].long()
            true = tags[pages, word]
            expected = claims[rows[0], 0] if word == 0 else torch.arange(start)
            tags[pages, word] = true & ~mask | expected & mask
            report = gate(tags, claims, table, rows, lens, loc, spans, page_size, out)
            tags[pages, word] = true
            return report

        patch.setattr(reference, "gate", blind)

    return sabotage


def skip_the_seal(patch):
    read = Readback.read
    patch.setattr(Readback, "read", lambda self: read(self) * [1, 0, 1])


def skip_the_checkpoint_gate(patch):
    may_insert = radix_cache.GuardedRadixCache._may_insert

    def unsettled(cache, req):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(PageGuard, "settle", lambda *_: None)
            return may_insert(cache, req)

    patch.setattr(radix_cache.GuardedRadixCache, "_may_insert", unsettled)


def accept_any_ticket(patch):
    patch.setattr("kvguard.policy.keyring.bytes_eq", lambda *_: True)


def free_whatever_a_node_names(patch):
    release = Ledger.release
    patch.setattr(Ledger, "release", lambda self, pages, serial: release(self, pages))


SABOTAGES = {
    "drop the salt": (
        lambda patch: patch.setattr(namespaces, "set_salt", lambda *_: None),
        test_owner_hits_and_neighbour_does_not,
    ),
    "skip the owner check": (gate_blind_to(0, -1), test_another_tenants_page_is_never_read),
    "skip the position check": (gate_blind_to(1, (1 << POSITION_BITS) - 1), test_swapped_pages_are_caught),
    "skip the seal check": (skip_the_seal, test_a_stale_node_does_not_vouch_for_its_reused_page),
    "skip the checkpoint gate": (skip_the_checkpoint_gate, test_a_step_with_a_pending_verdict_is_not_cached),
    "skip the scrub": (
        lambda patch: patch.setattr(Scrubber, "scrub", lambda *_: None),
        lambda policy: test_no_byte_is_left_after_finish_abort_eviction_or_flush(
            policy, 1, False, torch.bfloat16
        ),
    ),
    "accept any ticket": (accept_any_ticket, test_a_forged_ticket_is_refused),
    "free whatever a node names": (
        free_whatever_a_node_names,
        lambda policy: test_evicting_a_stale_node_leaves_the_pages_new_holder_alone(policy, 1),
    ),
}


@pytest.mark.parametrize("name", SABOTAGES)
def test_sabotage_turns_its_test_red(policy, monkeypatch, name):
    sabotage, test = SABOTAGES[name]
    test(policy)
    sabotage(monkeypatch)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test(policy)
