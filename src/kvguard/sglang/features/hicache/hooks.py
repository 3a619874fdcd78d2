"""SGLang tells the radix cache what to look for in storage, but not for whom."""

from typing import Any

from kvguard.sglang.hooks import Hook


def _prefetch_kvcache(original: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    cache = scheduler.tree_cache
    if not cache.enable_storage:
        return original(scheduler, req, *args, **kwargs)
    cache.prefetching = req
    try:
        return original(scheduler, req, *args, **kwargs)
    finally:
        cache.prefetching = None


HOOKS: dict[str, Hook] = {"sglang.srt.managers.scheduler.Scheduler._prefetch_kvcache": _prefetch_kvcache}
