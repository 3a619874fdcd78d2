"""Intact bytes (G14), on SGLang's real cache. tests/kernels/test_checksum.py flips every bit of a page."""

import json

import pytest
import torch

from kvguard import Policy, PolicyError
from kvguard.testing.census import census
from kvguard.testing.oracle import OracleHarness
from kvguard.testing.properties import check_pages

PROMPT = list(range(1, 18))


def with_guard(policy, settings):
    return Policy.from_bytes(policy.path.read_bytes() + f"[guard]\n{settings}\n".encode(), policy.path)


@pytest.fixture
def checking(policy):
    return with_guard(policy, "check_bytes = true")


def step(harness, req, slots):
    """Run a step and process its result, as the scheduler does."""
    harness.gate(req, slots)
    harness.forward(req, slots)
    harness.runtime.settle_result(harness.guard.last_step)


def ask(harness, namespace, prompt):
    req = harness.request(namespace, prompt)
    step(harness, req, harness.prefill(req))
    harness.finish(req)
    harness.between_steps()
    return req


def flip(harness, namespace, prompt, position):
    """Flip the bit that the oracle reads, in a cached token's KV. Return its page."""
    req = harness.request(namespace, [*prompt, 0])
    req.init_next_round_input(harness.cache)
    slot = int(harness.cache.prefix_device_indices(req)[position])
    harness.buffers[0][slot].view(torch.uint8).flatten()[0] ^= 1
    return slot // harness.page_size


def test_without_the_check_a_flipped_bit_is_served(policy):
    harness, acme = OracleHarness(policy), policy.namespace("acme")
    ask(harness, acme, PROMPT)
    flip(harness, acme, PROMPT, 5)
    reader = ask(harness, acme, PROMPT)
    assert (reader.read_wrong, reader.kvguard.incident) == (True, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("page_size", "mla"), [(1, False), (4, True)])
def test_a_changed_page_ends_its_reader_and_is_a_miss_afterwards(checking, page_size, mla, dtype):
    harness, acme = (
        OracleHarness(checking, page_size=page_size, mla=mla, dtype=dtype),
        checking.namespace("acme"),
    )
    ask(harness, acme, PROMPT[:4])
    ask(harness, acme, PROMPT[:12])
    assert [ask(harness, acme, PROMPT).cached_tokens for _ in range(2)] == [12, 16]
    flip(harness, acme, PROMPT, 4)
    page = flip(harness, acme, PROMPT, 12)

    reader = ask(harness, acme, [*PROMPT, 50, 51, 52, 53])
    assert reader.read_wrong
    event = json.loads(checking.event_log.read_text().splitlines()[-1])
    assert (
        event.items()
        >= {"id": reader.kvguard.incident, "kind": "bytes", "page": page, "position": 12}.items()
    )
    retry = ask(harness, acme, [*PROMPT, 50, 51, 52, 53])
    assert (retry.cached_tokens, retry.read_wrong, retry.kvguard.incident) == (4, False, None)
    assert census(harness.cache).items() >= {"twice": 0, "lost": 0, "residue": 0}.items()


def test_a_changed_page_that_replaces_a_requests_duplicate_is_caught(checking):
    """A prompt's last token is always computed again, and then gives way to the cached one."""
    harness, acme = OracleHarness(checking), checking.namespace("acme")
    ask(harness, acme, PROMPT)
    flip(harness, acme, PROMPT, len(PROMPT) - 1)
    reader = harness.request(acme, PROMPT)
    step(harness, reader, harness.prefill(reader))
    harness.checkpoint(reader)
    assert (reader.read_wrong, reader.kvguard.incident) == (False, None)
    step(harness, reader, harness.decode(reader, 7))
    assert reader.read_wrong and reader.kvguard.incident is not None


@pytest.mark.parametrize(("position", "public_again"), [(3, True), (12, False)])
def test_a_public_prefix_is_computed_again_only_if_its_own_bytes_changed(checking, position, public_again):
    harness, (acme, globex) = (
        OracleHarness(checking, public=[PROMPT[:8]]),
        map(checking.namespace, ("acme", "globex")),
    )
    ask(harness, acme, PROMPT)
    version = harness.cache.pins.version
    flip(harness, acme, PROMPT, position)
    assert ask(harness, acme, PROMPT).kvguard.incident is not None
    assert (harness.cache.pins.version != version) == public_again
    for namespace in (globex, acme):
        after = ask(harness, namespace, PROMPT)
        assert (after.cached_tokens, after.read_wrong, after.kvguard.incident) == (8, False, None)


def test_no_history_raises_a_false_alarm(checking):
    check_pages(checking, faults=False)


def test_the_check_needs_page_checks(policy):
    with pytest.raises(PolicyError, match="check_bytes needs check_pages = true"):
        with_guard(policy, "check_bytes = true\ncheck_pages = false")
