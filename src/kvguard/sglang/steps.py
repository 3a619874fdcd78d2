"""SGLang's batch as the page guard's `Step`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from kvguard.errors import UnguardedError
from kvguard.pages.engine import Step
from kvguard.pages.guard import PageGuard
from kvguard.sglang.protocols import Batch, Req
from kvguard.sglang.tree.radix_cache import GuardedRadixCache


class Writes(NamedTuple):
    """A `Step`'s fields `seq_lens`, `slots` and `writes`."""

    seq_lens: torch.Tensor
    slots: torch.Tensor
    spans: Sequence[tuple[int, int]] | None


def announce(batch: Batch, writes: Writes) -> None:
    """Record which slots a speculative step may write, since the batch's own fields do not say."""
    vars(batch)["kvguard_writes"] = writes


def step_of(batch: Batch, number: int) -> Step:
    return Step(number, [req.kvguard for req in batch.reqs], batch.req_pool_indices, *_writes(batch), batch)


def admit(guard: PageGuard, cache: GuardedRadixCache, reqs: Iterable[Req]) -> None:
    """Give a claim to each request that has just got its row."""
    for req in reqs:
        if guard.claims.holders.get(req.kv.req_pool_idx) is not req.kvguard:
            guard.claims.admit(req.kvguard, req.kv.req_pool_idx, cache.prefix_of(req))


def _writes(batch: Batch) -> Writes:
    mode = batch.forward_mode
    if mode.is_extend_without_speculative():
        spans = list(zip(batch.prefix_lens, batch.extend_lens, strict=True))
        return Writes(batch.seq_lens, batch.out_cache_loc, spans)
    if not mode.is_decode():
        raise UnguardedError(f"kvguard cannot check a {mode.name} batch")
    if batch.spec_algorithm.is_none():
        return Writes(batch.seq_lens, batch.out_cache_loc, None)
    announced: Writes | None = vars(batch).pop("kvguard_writes", None)
    if announced is None:
        raise UnguardedError("a speculative step took its slots in a way that kvguard does not follow")
    return announced
