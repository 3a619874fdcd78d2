"""The gate, `untag` and the scrub."""

from collections.abc import Sequence

import torch

from kvguard_kernels.reference.steps import report_of, spread, take_free
from kvguard_kernels.tags import NO_PAGE, POSITION_BITS, PUBLIC, SEAL_FACTORS, Kind
from kvguard_kernels.untag import ANY_SERIAL


def gate(
    tags: torch.Tensor,
    claims: torch.Tensor,
    req_to_token: torch.Tensor,
    rows: torch.Tensor,
    seq_lens: torch.Tensor,
    out_cache_loc: torch.Tensor,
    spans: torch.Tensor | None,
    page_size: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """See `kvguard_kernels.gate.gate`. Of two that are handed one page, the earlier in the batch gets it."""
    batch = torch.arange(len(rows), device=tags.device)
    rows, ends = rows.long(), seq_lens.long() * (rows != 0)
    starts, offsets = (ends - 1, batch) if spans is None else spans.long().unbind(1)

    request, position = spread(torch.zeros_like(ends), ends)
    row, start = rows[request], starts[request]
    owner, serial, public, adopted, _ = claims[row].unbind(1)
    named = req_to_token[row, position].long()
    writes = position >= start
    loc = (offsets[request] + position - start)[writes]
    slot = named.masked_scatter(writes, out_cache_loc[loc].long())
    new = position - position % page_size >= start

    page = slot // page_size
    in_pool = (page > 0) & (page < len(tags))
    found_owner, found_stamp = tags[page * in_pool].unbind(1)
    found_serial = found_stamp >> POSITION_BITS
    stamp = serial << POSITION_BITS | position // page_size
    old = ~new
    # From the highest kind down, so that the lowest stays.
    kind = (slot != named) * Kind.WRITE.value
    kind.masked_fill_(old & (position >= adopted) & (found_serial != serial), Kind.SERIAL.value)
    moved = old & ((found_stamp ^ stamp) & ((1 << POSITION_BITS) - 1) != 0)
    kind.masked_fill_(moved | (slot % page_size != position % page_size), Kind.POSITION.value)
    foreign = (found_owner != owner.masked_fill(position < public, PUBLIC)) | (found_owner == 0)
    kind.masked_fill_(old & foreign, Kind.OWNER.value)
    kind.masked_fill_(~in_pool, Kind.RANGE.value)

    takers = (new & (kind == 0)).nonzero()[:, 0]
    if len(takers):
        take_free(tags, page[takers], torch.stack((owner[takers], stamp[takers]), 1))
        kind[takers[tags[page[takers], 1] != stamp[takers]]] = Kind.IN_USE.value

    faults = torch.zeros_like(batch)
    bad = kind != 0
    if bad.any():
        req_to_token[row[bad], position[bad]] = 0
        out_cache_loc[loc[bad[writes]]] = 0
        fault = position << 36 | kind << 32 | _page_or_none(page, len(tags))
        faults.scatter_reduce_(0, request[bad], fault[bad], "amax")

    mixed = found_serial * SEAL_FACTORS[0]
    mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * SEAL_FACTORS[1]
    sealed = (position < adopted) & ~writes
    seals = (-claims[rows, 4] * (rows != 0)).index_add_(0, request, mixed * (2 * position + 1) * sealed)
    return report_of(out, faults, seals, (ends + page_size - 1) // page_size)


def untag(tags: torch.Tensor, pages: torch.Tensor, serial: int, stray: torch.Tensor) -> torch.Tensor:
    """See `kvguard_kernels.untag.untag`."""
    pages = pages.long()
    stamp = tags[pages * ((pages > 0) & (pages < len(tags))), 1]
    freed = (stamp != 0) & ((stamp >> POSITION_BITS == serial) | (serial == ANY_SERIAL))
    ordered, order = pages.sort(stable=True)
    freed[order[1:][ordered[1:] == ordered[:-1]]] = False
    tags[pages[freed]] = 0
    if not freed.all():
        fault = Kind.STRAY_FREE.value << 32 | _page_or_none(pages[~freed], len(tags)).max()
        stray.copy_(torch.maximum(stray, fault))
    return pages.masked_fill(~freed, -1)


def scrub(buffers: Sequence[torch.Tensor], pages: torch.Tensor, num_pages: int) -> None:
    """Zero `pages` in buffers shaped [pages, ...]. Pages outside the pool are skipped."""
    pages = pages[(pages >= 0) & (pages < num_pages)].long()
    for buffer in buffers:
        buffer.view(torch.uint8).index_fill_(0, pages, 0)


def _page_or_none(page: torch.Tensor, num_pages: int) -> torch.Tensor:
    return page.masked_fill((page < 0) | (page >= num_pages), NO_PAGE)
