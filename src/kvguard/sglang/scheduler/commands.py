"""The scheduler's side of `kvguard.sglang.control`. Every rank runs each command at the same step."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings
from kvguard.serving.fairness.quotas import Quotas
from kvguard.sglang.features.hicache.radix_cache import TieredRadixCache
from kvguard.sglang.scheduler import pools, queue
from kvguard.sglang.tree.radix_cache import GuardedRadixCache


def run(scheduler: Any, command: str, **arguments: Any) -> dict[str, Any] | None:
    """Return the reply, or None where nobody waits for one."""
    return _COMMANDS[command](scheduler, scheduler.tree_cache, **arguments)


def _status(scheduler: Any, cache: GuardedRadixCache) -> dict[str, Any]:
    cached = {name: share.cached for name, share in cache.shares.resident.items()}
    public = cached.pop(cache.pins.public.namespace.share, 0)
    return {
        "features": cache.setup.features,
        "given_up": cache.setup.given_up,
        "check_pages": cache.pages is not None,
        "scrub": cache.allocator.scrubber is not None,
        "pool_tokens": cache.shares.pool_tokens,
        "held_tokens": sum(req.kv.kv_allocated_len for req in _held(cache)),
        "free_tokens": pools.full_allocator(cache.token_to_kv_pool_allocator).available_size(),
        "public_tokens": public if cache.pins.ready else 0,
        "cached_tokens": cached,
        "pages_checked": cache.pages.pages_checked if cache.pages else 0,
        "violations": dict(cache.pages.incidents.counts) if cache.pages else {},
        "reservations_broken": cache.reservations_broken,
        "storage_rejects": cache.storage_rejects() if isinstance(cache, TieredRadixCache) else 0,
    }


def _reload(
    scheduler: Any,
    cache: GuardedRadixCache,
    shares: dict[str, Any],
    unlisted: dict[str, Any] | None,
    quotas: dict[str, Any],
) -> dict[str, Any]:
    try:
        cache.configure(
            {name: CacheSettings(**settings) for name, settings in shares.items()},
            None if unlisted is None else CacheSettings(**unlisted),
        )
    except PolicyError as error:
        return {"refused": str(error)}
    cache.setup.turns.configure(scheduler, Quotas(**quotas))
    for req in list(scheduler.waiting_queue):
        queue.fit_or_refuse(scheduler, req)
    return {}


def _purge(scheduler: Any, cache: GuardedRadixCache, shares: list[str]) -> dict[str, Any]:
    before = _remaining(cache, shares)
    reqs = _requests_of(scheduler, shares)
    for req in reqs:
        queue.abort(scheduler, req, "The tenant's cache was purged.", HTTPStatus.SERVICE_UNAVAILABLE)
    cache.purge(shares)
    return {
        "found": before,
        "requests_ended": len(reqs),
        "scrub": cache.allocator.scrubber is not None,
        "host": cache.cache_controller is not None,
        "storage": bool(cache.enable_storage),
    }


def _purge_progress(scheduler: Any, cache: GuardedRadixCache, shares: list[str]) -> dict[str, Any]:
    """Count what a purge has not got rid of yet, because an ended request or a copy still holds it."""
    if cache.allocator.scrubber is not None:
        cache.allocator.scrubber.wait()
    running = [req for req in _requests_of(scheduler, shares) if cache.was_purged(req) and req.kv.holds_kv]
    running += [
        req for req in _held(cache) if req.kvguard.namespace.share in shares and cache.was_purged(req)
    ]
    return {"left": _remaining(cache, shares, cache.tree_core.condemned), "running": len(running)}


def _remaining(cache: GuardedRadixCache, shares: list[str], among: set[Any] | None = None) -> dict[str, int]:
    resident = [cache.shares.resident[name] for name in shares if name in cache.shares.resident]
    nodes = [node for share in resident for node in share.nodes if among is None or node in among]
    return {
        "device": sum(len(node.key) for node in nodes if not node.evicted),
        "host": sum(len(node.key) for node in nodes if node.component_data[FULL].host_value is not None),
    }


def _requests_of(scheduler: Any, shares: list[str]) -> list[Any]:
    return [req for req in queue.unfinished(scheduler) if req.kvguard.namespace.share in shares]


def _held(cache: GuardedRadixCache) -> list[Any]:
    """Return the aborted requests whose pages a prefill server may still write."""
    return [] if cache.role is None else cache.role.holds.reqs()


def _tick(scheduler: Any, cache: GuardedRadixCache, now: float) -> None:
    cache.expire(now)


_COMMANDS: dict[str, Callable[..., dict[str, Any] | None]] = {
    "status": _status,
    "reload": _reload,
    "purge": _purge,
    "purge_progress": _purge_progress,
    "tick": _tick,
}
