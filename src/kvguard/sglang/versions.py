"""The SGLang versions that kvguard is tested with, and the differences that affect several modules."""

import functools
import os
import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import sglang

from kvguard.errors import UnguardedError

TESTED = ("0.5.23", "1.0.1")
OVERRIDE = "KVGUARD_ALLOW_UNTESTED_SGLANG"
VERSION: str = sglang.__version__
IS_1_0 = not VERSION.startswith("0.")


def check_version(version: str = VERSION) -> None:
    # The override names the version, so that it does not outlive the next upgrade.
    if version not in TESTED and os.environ.get(OVERRIDE) != version:
        raise UnguardedError(
            f"kvguard is tested with SGLang {' and '.join(TESTED)}, not {version}. "
            f"Run its tests against this version, then set {OVERRIDE}={version}"
        )


def check_scheduler(scheduler: Any) -> None:
    if IS_1_0 and scheduler._emits_output_at_grammar_barrier():
        raise UnguardedError("this scheduler sends tokens before kvguard has read their step's verdict")
    if IS_1_0 and scheduler.uocr_runtime is not None:
        raise UnguardedError("Unlimited-OCR v2 reuses a document's KV outside the requests' rows and salts")


RESPONSE_STORES = (
    *("response_store", "msg_store", "background_tasks"),
    *("call_store", "_active_stream_owners") * IS_1_0,
)
"""What `/v1/responses` keeps by response id."""

ADMISSION = "sglang.srt.managers." + (
    "scheduler_components.prefill_admission" if IS_1_0 else "schedule_policy"
)
"""The module of `PrefillAdder`."""

SEND_KV = "_send_kv" if IS_1_0 else "_send_kv_chunk"
"""The scheduler's method through which every page leaves a prefill server."""


def is_last_send(req: Any, end_idx: int | None = None, last_chunk: bool = False, **_: Any) -> bool:
    """Say whether a call of `SEND_KV` with these arguments sends the request's last chunk."""
    return end_idx == len(req.origin_input_ids) if IS_1_0 else last_chunk


def before_next_send(sender: Any, work: Callable[[], None]) -> None:
    """Have the transfer's thread call `work` before it sends the next chunk. SGLang takes it for an event."""
    earlier = sender._next_send_wait_event if IS_1_0 else sender._early_send_wait_event

    def synchronize() -> None:
        if earlier is not None:
            earlier.synchronize()
        work()

    if IS_1_0:
        sender._next_send_wait_event = SimpleNamespace(synchronize=synchronize)
    else:
        sender._early_send_wait_event = SimpleNamespace(synchronize=synchronize)


def sending(scheduler: Any) -> Any:
    """Return a prefill server's requests whose last chunk is on its way."""
    return scheduler.disagg_prefill_transfer_queue if IS_1_0 else scheduler.disagg_prefill_inflight_queue


def entries(queue: Any) -> Any:
    """Return what one of a decode server's queues holds. In 1.0, iterating gives bare requests."""
    return queue.items() if IS_1_0 else queue


def publish_when_allocated(prealloc_queue: Any) -> None:
    """Make a decode server tell the prefill server a request's pages as soon as they are allocated.

    SGLang 1.0 may otherwise read the row a step after the gate has checked it, and on another stream.
    """
    if IS_1_0:
        prealloc_queue._defer_publish = False


def one_pool_tree() -> dict[str, Any]:
    """Return the arguments of `CacheInitParams` that ask for a tree over one KV pool."""
    if IS_1_0:
        from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot

        return {"tree_slots": (TreeSlot(component="FULL", family=TREE_TOKEN),)}
    from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE

    return {"tree_components": (BASE_COMPONENT_TYPE,)}


def component_key(component: Any) -> Any:
    """Return the key under which a `ComponentType`'s class is registered."""
    if not IS_1_0:
        return component
    from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_WINDOW

    return TREE_STATE if component.is_mamba else TREE_WINDOW


def wrap_sliding(cache: Any, wrapper: Callable[..., None]) -> None:
    """Put `wrapper(original, req, ...)` around the method that frees what has left a request's window."""
    if IS_1_0:
        storage = cache.kv_storage()
        storage.advance = functools.partial(wrapper, storage.advance)
    else:
        cache.evict_sliding_windows = functools.partial(wrapper, cache.evict_sliding_windows)


def has_plain_states(params: Any) -> bool:
    """Whether all of a Mamba model's state is in the pool, and the tree keeps checkpoints of it."""
    if not IS_1_0:
        return True
    from sglang.srt.runtime_context import get_exec

    return params.req_to_token_pool.state.own_state is None and not get_exec().mamba.decode_state_free_radix


def missing_states(cache: Any, demand: Any) -> int:
    """Return how many Mamba states an eviction for this allocation has to free."""
    if IS_1_0:
        return int(demand.state_slots - cache.req_to_token_pool.mamba_allocator.available_size())
    return int(demand.mamba_num)


def window_demand(allocator: Any, tokens: int) -> dict[str, Any]:
    """Return the arguments of `EvictParams` that ask for room in the sliding-window pool."""
    return (
        {"window_num_tokens": {allocator.target_window_pool(): tokens}}
        if IS_1_0
        else {"swa_num_tokens": tokens}
    )


def finished_by_length(length: int) -> Any:
    home = "req_types" if IS_1_0 else "schedule_batch"
    return pkgutil.resolve_name(f"sglang.srt.managers.{home}:FINISH_LENGTH")(length)


def schedule_policy(name: str, tree_cache: Any) -> Any:
    """Return SGLang's scheduling policy. Its `calc_priority` sorts in place, or in 1.0 returns a new list."""
    home = "schedule_policies.planner:SchedulePlanner" if IS_1_0 else "schedule_policy:SchedulePolicy"
    return pkgutil.resolve_name(f"sglang.srt.managers.{home}")(name, tree_cache, False, False, False)


def set_salt(req: Any, salt: str) -> None:
    """Set a request's cache salt. An embedding request arrives without one."""
    if not IS_1_0:
        req.cache_salt = salt
    elif req._user_cache_salt != salt:
        # 1.0 derives a media request's salt from the one that it was given.
        req.cache_salt = req._user_cache_salt = salt
        if req.multimodal_inputs is not None:
            req.bind_multimodal_cache_namespace()
