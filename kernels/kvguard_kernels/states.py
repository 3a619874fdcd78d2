"""The check of Mamba states. One slot holds a whole sequence's past, and is tagged like a page.

Where a page's stamp has its position, a slot's has its role: a request's running state, a slot into which it
saves checkpoints, or a checkpoint of that many tokens. An entry that fails is pointed at slot 0.

There are only a few words for each request, and each stage needs all results of the one before. So a single
program does all the work, with barriers between the stages.
"""

import contextlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvguard_kernels.launch import indices, indices_in_place, unspecialized
from kvguard_kernels.report import prepare_report
from kvguard_kernels.tags import CLAIM_WORDS, NO_PAGE, POSITION_BITS, PUBLIC, Kind

RUNNING = 0
SAVING = (1 << POSITION_BITS) - 1
TAKEN = 1 << 62
"""The stamp of a slot that is allocated, and that no admission has been bound to yet."""
STATE_FAULT = Kind.STATE.value << 32 | NO_PAGE

_REGISTERS = 168  # left to choose, the assembler spills to save a few
_BLOCK = tl.constexpr(128)
_PAIR_BLOCK = tl.constexpr(32)
_POSITION_MASK = tl.constexpr((1 << POSITION_BITS) - 1)
_PUBLIC = tl.constexpr(PUBLIC)
_RUNNING = tl.constexpr(RUNNING)
_SAVING = tl.constexpr(SAVING)
_TAKEN = tl.constexpr(TAKEN)
_STATE_FAULT = tl.constexpr(STATE_FAULT)
_CLAIM_WORDS = tl.constexpr(CLAIM_WORDS)
_POSITION_BITS = tl.constexpr(POSITION_BITS)


class Admissions(NamedTuple):
    """The requests of a batch that meet their first check, and how the forward will set up their states."""

    requests: torch.Tensor
    """[admitted, 2]: the place in the batch, and the stamp of the checkpoint that it starts from, or 0."""
    slots: torch.Tensor
    """[admitted, 1 or more]: the slot for the running state, then those for saving. -1 means none."""
    cleared: torch.Tensor | None = None
    """The slots that the forward zeroes first."""
    sources: torch.Tensor | None = None
    """The checkpoints that the forward first copies to `targets`."""
    targets: torch.Tensor | None = None


class Verification(NamedTuple):
    """The tables through which a speculative step finds where to write, once it is running."""

    row_to_saving: torch.Tensor | None
    """[rows, 1 or more], int64: each row's slots for saving. -1 means none."""
    draft_rows: torch.Tensor | None
    """int32: for each place in a batch, the row of draft states that it writes. That must be the place."""


@triton.jit
def _claim_of(
    claims_ptr: tl.tensor, rows_ptr: tl.tensor, request: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each request's row, its owner, and its stamp without a role. Idle lanes get row 0."""
    row = tl.load(rows_ptr + request, mask=live, other=0)
    claim_ptr = claims_ptr + row * _CLAIM_WORDS
    return row, tl.load(claim_ptr), tl.load(claim_ptr + 1) << _POSITION_BITS


@triton.jit
def _has_tag(
    tags_ptr: tl.tensor, slot: tl.tensor, owner: tl.tensor, stamp: tl.tensor, num_slots: tl.tensor
) -> tl.tensor:
    inside = (slot > 0) & (slot < num_slots)
    found_owner = tl.load(tags_ptr + slot * 2, mask=inside, other=0)
    found_stamp = tl.load(tags_ptr + slot * 2 + 1, mask=inside, other=0)
    return (found_stamp != 0) & (found_owner == owner) & (found_stamp == stamp)


@triton.jit
def _starts(
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    admitted_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    admission: tl.tensor,
    entry: tl.tensor,
    num_admitted: tl.tensor,
    num_entries: tl.tensor,
    num_slots: tl.tensor,
    COPY: tl.constexpr,
) -> tl.tensor:
    """Say, as [admissions, entries], whether that entry of a list gives that admission its right start."""
    admission, entry = admission[:, None], entry[None, :]
    admitted, listed = admission < num_admitted, entry < num_entries
    request = tl.load(admitted_ptr + admission * 2, mask=admitted, other=0)
    stamp = tl.load(admitted_ptr + admission * 2 + 1, mask=admitted, other=0)
    row, owner, _ = _claim_of(claims_ptr, rows_ptr, request, admitted)
    running = tl.load(table_ptr + row, mask=row != 0, other=0).to(tl.int64)
    right = (running != 0) & (running == tl.load(targets_ptr + entry, mask=listed, other=0))
    if COPY:
        source = tl.load(sources_ptr + entry, mask=listed, other=0)
        public_len = tl.load(claims_ptr + row * _CLAIM_WORDS + 2)
        owner = tl.where((stamp & _POSITION_MASK) <= public_len, _PUBLIC, owner)
        right &= _has_tag(tags_ptr, source, owner, stamp, num_slots)
    else:
        right &= stamp == 0
    return right.to(tl.int32)


@triton.jit
def _check_slots(
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    saving_ptr: tl.tensor,
    row_saving_ptr: tl.tensor,
    draft_rows_ptr: tl.tensor,
    report_ptr: tl.tensor,
    report_stride: tl.tensor,
    batch: tl.tensor,
    num_saving: tl.tensor,
    saving_each: tl.tensor,
    num_draft_rows: tl.tensor,
    num_slots: tl.tensor,
) -> None:
    # Graph padding writes draft states too, so the rows of places beyond the batch are also put right.
    for first in range(0, tl.maximum(batch, num_draft_rows), _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        live = request < batch
        row, owner, stamp = _claim_of(claims_ptr, rows_ptr, request, live)
        # Row 0 is graph padding.
        running = tl.load(table_ptr + row, mask=row != 0, other=0).to(tl.int64)
        saving = tl.load(saving_ptr + request, mask=(row != 0) & (request < num_saving), other=-1)
        bad_running = (row != 0) & ~_has_tag(tags_ptr, running, owner, stamp | _RUNNING, num_slots)
        bad_saving = (saving != -1) & ~_has_tag(tags_ptr, saving, owner, stamp | _SAVING, num_slots)
        tl.store(table_ptr + row, 0, mask=bad_running)
        tl.store(saving_ptr + request, 0, mask=bad_saving)
        for column in range(saving_each):
            entry_ptr = row_saving_ptr + row * saving_each + column
            slot = tl.load(entry_ptr, mask=row != 0, other=-1)
            bad_entry = (slot != -1) & ~_has_tag(tags_ptr, slot, owner, stamp | _SAVING, num_slots)
            tl.store(entry_ptr, 0, mask=bad_entry)
            bad_saving |= bad_entry
        listed = request < num_draft_rows
        misplaced = listed & (tl.load(draft_rows_ptr + request, mask=listed, other=0) != request)
        tl.store(draft_rows_ptr + request, request, mask=misplaced)
        split_ptr = report_ptr + request * report_stride
        tl.store(split_ptr, tl.where(bad_running | bad_saving | misplaced, _STATE_FAULT, 0), mask=live)
        tl.store(split_ptr + 1, 0, mask=live)
        tl.store(split_ptr + 2, 0, mask=live)


@unspecialized
def _states_kernel(
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    saving_ptr: tl.tensor,
    row_saving_ptr: tl.tensor,
    draft_rows_ptr: tl.tensor,
    report_ptr: tl.tensor,
    report_stride: tl.tensor,
    batch: tl.tensor,
    num_saving: tl.tensor,
    saving_each: tl.tensor,
    num_draft_rows: tl.tensor,
    num_slots: tl.tensor,
    admitted_ptr: tl.tensor = None,
    slots_ptr: tl.tensor = None,
    cleared_ptr: tl.tensor = None,
    sources_ptr: tl.tensor = None,
    targets_ptr: tl.tensor = None,
    num_admitted: tl.tensor = 0,
    slots_each: tl.tensor = 0,
    num_cleared: tl.tensor = 0,
    num_copied: tl.tensor = 0,
) -> None:
    if admitted_ptr is not None:
        # Bind the admitted requests' slots to them.
        for first in range(0, num_admitted * slots_each, _BLOCK):
            index = first + tl.arange(0, _BLOCK)
            live = index < num_admitted * slots_each
            place = tl.load(admitted_ptr + index // slots_each * 2, mask=live, other=0)
            row, owner, stamp = _claim_of(claims_ptr, rows_ptr, place, live)
            slot = tl.load(slots_ptr + index, mask=live, other=0)
            # The swap has no mask, so idle lanes try slot 0, which is never taken.
            slot = tl.where((row != 0) & (slot > 0) & (slot < num_slots), slot, 0)
            stamp |= tl.where(index % slots_each == 0, _RUNNING, _SAVING)
            found = tl.atomic_cas(tags_ptr + slot * 2 + 1, tl.full([_BLOCK], _TAKEN, tl.int64), stamp)
            tl.store(tags_ptr + slot * 2, owner, mask=found == _TAKEN)
        tl.debug_barrier()

    _check_slots(
        tags_ptr, claims_ptr, table_ptr, rows_ptr, saving_ptr, row_saving_ptr, draft_rows_ptr,
        report_ptr, report_stride, batch, num_saving, saving_each, num_draft_rows, num_slots,
    )  # fmt: skip

    if admitted_ptr is not None:
        # Fail each admission that no entry starts rightly.
        tl.debug_barrier()
        lane = tl.arange(0, _PAIR_BLOCK)
        for admission in range(0, num_admitted, _PAIR_BLOCK):
            started = tl.zeros([_PAIR_BLOCK, _PAIR_BLOCK], tl.int32)
            for entry in range(0, tl.maximum(num_cleared, num_copied), _PAIR_BLOCK):
                for COPY in tl.static_range(2):
                    started |= _starts(
                        tags_ptr, claims_ptr, table_ptr, rows_ptr, admitted_ptr,
                        sources_ptr, targets_ptr if COPY else cleared_ptr, admission + lane, entry + lane,
                        num_admitted, num_copied if COPY else num_cleared, num_slots, COPY,
                    )  # fmt: skip
            failed = (admission + lane < num_admitted) & (tl.max(started, 1) == 0)
            request = tl.load(admitted_ptr + (admission + lane) * 2, mask=failed, other=0)
            tl.store(report_ptr + request * report_stride, _STATE_FAULT, mask=failed)

        # Redirect each entry that starts no admission rightly.
        tl.debug_barrier()
        for COPY in tl.static_range(2):
            list_ptr = targets_ptr if COPY else cleared_ptr
            count = num_copied if COPY else num_cleared
            for entry in range(0, count, _PAIR_BLOCK):
                used = tl.zeros([_PAIR_BLOCK, _PAIR_BLOCK], tl.int32)
                for admission in range(0, num_admitted, _PAIR_BLOCK):
                    used |= _starts(
                        tags_ptr, claims_ptr, table_ptr, rows_ptr, admitted_ptr, sources_ptr, list_ptr,
                        admission + lane, entry + lane, num_admitted, count, num_slots, COPY,
                    )  # fmt: skip
                unused = (entry + lane < count) & (tl.max(used, 0) == 0)
                tl.store(list_ptr + entry + lane, 0, mask=unused)
                if COPY:
                    tl.store(sources_ptr + entry + lane, 0, mask=unused)


def check_states(
    tags: torch.Tensor,
    claims: torch.Tensor,
    row_to_state: torch.Tensor,
    rows: torch.Tensor,
    saving: torch.Tensor | None,
    admissions: Admissions | None = None,
    out: torch.Tensor | None = None,
    verification: Verification | None = None,
) -> torch.Tensor:
    """Check one step in one launch. `tags`, `saving`, the tables and the lists are changed in place.

    `tags` are the states', and `claims` the gate's. `saving` has for each request the slot into which this
    step may save a checkpoint, or -1. Requests beyond its end save nothing. An admitted request's slots are
    first bound to it, if they are `TAKEN`. It must then be cleared if it starts from nothing, and otherwise
    get a copy of its checkpoint, which within its public length is the public owner's.

    Returns a report of one split.
    """
    report = prepare_report(out, rows, 1)
    if report.shape[1] != 1:
        raise ValueError(f"out has {report.shape[1]} splits; the check of states fills exactly 1")
    if not row_to_state.is_contiguous() or (saving is not None and len(saving) > len(rows)):
        raise ValueError(
            "row_to_state must be contiguous, and saving must have at most one entry for each request"
        )
    row_to_saving, draft_rows = verification or (None, None)
    if any(table is not None and not table.is_contiguous() for table in (row_to_saving, draft_rows)):
        raise ValueError("a verification's tables must be contiguous")
    rows = indices(rows)
    with contextlib.ExitStack() as stack:

        def pointer(values: torch.Tensor | None) -> torch.Tensor:
            # None would select another variant. With a count of 0, the stand-in is never touched.
            return rows if values is None else stack.enter_context(indices_in_place(values))

        arguments: list[torch.Tensor | int] = [tags, claims, row_to_state, rows, pointer(saving)]
        arguments += (pointer(row_to_saving), row_to_state if draft_rows is None else draft_rows, report)
        saving_each = 0 if row_to_saving is None else row_to_saving.shape[1]
        arguments += (report.stride(0), len(rows), _count(saving), saving_each, _count(draft_rows), len(tags))
        if admissions is not None:
            requests, slots, cleared, sources, targets = admissions
            if slots.dim() != 2 or requests.shape != (len(slots), 2) or _count(sources) != _count(targets):
                raise ValueError(
                    "each admission needs two words and a row of slots, and each source a target"
                )
            arguments += (indices(requests), indices(slots), *map(pointer, (cleared, sources, targets)))
            arguments += (*slots.shape, _count(cleared), _count(targets))
        _states_kernel[1,](*arguments, maxnreg=_REGISTERS)
    return report


def _count(values: torch.Tensor | None) -> int:
    return 0 if values is None else len(values)
