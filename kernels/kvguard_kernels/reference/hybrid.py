"""The checks of sliding windows and Mamba states."""

import torch

from kvguard_kernels.reference.steps import report_of, spread, take_free
from kvguard_kernels.states import RUNNING, SAVING, STATE_FAULT, TAKEN, Admissions, Verification
from kvguard_kernels.tags import POSITION_BITS, PUBLIC, Kind


def check_windows(
    window_tags: torch.Tensor,
    tags: torch.Tensor,
    mapping: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    seq_lens: torch.Tensor,
    spans: torch.Tensor | None,
    window: int,
    page_size: int,
    out: torch.Tensor | None = None,
    queries: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `kvguard_kernels.windows.check_windows`. Of two that are handed one page, the earlier gets it."""
    rows, ends = rows.long(), seq_lens.long() * (rows != 0)
    starts = (ends - 1 if spans is None else spans[:, 0].long()) * (rows != 0)
    first = starts if queries is None or spans is None else torch.minimum(starts, queries.long())
    request, position = spread((first - window).clamp(min=0) // page_size * page_size, ends)
    slot = req_to_token[rows[request], position].long()
    live = (slot >= page_size) & (slot // page_size < len(tags))
    request, position, slot = request[live], position[live], slot[live]
    tag, offset, mapped = tags[slot // page_size], slot % page_size, mapping[slot].long()

    page = mapped // page_size
    sound = (tag[:, 1] != 0) & (page > 0) & (page < len(window_tags))
    sound &= (mapped % page_size == offset) & (mapped - offset == mapping[slot - offset])
    new = position - position % page_size >= starts[request]
    take_free(window_tags, page[sound & new], tag[sound & new])
    sound &= (window_tags[page * sound] == tag).all(1)

    mapping[slot[~sound]] = 0
    mapping[0] = 0
    fault = (position << 36 | Kind.WINDOW.value << 32 | slot // page_size) * ~sound
    return report_of(out, torch.zeros_like(ends).scatter_reduce_(0, request, fault, "amax"))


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
    """See `kvguard_kernels.states.check_states`."""
    rows = rows.long()
    real, owner, stamp = rows != 0, claims[rows, 0], claims[rows, 1] << POSITION_BITS
    if admissions is not None:
        place, slots = admissions.requests[:, :1].long(), admissions.slots.long()
        role = torch.where(torch.arange(slots.shape[1], device=slots.device) == 0, RUNNING, SAVING)
        tag = torch.stack((owner[place].expand_as(slots), stamp[place] | role), 2)
        inside = real[place] & (slots > 0) & (slots < len(tags))
        take_free(tags, slots[inside], tag[inside], TAKEN)

    bad = real & ~_has_tag(tags, row_to_state[rows], owner, stamp | RUNNING)
    row_to_state[rows[bad]] = 0
    if saving is not None:
        some = slice(len(saving))
        bad_saving = real[some] & (saving != -1) & ~_has_tag(tags, saving, owner[some], stamp[some] | SAVING)
        saving.masked_fill_(bad_saving, 0)
        bad[some] |= bad_saving
    row_to_saving, draft_rows = verification or (None, None)
    if row_to_saving is not None:
        entries = row_to_saving[rows]
        own = _has_tag(tags, entries, owner[:, None], stamp[:, None] | SAVING)
        wrong = real[:, None] & (entries != -1) & ~own
        row_to_saving[rows] = entries * ~wrong
        bad |= wrong.any(1)
    if draft_rows is not None:
        places = torch.arange(len(draft_rows), device=draft_rows.device)
        bad[: len(places)] |= (draft_rows != places)[: len(rows)]
        draft_rows.copy_(places)
    if admissions is not None:
        place = admissions.requests[:, 0].long()
        running = row_to_state[rows[place]] * real[place]
        public = admissions.requests[:, 1] % (1 << POSITION_BITS) <= claims[rows[place], 2]
        bad[place] |= ~_started(tags, admissions, running, torch.where(public, PUBLIC, owner[place]))
    return report_of(out, bad * STATE_FAULT)


def _started(
    tags: torch.Tensor, admissions: Admissions, running: torch.Tensor, owner: torch.Tensor
) -> torch.Tensor:
    """Say of each admission whether an entry starts it rightly, and redirect the entries that start none."""
    requests, _, cleared, sources, targets = admissions
    stamp, started = requests[:, 1], torch.zeros_like(running, dtype=torch.bool)
    if cleared is not None:
        pairs = (cleared[:, None] == running) & (running != 0) & (stamp == 0)
        cleared *= pairs.any(1)
        started |= pairs.any(0)
    if sources is not None and targets is not None:
        pairs = (
            (targets[:, None] == running) & (running != 0) & _has_tag(tags, sources[:, None], owner, stamp)
        )
        sources *= pairs.any(1)
        targets *= pairs.any(1)
        started |= pairs.any(0)
    return started


def _has_tag(
    tags: torch.Tensor, slot: torch.Tensor, owner: torch.Tensor, stamp: torch.Tensor
) -> torch.Tensor:
    inside = (slot > 0) & (slot < len(tags))
    found_owner, found_stamp = tags[slot.long() * inside].unbind(-1)
    return inside & (found_stamp != 0) & (found_owner == owner) & (found_stamp == stamp)
