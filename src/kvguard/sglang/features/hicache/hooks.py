"""Tells the radix cache which request a storage prefetch is for, since SGLang does not pass the request."""

from typing import Any

from kvguard.sglang.hooks import Hook


def _prefetch_kvcache(original: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    if not (cache := scheduler.tree_cache).enable_storage:
        return original(scheduler, req, *args, **kwargs)
    cache.asking[handle := req.cache_request_handle] = req
    try:
        return original(scheduler, req, *args, **kwargs)
    finally:
        del cache.asking[handle]


HOOKS: dict[str, Hook] = {"sglang.srt.managers.scheduler.Scheduler._prefetch_kvcache": _prefetch_kvcache}
