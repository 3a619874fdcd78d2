"""A slot that fails the check is never loaded, and flags its request and no other."""

import dataclasses

import pytest
import torch

from kvguard_kernels import Splits, decode_attention
from kvguard_kernels.tags import POSITION_BITS, PUBLIC, Kind, decode_fault
from kvguard_kernels.testing.batches import Layer, random_batch

# The interpreter reports each NaN, and these tests plant them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PAGE = 4
LAYER = Layer(2, 1, 64, 64, page_size=PAGE)
VICTIM, ROW, POSITION = 0, 1, 37

both_modes = pytest.mark.parametrize("new", [None, [3, 2]], ids=["decode", "extend"])


def attend(batch):
    """Run with scratch that is full of NaN, as if another request had left it."""
    layer = batch.layer
    splits = Splits.even(2, len(batch.kv.rows), layer.heads, layer.value_size, batch.q.device)
    splits.values.fill_(float("nan"))
    splits.weights.fill_(float("nan"))
    return batch.attend(splits)


def point_at(choose):
    def corrupt(batch):
        batch.slots(VICTIM)[POSITION] = choose(batch)

    return corrupt


def retag(word, change):
    def corrupt(batch):
        batch.kv.guard.tags[int(batch.slots(VICTIM)[POSITION]) // PAGE, word] ^= change

    return corrupt


def free_slot(batch):
    return (int((batch.kv.guard.tags[1:, 0] == 0).nonzero()[0]) + 1) * PAGE + POSITION % PAGE


# A changed tag fails all four tokens of its page, and the flag keeps the last.
FAULTS = {
    "another-owner": (point_at(lambda batch: batch.slots(1)[POSITION]), Kind.OWNER, POSITION),
    "free-page": (point_at(free_slot), Kind.OWNER, POSITION),
    "padding-page": (point_at(lambda batch: POSITION % PAGE), Kind.RANGE, POSITION),
    "negative": (point_at(lambda batch: -1), Kind.RANGE, POSITION),
    "just-past-the-pool": (point_at(lambda batch: len(batch.kv.k) + POSITION % PAGE), Kind.RANGE, POSITION),
    "right-in-32-bits": (point_at(lambda batch: batch.slots(VICTIM)[POSITION] + 2**32), Kind.RANGE, POSITION),
    "own-other-page": (point_at(lambda batch: batch.slots(VICTIM)[POSITION - PAGE]), Kind.POSITION, POSITION),
    "own-other-offset": (point_at(lambda batch: batch.slots(VICTIM)[POSITION + 1]), Kind.POSITION, POSITION),
    "owner-top-bit": (retag(0, -(2**63)), Kind.OWNER, 39),
    "reallocated": (retag(1, 2 << POSITION_BITS), Kind.SERIAL, 39),
}


@both_modes
@pytest.mark.parametrize(("corrupt", "kind", "position"), FAULTS.values(), ids=FAULTS)
def test_bad_slot_is_flagged_and_never_loaded(device, new, corrupt, kind, position):
    batch = random_batch(LAYER, [45, 40], new, device)
    clean = attend(batch)
    assert not batch.kv.guard.flags.any()
    corrupt(batch)
    result = attend(batch)

    padding, victim, bystander = batch.kv.guard.flags.tolist()
    slot = int(batch.slots(VICTIM)[POSITION])
    in_pool = 0 <= slot < len(batch.kv.k)
    assert decode_fault(victim) == (kind, slot // PAGE if in_pool else None, position)
    assert padding == bystander == 0
    assert torch.equal(result[batch.tokens(1)], clean[batch.tokens(1)])

    own = batch.tokens(VICTIM)
    if in_pool:
        batch.kv.k[slot] = batch.kv.v[slot] = float("nan")
    assert result[own].isfinite().all()
    assert torch.equal(attend(batch)[own], result[own])


@both_modes
@pytest.mark.parametrize("entry", [0, -1])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 1, 576, 512, fp8=True),
        Layer(3, 1, 64, 64, torch.float16, page_size=3, window=37, logit_cap=2.0),
    ],
    ids=["mla-fp8", "window"],
)
def test_both_ends_of_a_list_are_checked(device, new, entry, layer):
    batch = random_batch(layer, [50, 50], new, device)
    stolen = batch.slots(VICTIM)[entry] = int(batch.slots(1)[entry])
    batch.kv.k.view(torch.uint8)[stolen] = batch.kv.v.view(torch.uint8)[stolen] = 0xFF
    result = attend(batch)
    position = 49 if entry else 50 - len(batch.slots(VICTIM))
    assert decode_fault(int(batch.kv.guard.flags[ROW])) == (Kind.OWNER, stolen // layer.page_size, position)
    assert result[batch.tokens(VICTIM)].isfinite().all()
    assert result[batch.tokens(1)].isnan().all(), "the slot's owner does load it"


@pytest.mark.parametrize("new", [None, [1]], ids=["decode", "extend"])
def test_check_reaches_past_its_first_block(device, new):
    batch = random_batch(LAYER, [1100], new, device)
    batch.slots(VICTIM)[1090] = 0
    batch.attend(Splits.even(1, 1, 2, 64, batch.q.device))
    assert decode_fault(int(batch.kv.guard.flags[ROW])) == (Kind.RANGE, 0, 1090)


@both_modes
def test_public_and_adopted_pages_pass_only_within_the_claim(device, new):
    batch = random_batch(LAYER, [20, 3], new, device)
    guard, pages = batch.kv.guard, batch.slots(VICTIM)[::PAGE] // PAGE
    clean = attend(batch)
    guard.tags[pages[:2], 0] = PUBLIC
    guard.tags[pages[:3], 1] += 50 << POSITION_BITS
    for public, adopted, expected in [(8, 12, None), (4, 12, Kind.OWNER), (8, 8, Kind.SERIAL)]:
        guard.claims[ROW, 2], guard.claims[ROW, 3], guard.flags[ROW] = public, adopted, 0
        result, flag = attend(batch), int(guard.flags[ROW])
        assert (decode_fault(flag)[0] if flag else None) == expected
        assert torch.equal(result, clean) == (expected is None)


@both_modes
def test_padding_is_exempt_by_row_and_reads_nothing(device, new):
    batch = random_batch(LAYER, [1, 1], new, device)
    batch.kv.indices.zero_()
    batch.kv.k.fill_(float("nan"))
    batch.kv.rows[1] = 0
    assert attend(batch).isfinite().all()
    assert [flag != 0 for flag in batch.kv.guard.flags.tolist()] == [False, True, False]


@both_modes
@pytest.mark.parametrize(
    ("name", "index", "value", "flagged"),
    [
        ("indptr", 2, 10**6, 2),
        ("indptr", 2, 0, 2),
        ("indptr", 0, -8, 1),
        ("ends", 0, 3, 1),
        ("ends", 0, 9 + PAGE, 1),
        ("ends", 0, 2**27 + 9, 1),
        ("ends", 0, 2**32 + 9, 1),
        ("rows", 0, 3, 0),
        ("rows", 0, -1, 0),
    ],
)
def test_corrupt_metadata_is_flagged(device, new, name, index, value, flagged):
    batch = random_batch(LAYER, [9, 6], new, device)
    getattr(batch.kv, name)[index] = value
    assert attend(batch).isfinite().all()
    assert (batch.kv.guard.flags > 0).nonzero().flatten().tolist() == [flagged]


def test_tags_beyond_the_pool_vouch_for_nothing(device):
    batch = random_batch(LAYER, [40], device=device)
    last = int(batch.kv.indices.max()) // PAGE * PAGE
    attend(
        dataclasses.replace(batch, kv=dataclasses.replace(batch.kv, k=batch.kv.k[:last], v=batch.kv.v[:last]))
    )
    assert decode_fault(int(batch.kv.guard.flags[ROW]))[0] == Kind.RANGE


@both_modes
def test_flags_are_never_lowered(device, new):
    batch = random_batch(LAYER, [9, 6], new, device)
    batch.kv.guard.flags.fill_(2**60)
    batch.slots(VICTIM)[0] = 0
    attend(batch)
    assert batch.kv.guard.flags.tolist() == [2**60] * 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_replayed_graph_sees_each_new_fault():
    batch = random_batch(LAYER, [4096] * 16, device="cuda")
    splits, flags = Splits.even(8, 16, 2, 64, batch.q.device), batch.kv.guard.flags
    options = {"splits": splits, "dependent_launch": torch.cuda.get_device_capability() >= (9, 0)}
    clean = decode_attention(batch.q, batch.kv, scale=LAYER.scale, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = decode_attention(batch.q, batch.kv, scale=LAYER.scale, **options)
    for step in range(64):
        victim, position = step % 16, step * 61
        kept = int(batch.slots(victim)[position])
        batch.slots(victim)[position] = batch.slots((victim + 1) % 16)[position]
        flags.zero_()
        graph.replay()
        others = torch.arange(16, device="cuda") != victim
        assert flags.nonzero().flatten().tolist() == [victim + 1]
        assert torch.equal(result[others], clean[others])
        batch.slots(victim)[position] = kept
