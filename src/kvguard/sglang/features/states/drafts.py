"""Draft states: the Mamba state after each token that a speculative step verifies.

The step writes them to a buffer with one row for each place in the batch, and then copies the last accepted
one to the request's slots. No row is read in a later step. So rows have no tags, and two things remain: a
request must write the row from which it copies, and its rows must not outlast it.
"""

import functools
from typing import Any

import torch

from kvguard.pages import Scrubber
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.runtime import Feature, runtime_of
from kvguard.sglang.tree.radix_cache import GuardedRadixCache

_ROWS: dict[int, torch.Tensor] = {}
"""By the number of requests that can run: the row that each place in a batch writes."""


def rows_written(max_requests: int) -> torch.Tensor | None:
    """Return the table that the gate must check, or None if the model's kernels need none."""
    return _ROWS[max_requests][:max_requests] if _ROWS else None


class DraftScrubber(Feature):
    """Zeroes the written rows whenever a request leaves, since the places of the others then shift too."""

    def __init__(self, cache: GuardedRadixCache, scrubber: Scrubber) -> None:
        self.written = 0
        self._scrubber = scrubber
        cache.__dict__["on_release"] = functools.partial(self._on_release, cache.on_release)

    def _on_release(self, original: Hook, req: Req, **kwargs: Any) -> None:
        original(req, **kwargs)
        if self.written:
            self._scrubber.scrub(torch.arange(self.written, device=self._scrubber.buffers[0].device))
            self.written = 0


def _build_rows(original: Hook, pool_size: int, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Give all attention backends one table, so that whichever of them verifies uses the checked one."""
    return _ROWS.setdefault(pool_size, original(pool_size, *args, **kwargs))


def _run_batch(original: Hook, scheduler: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    scrubber = runtime_of(scheduler).features.get(DraftScrubber)
    if isinstance(scrubber, DraftScrubber) and batch.forward_mode.is_decode():
        scrubber.written = max(scrubber.written, len(batch.reqs))
    return original(scheduler, batch, *args, **kwargs)


HOOKS: dict[str, Hook] = {
    "sglang.srt.layers.attention.linear.utils.build_verify_intermediate_state_indices": _build_rows,
    "sglang.srt.managers.scheduler.Scheduler.run_batch": _run_batch,
}
