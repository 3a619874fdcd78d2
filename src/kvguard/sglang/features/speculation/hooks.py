"""Where speculation attaches. These hooks run inside the scheduler's, which has settled the verdicts."""

from typing import Any

import torch

from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import Batch
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.steps import Writes, announce


def _init_model_worker(original: Hook, scheduler: Any) -> None:
    """Record the draft model's pools on the allocator, since SGLang does not tell the cache's factory of
    them.
    """
    original(scheduler)
    if scheduler.draft_worker is not None:
        allocator = scheduler.tp_worker.model_runner.token_to_kv_pool_allocator
        runners = scheduler.draft_worker._draft_model_runners()
        layouts.add_draft_pools(allocator, [runner.token_to_kv_pool for runner in runners])


def _assign_slots(
    original: Hook, rows: Any, table: Any, starts: Any, ends: Any, slots: Any, *args: Any
) -> None:
    """Keep the slots as the allocator returned them, so that the gate can compare the rows with them."""
    ends.kvguard_slots = slots
    original(rows, table, starts, ends, slots, *args)


def _alloc_for_spec_decode(original: Hook, cache: Any, *args: Any, **kwargs: Any) -> None:
    original(cache, *args, **kwargs)
    if (guard := runtime_of(cache).guard) is not None:
        starts, ends = kwargs["cur_kv_lens_cpu"].tolist(), kwargs["nxt_kv_lens_cpu"].tolist()
        # DSPARK's copy of the ends on the device is out of date in a step that takes no new slots.
        lens = guard.ledger.upload(ends)
        slots = kwargs["nxt_kv_lens"].kvguard_slots if kwargs["num_needed_tokens"] else lens[:1]
        spans = [(start, end - start) for start, end in zip(starts, ends, strict=True)]
        announce(kwargs["batch"], Writes(lens, slots, spans))


def _process_batch_result(original: Hook, scheduler: Any, batch: Batch, result: Any) -> None:
    """Hide how many draft tokens a failed request accepted.

    That depends on what it read, and reaches the client.
    """
    guard = runtime_of(scheduler).guard
    if guard is not None and guard.claims.failing and getattr(result, "accept_lens", None) is not None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        failed = torch.tensor([req.kvguard in guard.claims.failing for req in batch.reqs])
        result.accept_lens = result.accept_lens.masked_fill(failed, 1)
        if result.block_accept_lens is not None:
            result.block_accept_lens = result.block_accept_lens.masked_fill(failed, 1)
    original(scheduler, batch, result)


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler.init_model_worker": _init_model_worker,
    "sglang.srt.managers.scheduler.Scheduler.process_batch_result": _process_batch_result,
    "sglang.srt.mem_cache.allocation.assign_req_to_token_pool_func": _assign_slots,
    "sglang.srt.mem_cache.allocation.alloc_for_spec_decode": _alloc_for_spec_decode,
}
