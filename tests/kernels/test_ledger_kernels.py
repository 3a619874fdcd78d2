"""The gate, untag and scrub kernels give exactly what their torch references give."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvguard_kernels import reference
from kvguard_kernels.gate import gate
from kvguard_kernels.scrub import layout_of, scrub
from kvguard_kernels.tags import POSITION_BITS, PUBLIC, Kind, decode_fault, seal
from kvguard_kernels.untag import ANY_SERIAL, untag


def sound_step(rng, page_size, lengths, decode):
    """Return the gate's arguments, and the pages that are in use, for a step without a fault."""
    pages = list(range(1, sum(-(-length // page_size) for length in lengths) + 1))
    rng.shuffle(pages)
    tags = torch.zeros((len(pages) + 3, 2), dtype=torch.int64)
    claims = torch.zeros((len(lengths) + 1, 5), dtype=torch.int64)
    table = torch.zeros((len(lengths) + 1, max(lengths) + 3), dtype=torch.int32)
    spans, loc = [], []
    for row, length in enumerate(lengths, 1):
        start = length - 1 if decode else rng.randrange(length)
        adopted = rng.randint(0, start // page_size) * page_size
        public = rng.randint(0, adopted // page_size) * page_size
        owner, serial, total = rng.choice([-(2**63), 2**53 + 1, 2**53]), 2**38 + row, 0
        for first in range(0, length, page_size):
            page = pages.pop()
            slots = page * page_size + torch.arange(min(page_size, length - first))
            table[row, first : first + page_size][: len(slots)] = slots
            if first < start:
                stamp = (rng.randrange(1, 2**30) if first < adopted else serial) << POSITION_BITS
                tags[page] = torch.tensor([PUBLIC if first < public else owner, stamp | first // page_size])
                total += seal(stamp >> POSITION_BITS, first, first + page_size) * (first < adopted)
        claims[row] = torch.tensor([owner, serial, public, adopted, (total + 2**63) % 2**64 - 2**63])
        spans.append((start, len(loc)))
        loc += table[row, start:length].tolist()
    rows = torch.arange(1, len(lengths) + 1)
    return [
        tags,
        claims,
        table,
        rows,
        torch.tensor(lengths),
        torch.tensor(loc),
        None if decode else torch.tensor(spans),
    ]


def both(device, arguments, page_size):
    """Run kernel and reference on copies. Return each one's changed tensors and summed report."""
    results = []
    for function, where in ((gate, device), (reference.gate, "cpu")):
        copies = [None if a is None else a.to(where, copy=True) for a in arguments]
        report = function(*copies, page_size).cpu()
        changed = [copies[at].cpu() for at in (0, 2, 5)]
        results.append([*changed, report[:, :, 0].amax(1), *report[:, :, 1:].sum(1).unbind(1)])
    return results


steps = st.tuples(
    st.randoms(use_true_random=True),
    st.sampled_from([1, 3, 16]),
    st.lists(st.integers(1, 70) | st.sampled_from([513, 1100]), min_size=1, max_size=3),
    st.booleans(),
)


@given(step=steps)
def test_a_sound_step_passes_and_its_new_pages_are_tagged(device, step):
    arguments = sound_step(*step)
    ours, expected = both(device, arguments, step[1])
    assert all(map(torch.equal, ours, expected))
    tags, table, loc, faults, seals, pages = ours
    assert not faults.any() and not seals.any()
    assert torch.equal(table, arguments[2]) and torch.equal(loc, arguments[5])
    assert tags[:, 0].count_nonzero() == tags[:, 1].count_nonzero() == pages.sum()


@given(step=steps, damages=st.lists(st.sampled_from(["row", "loc", "both", "tag"]), min_size=1, max_size=3))
def test_the_gate_equals_its_reference_on_damaged_steps(device, step, damages):
    rng, page_size, lengths, decode = step
    tags, _, table, _, _, loc, spans = arguments = sound_step(*step)
    # Pages that this step tags are left out: who sees whose tag first is not defined.
    tagged = tags[:, 0].nonzero()[:, 0].tolist()
    slots = [
        -1,
        0,
        2**31 - 1,
        len(tags) * page_size,
        *(p * page_size + rng.randrange(page_size) for p in tagged),
    ]
    for damage in damages:
        at, slot = rng.randrange(len(lengths)), rng.choice(slots)
        if damage == "tag" and tagged:
            tags[rng.choice(tagged), rng.randrange(2)] ^= 1 << rng.choice([0, 5, 24, 32, 53])
        if damage == "row":
            table[at + 1, rng.randrange(lengths[at])] = slot
        if damage in ("loc", "both"):
            start, offset = (lengths[at] - 1, at) if decode else spans[at].tolist()
            position = rng.randrange(start, lengths[at])
            loc[offset + position - start] = slot
            if damage == "both":
                table[at + 1, position] = slot
    assert all(map(torch.equal, *both(device, arguments, page_size)))


@pytest.mark.parametrize("page_size", [1, 16])
def test_of_two_that_are_handed_one_page_exactly_one_gets_it(device, page_size):
    arguments = sound_step(random.Random(0), page_size, [page_size * 2 + 1] * 2, decode=True)
    _, _, table, _, _, loc, _ = arguments
    loc[1] = table[2, page_size * 2] = int(loc[0])
    for _, _, redirected, faults, *_ in both(device, arguments, page_size):
        loser = int(faults.argmax())
        assert decode_fault(int(faults[loser])) == (Kind.IN_USE, int(loc[0]) // page_size, page_size * 2)
        assert (faults[1 - loser], redirected[loser], redirected[1 - loser]) == (0, 0, loc[0])


def test_padding_is_exempt_by_row_and_not_by_slot(device):
    arguments = sound_step(random.Random(0), 1, [1, 1], decode=True)
    arguments[3][0] = 0
    arguments[2][:], arguments[5][:] = 0, 0
    for *_, faults, _, _ in both(device, arguments, 1):
        assert faults[0] == 0 and decode_fault(int(faults[1]))[0] is Kind.RANGE


@given(
    pages=st.lists(st.integers(-2, 12), min_size=1, max_size=9),
    serial=st.sampled_from([ANY_SERIAL, 1, 2**35]),
)
def test_untag_equals_its_reference(device, pages, serial):
    serials = [0, 1, 1, 2**35, 0, 2**35, 1, 7, 0, 1]
    results = []
    for function, where in ((untag, device), (reference.untag, "cpu")):
        tags = torch.tensor([[-5 * bool(s), s << POSITION_BITS] for s in serials], device=where)
        stray = torch.zeros(1, dtype=torch.int64, device=where)
        freed = function(tags, torch.tensor(pages, device=where), serial, stray)
        results.append((tags.tolist(), sorted(freed.tolist()), int(stray)))
    assert results[0] == results[1]
    own = {p for p in pages if 0 < p < len(serials) and serials[p] and serial in (ANY_SERIAL, serials[p])}
    assert [page for page in results[0][1] if page > 0] == sorted(own)
    assert bool(results[0][2]) == (len(own) < len(pages))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shapes", [[(1, 2, 64)] * 4, [(16, 1, 576)] * 2, [(3, 2, 24), (3, 2, 16)]], ids=str)
def test_scrub_zeroes_those_pages_in_every_buffer_and_no_other_byte(device, dtype, shapes):
    pages = torch.tensor([3, -1, 11, 0, 3, 12, 10**9, 5, 6, 7], device=device)
    # The last page of each is a guard zone beyond the pool.
    ours, expected = (
        [
            torch.full((13, *shape, dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)
            for shape in shapes
        ]
        for _ in range(2)
    )
    scrub(layout_of(ours), pages, 12)
    reference.scrub(expected, pages, 12)
    for buffer in (*ours, *expected):
        data = buffer.view(torch.uint8).flatten(1).cpu()
        assert (
            data == torch.tensor([255 * (p not in (0, 3, 5, 6, 7, 11)) for p in range(13)])[:, None]
        ).all()


def test_a_buffer_that_would_be_copied_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        layout_of([torch.zeros(4, 8)[:, ::2]])
