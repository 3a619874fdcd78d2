"""EAGLE: a second model's KV at the same slots, and slots that are taken before their tokens exist.

A step drafts and verifies inside the slots reserved for its request, and learns its true length only on
the device. So the gate checks each row up to the end of its reservation, ahead of the draft.
"""

from typing import Any, NamedTuple

import torch

from kvguard.errors import UnguardedError
from kvguard.sglang.hooks import Hook


class Reservation(NamedTuple):
    """A decode step's arguments for the gate."""

    ends: torch.Tensor
    slots: torch.Tensor
    writes: list[tuple[int, int]]


def take_reservation(batch: Any) -> Reservation:
    reservation: Reservation | None = vars(batch).pop("kvguard_reservation", None)
    if reservation is None:
        raise UnguardedError("a speculative step took its slots in a way that kvguard does not follow")
    return reservation


def hide_acceptance(batch: Any, result: Any, failing: set[Any]) -> None:
    """How many drafts were right depends on what the step read, and is reported to the client."""
    if getattr(result, "accept_lens", None) is not None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        failed = torch.tensor([req in failing for req in batch.reqs])
        result.accept_lens = result.accept_lens.masked_fill(failed, 1)


def _init_model_worker(original: Hook, scheduler: Any) -> None:
    """The radix cache's factory is not told of the draft."""
    original(scheduler)
    if scheduler.draft_worker is not None:
        allocator = scheduler.tp_worker.model_runner.token_to_kv_pool_allocator
        runners = scheduler.draft_worker._draft_model_runners()
        allocator.kvguard_draft_pools = [runner.token_to_kv_pool for runner in runners]


def _alloc_for_spec_decode(original: Hook, cache: Any, *args: Any, **kwargs: Any) -> None:
    original(cache, *args, **kwargs)
    if cache.pages is not None:
        starts, ends = kwargs["cur_kv_lens_cpu"].tolist(), kwargs["nxt_kv_lens_cpu"].tolist()
        # What the allocator gave, and not the row's copy of it, which the gate is there to check.
        slots = (
            cache.allocator.last_slots if kwargs["num_needed_tokens"] else kwargs["nxt_kv_lens"][:1].long()
        )
        writes = [(start, end - start) for start, end in zip(starts, ends, strict=True)]
        kwargs["batch"].kvguard_reservation = Reservation(kwargs["nxt_kv_lens"].long(), slots, writes)


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler.init_model_worker": _init_model_worker,
    "sglang.srt.speculative.eagle_utils.alloc_for_spec_decode": _alloc_for_spec_decode,
}
