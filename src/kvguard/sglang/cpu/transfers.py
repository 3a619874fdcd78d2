"""What a prefill server needs to send KV from a CPU."""

import functools
from typing import Any

from sglang.srt.runtime_context import get_disagg

from kvguard.sglang.hooks import Hook


def _init_disaggregation(original: Hook, scheduler: Any) -> None:
    if get_disagg().disaggregation_transfer_backend == "nixl":
        from nixl import _api

        _api.nixl_agent = functools.partial(_host_agent, _api.nixl_agent)
    original(scheduler)
    if scheduler.disaggregation_mode.value != "prefill":
        return
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    MooncakeKVSender.supports_host_tensor_indices = False  # those need pinned memory and a CUDA event
    if send := getattr(scheduler, "maybe_send_cached_prefix_chunk", None):  # 1.0 needs no such help
        scheduler.maybe_send_cached_prefix_chunk = functools.partial(_send_without_event, scheduler, send)


def _host_agent(make: Hook, *args: Any) -> Any:
    """SGLang tells NIXL that every KV pool is on a GPU."""
    agent = make(*args)
    agent.nixl_mems["VRAM"] = agent.nixl_mems["DRAM"]
    return agent


def _send_without_event(scheduler: Any, send: Hook, *args: Any, **kwargs: Any) -> None:
    """Under overlap SGLang records a CUDA event behind the last forward, which on a CPU has finished."""
    overlaps, scheduler.enable_overlap = scheduler.enable_overlap, False
    try:
        send(*args, **kwargs)
    finally:
        scheduler.enable_overlap = overlaps


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler.init_disaggregation": _init_disaggregation,
}
