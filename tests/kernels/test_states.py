"""The state kernel equals its reference, and fails exactly the requests with a wrong slot."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvguard_kernels import reference
from kvguard_kernels.states import RUNNING, SAVING, STATE_FAULT, TAKEN, Admissions, Verification, check_states
from kvguard_kernels.tags import POSITION_BITS, PUBLIC

FOREIGN = 1


def sound_step(phases, seed=0):
    """Each request is "running", "fresh" (admitted with nothing) or "resumed" (admitted at a checkpoint)."""
    count = len(phases)
    free = random.Random(seed).sample(range(2, 2 + 4 * count), 4 * count)
    tags, claims = (
        torch.zeros((2 + 4 * count, 2), dtype=torch.int64),
        torch.zeros((count + 1, 5), dtype=torch.int64),
    )
    tags[FOREIGN] = torch.tensor([99, 99 << POSITION_BITS])
    table, rows = torch.zeros(count + 1, dtype=torch.int32), torch.arange(count, 0, -1)
    lists = {name: [] for name in ("saving", *Admissions._fields)}
    for place, (row, phase) in enumerate(zip(rows.tolist(), phases, strict=True)):
        owner, serial = -(row << 40) + 7, 2**33 + row
        running, *saving, checkpoint = (free.pop() for _ in range(4))
        claims[row, :2], table[row] = torch.tensor([owner, serial]), running
        lists["saving"].append(saving[place % 2])
        if phase == "running":
            tags[running] = torch.tensor([owner, serial << POSITION_BITS | RUNNING])
            tags[saving] = torch.tensor([owner, serial << POSITION_BITS | SAVING])
            continue
        tags[[running, *saving], 1] = TAKEN
        stamp = 0 if phase == "fresh" else row << POSITION_BITS | 64
        lists["requests"].append((place, stamp))
        lists["slots"].append((running, *saving))
        if phase == "fresh":
            lists["cleared"].append(running)
        else:
            tags[checkpoint] = torch.tensor([owner, stamp])
            lists["sources"].append(checkpoint)
            lists["targets"].append(running)
    tensors = {name: torch.tensor(values) if values else None for name, values in lists.items()}
    return SimpleNamespace(tags=tags, claims=claims, table=table, rows=rows, **tensors)


def checked(device, step):
    """Run kernel and reference on copies. Return the step as both leave it, and the places that failed."""
    results = []
    for function, where in ((check_states, device), (reference.check_states, "cpu")):
        copy = {name: None if t is None else t.to(where, copy=True) for name, t in vars(step).items()}
        admissions = None if step.requests is None else Admissions(*map(copy.get, Admissions._fields))
        arguments = map(copy.get, ("tags", "claims", "table", "rows", "saving"))
        whole = torch.full((len(step.rows), 3, 3), -1, device=where)
        verification = Verification(*map(copy.get, Verification._fields))
        function(*arguments, admissions, whole[:, 1:2], verification)
        results.append(
            {name: t.tolist() for name, t in copy.items() if t is not None} | {"report": whole.tolist()}
        )
    assert results[0] == results[1]
    after = SimpleNamespace(**results[0])
    assert all(splits[1] in ([0, 0, 0], [STATE_FAULT, 0, 0]) for splits in after.report)
    return after, [place for place, splits in enumerate(after.report) if splits[1][0]]


PHASES = ["running", "fresh", "resumed"]


@pytest.mark.parametrize(
    "phases", [["running"], ["fresh"], ["resumed"], PHASES * 45], ids=lambda p: str(p[:4])
)
def test_a_sound_step_passes_and_binds_its_new_slots(device, phases):
    step = sound_step(phases)
    after, failed = checked(device, step)
    assert not failed and all(stamp != TAKEN for _, stamp in after.tags)
    for name in ("table", "saving", "cleared", "sources", "targets"):
        assert getattr(step, name) is None or getattr(after, name) == getattr(step, name).tolist()


@pytest.mark.parametrize("value", [FOREIGN, 0, -2, 2**31 - 1])
@pytest.mark.parametrize(
    ("name", "entry", "place"),
    [
        ("table", 3, 0),
        ("table", 2, 1),
        ("saving", 0, 0),
        ("cleared", 0, 1),
        ("sources", 0, 2),
        ("targets", 0, 2),
    ],
)
def test_a_wrong_slot_fails_its_request_alone_and_is_pointed_at_slot_0(device, name, entry, place, value):
    step = sound_step(PHASES)
    getattr(step, name)[entry] = value
    after, failed = checked(device, step)
    assert failed == [place] and getattr(after, name)[entry] == 0
    assert after.tags[FOREIGN] == step.tags[FOREIGN].tolist()


def speculative_step(count):
    """The table of draft rows has two places more than the batch, and the last request saves to one slot."""
    step = sound_step(["running"] * count)
    step.row_to_saving = torch.zeros((count + 1, 2), dtype=torch.int64)
    for row in step.rows.tolist():
        (step.row_to_saving[row],) = torch.where(
            step.tags[:, 1] == step.claims[row, 1] << POSITION_BITS | SAVING
        )
    step.row_to_saving[1, 1] = -1
    step.saving, step.draft_rows = None, torch.arange(count + 2, dtype=torch.int32)
    return step


@pytest.mark.parametrize("count", [3, 127])
@pytest.mark.parametrize("value", [FOREIGN, 0, -2, 2**31 - 1])
def test_a_speculative_step_saves_to_its_own_slots_and_writes_its_own_draft_states(device, count, value):
    sound, step = speculative_step(count), speculative_step(count)
    assert checked(device, sound)[1] == []
    step.row_to_saving[step.rows[0], 1] = step.draft_rows[2] = step.draft_rows[-1] = value
    after, failed = checked(device, step)
    sound.row_to_saving[step.rows[0], 1] = 0
    assert failed == [0, 2]
    assert (after.row_to_saving, after.draft_rows) == (
        sound.row_to_saving.tolist(),
        sound.draft_rows.tolist(),
    )


def test_a_request_that_is_neither_cleared_nor_copied_to_fails(device):
    step = sound_step(PHASES)
    step.cleared = step.sources = step.targets = None
    assert checked(device, step)[1] == [1, 2]


def test_where_nobody_is_admitted_nothing_is_cleared_or_copied(device):
    step = sound_step(["running"])
    step.requests = step.slots = torch.zeros((0, 2), dtype=torch.int64)
    step.cleared, step.sources, step.targets = (torch.tensor([s]) for s in (FOREIGN, FOREIGN, step.table[1]))
    after, failed = checked(device, step)
    assert (failed, after.cleared, after.sources, after.targets) == ([], [0], [0], [0])


def test_a_slot_that_is_in_use_is_not_bound(device):
    step = sound_step(["fresh"])
    step.slots[0, 0] = step.table[1] = step.cleared[0] = FOREIGN
    after, failed = checked(device, step)
    assert failed == [0] and after.cleared == [0] and after.tags[FOREIGN] == step.tags[FOREIGN].tolist()


def test_padding_and_requests_that_save_nothing_pass(device):
    step = sound_step(["running"] * 2)
    step.rows[0], step.saving[1] = 0, -1
    assert checked(device, step)[1] == []
    step.saving = step.saving[:1]
    assert checked(device, step)[1] == []
    step.saving = None
    assert checked(device, step)[1] == []


@pytest.mark.parametrize("public_len", [0, 32, 64])
@pytest.mark.parametrize("is_public", [False, True])
def test_a_checkpoint_is_the_public_owners_exactly_within_the_public_length(device, public_len, is_public):
    step = sound_step(["resumed"])
    step.claims[1, 2] = public_len
    if is_public:
        step.tags[step.sources[0], 0] = PUBLIC
    assert checked(device, step)[1] == ([] if is_public == (public_len == 64) else [0])


@given(
    phases=st.lists(st.sampled_from(PHASES), min_size=1, max_size=5),
    rng=st.randoms(use_true_random=True),
    count=st.integers(1, 4),
    narrow=st.booleans(),
)
def test_the_kernel_equals_its_reference_on_damaged_steps(device, phases, rng, count, narrow):
    step = sound_step(phases)
    names = [
        name for name in ("table", "saving", "cleared", "sources", "targets") if vars(step)[name] is not None
    ]
    for name in rng.choices([*names, "tags"], k=count):
        values = getattr(step, name)
        if name == "tags":
            values[rng.randrange(1, len(values)), rng.randrange(2)] ^= 1 << rng.choice([0, 24, 53])
        else:
            values[rng.randrange(len(values))] = rng.randrange(-2, len(step.tags) + 1)
    if narrow:
        vars(step).update({name: getattr(step, name).int() for name in (*names, "rows")})
    checked(device, step)
