"""The window kernel gives exactly what its reference gives, and checks can share one report."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvguard_kernels import reference
from kvguard_kernels.gate import gate
from kvguard_kernels.report import REPORT_WORDS
from kvguard_kernels.tags import Kind, decode_fault
from kvguard_kernels.testing.steps import FOREIGN_PAGE, FREE_PAGE, window_step
from kvguard_kernels.windows import check_windows


def checked(device, step):
    """Run the gate, then kernel and reference on copies. Return the step as both leave it, and its faults."""
    step = step.copy()
    reference.gate(*step.for_gate())
    ours = step.copy(device)
    report, expected = check_windows(*ours.for_windows()).cpu(), reference.check_windows(*step.for_windows())
    assert torch.equal(report[:, :, 0].amax(1), expected[:, 0, 0]) and not report[:, :, 1:].any()
    assert torch.equal(ours.window_tags.cpu(), step.window_tags)
    assert torch.equal(ours.mapping.cpu(), step.mapping)
    return step, expected[:, 0, 0].tolist()


@st.composite
def steps(draw):
    lengths = draw(st.lists(st.integers(1, 70) | st.just(700), min_size=1, max_size=2))
    starts = draw(st.none() | st.tuples(*(st.integers(0, length - 1) for length in lengths)))
    return window_step(
        draw(st.sampled_from([1, 3, 16])), draw(st.sampled_from([1, 7, 32, 600])), lengths, starts
    )


@given(step=steps())
def test_a_sound_step_passes_and_its_new_window_pages_get_their_full_pages_tags(device, step):
    after, faults = checked(device, step)
    assert not any(faults) and torch.equal(after.mapping, step.mapping)
    slots = step.mapping.nonzero()[:, 0]
    tags = after.window_tags[step.mapping[slots] // step.page_size]
    assert tags.all() and torch.equal(tags, after.tags[slots // step.page_size])


@given(step=steps(), rng=st.randoms(use_true_random=True), count=st.integers(1, 3))
def test_the_kernel_equals_its_reference_on_damaged_steps(device, step, rng, count):
    size, slots = step.page_size, step.mapping.nonzero()[:, 0].tolist()
    # Pages that this step tags are left out: which of two takers wins is not defined.
    tagged = step.window_tags[:, 0].nonzero()[:, 0].tolist()
    for _ in range(count):
        slot, damage = rng.choice(slots), rng.choice(["mapping", "mapping", "tag", "row"])
        if damage == "mapping":
            outside = [-1, -size, 0, 2**40, len(step.window_tags) * size]
            inside = [rng.choice(tagged) * size + slot % size, int(step.mapping[slot]) + (size > 1)]
            step.mapping[slot] = rng.choice(rng.choice([outside, inside]))
        elif damage == "tag":
            step.window_tags[rng.choice(tagged), rng.randrange(2)] ^= 1 << rng.choice([0, 24, 32, 53])
        else:
            step.req_to_token[step.req_to_token == slot] = rng.choice([-1, 2**31 - 1])
    checked(device, step)


def test_a_page_is_checked_from_its_first_slot_although_that_has_left_the_window(device):
    step = window_step(page_size=64, window=127, lengths=[300])
    slot = int(step.req_to_token[1, 128])
    step.mapping[slot] = FOREIGN_PAGE * 64
    after, (fault,) = checked(device, step)
    assert decode_fault(fault)[:2] == (Kind.WINDOW, slot // 64)
    assert not after.mapping[slot : slot + 64].any()


@pytest.mark.parametrize(("query", "found"), [(18, True), (19, False), (40, False)])
def test_a_speculative_step_is_checked_from_the_window_of_its_first_query(device, query, found):
    for check, where in ((check_windows, device), (reference.check_windows, "cpu")):
        step = window_step(page_size=1, window=30, lengths=[30], starts=[24])
        reference.gate(*step.for_gate())
        step.mapping[step.req_to_token[1, 10]], step.window = FOREIGN_PAGE, 8
        report = check(*step.copy(where).for_windows(), queries=torch.tensor([query], device=where))
        assert bool(report[:, :, 0].any()) == found


def test_a_new_page_cannot_be_mapped_to_two_free_ones(device):
    step = window_step(page_size=4, window=8, lengths=[8], starts=[4])
    slot = int(step.req_to_token[1, 6])
    step.mapping[slot] = FREE_PAGE * 4 + 2
    after, (fault,) = checked(device, step)
    assert decode_fault(fault) == (Kind.WINDOW, slot // 4, 6)
    assert after.mapping[slot] == 0 and not after.window_tags[FREE_PAGE].any()


def test_of_two_that_are_handed_one_window_page_exactly_one_gets_it(device):
    step = window_step(page_size=4, window=8, lengths=[9, 9])
    step.mapping[step.out_cache_loc[1]] = step.mapping[step.out_cache_loc[0]]
    step = step.copy(device)
    gate(*step.for_gate())
    failed = check_windows(*step.for_windows())[:, :, 0].any(1)
    assert failed.sum() == 1 and torch.equal(step.mapping[step.out_cache_loc] == 0, failed)


def test_padding_is_exempt_and_is_kept_in_page_0(device):
    step = window_step(page_size=4, window=8, lengths=[9, 9])
    step.rows[0], step.mapping[:] = 0, FOREIGN_PAGE * 4
    after, faults = checked(device, step)
    assert faults[0] == 0 and faults[1] != 0 and after.mapping[0] == 0


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "references"])
def test_the_gate_and_the_window_check_fill_one_report(device, kernels):
    step = window_step(page_size=4, window=8, lengths=[9, 14, 6]).copy(device)
    step.req_to_token[1, 2] = FOREIGN_PAGE * 4 + 2
    step.mapping[step.req_to_token[2, 11]] = FOREIGN_PAGE * 4 + 3
    report = torch.full((3, 5, REPORT_WORDS), -1, device=device)
    first, second, unused = report.split([3, 1, 1], 1)
    (gate if kernels else reference.gate)(*step.for_gate(), out=first)
    (check_windows if kernels else reference.check_windows)(*step.for_windows(), out=second)
    faults = report[:, :4, 0].amax(1).tolist()
    assert [fault and decode_fault(fault)[::2] for fault in faults] == [(Kind.OWNER, 2), (Kind.WINDOW, 11), 0]
    assert report[:, :4, 0].min() == 0 and not report[:, :4, 1].any() and (unused == -1).all()
    assert report[:, :4, 2].tolist() == [[3, 0, 0, 0], [4, 0, 0, 0], [2, 0, 0, 0]]


@pytest.mark.parametrize(
    "out",
    [
        torch.zeros((2, 1, 3), dtype=torch.int64),
        torch.zeros((1, 0, 3), dtype=torch.int64),
        torch.zeros((1, 1, 3), dtype=torch.int32),
        torch.zeros((1, 4, 3), dtype=torch.int64)[:, ::2],
    ],
    ids=["batch", "no splits", "dtype", "strides"],
)
def test_a_report_that_does_not_fit_is_refused(out):
    with pytest.raises(ValueError, match=r"^out "):
        gate(*window_step(1, 4, [3]).for_gate(), out=out)


def test_lists_of_int32_are_checked_and_redirected_like_those_of_int64(device):
    step = window_step(page_size=4, window=8, lengths=[9, 6]).copy(device)
    step.rows, step.seq_lens, step.out_cache_loc = (
        step.rows.int(),
        step.seq_lens.int(),
        step.out_cache_loc.int(),
    )
    step.out_cache_loc[1] = FOREIGN_PAGE * 4 + 1
    assert gate(*step.for_gate())[:, :, 0].any(1).tolist() == [False, True]
    assert (step.out_cache_loc == 0).tolist() == [False, True]
