"""What the references of a step's checks share: one entry for each token, and the report."""

import torch

from kvguard_kernels.report import prepare_report


def spread(starts: torch.Tensor, ends: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the request and the position of every token from `starts` to `ends`, request after request."""
    counts = ends - starts
    request = torch.arange(len(ends), device=ends.device).repeat_interleave(counts)
    return request, torch.arange(len(request), device=ends.device) + (ends - counts.cumsum(0))[request]


def report_of(out: torch.Tensor | None, *words: torch.Tensor) -> torch.Tensor:
    """Return a report whose first split begins with `words`, each of them [batch]. All else is 0."""
    report = prepare_report(out, words[0], 1).zero_()
    report[:, 0, : len(words)] = torch.stack(words, 1)
    return report


def take_free(tags: torch.Tensor, page: torch.Tensor, tag: torch.Tensor, free: int = 0) -> None:
    """Give each `page` whose stamp is `free` its `tag`. Of several entries for one page, the first wins."""
    entries = (tags[page, 1] == free).nonzero()[:, 0]
    pages, which = torch.unique(page[entries], return_inverse=True)
    first = torch.zeros_like(pages).scatter_reduce_(0, which, entries, "amin", include_self=False)
    tags[pages] = tag[first]
