"""Tells the radix cache which request a storage prefetch is for, since SGLang does not pass the request."""

from typing import Any

from kvguard.sglang.hooks import Hook


def _prefetch_kvcache(original: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    if scheduler.tree_cache.enable_storage:
        scheduler.tree_cache.expect_prefetch(req)
    return original(scheduler, req, *args, **kwargs)


HOOKS: dict[str, Hook] = {"sglang.srt.managers.scheduler.Scheduler._prefetch_kvcache": _prefetch_kvcache}
