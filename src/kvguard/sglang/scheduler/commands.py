"""The scheduler's side of `kvguard.sglang.control`. Every rank runs each command at the same step."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE as FULL

from kvguard.policy.tenants import split_share
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import Node, Req, Scheduler
from kvguard.sglang.runtime import Runtime, runtime_of
from kvguard.sglang.scheduler import queue, reloads
from kvguard.sglang.tree.radix_cache import GuardedRadixCache


def run(scheduler: Scheduler, command: str, **arguments: Any) -> dict[str, Any] | None:
    """Return the reply, or None where nobody waits for one."""
    return _COMMANDS[command](scheduler, runtime_of(scheduler), **arguments)


def _status(scheduler: Scheduler, runtime: Runtime) -> dict[str, Any]:
    cache, guard = runtime.cache, runtime.guard
    cached = {name: share.cached for name, share in cache.shares.resident.items()}
    cached.pop(cache.pins.public.namespace.share, None)
    return {
        "features": runtime.in_force,
        "given_up": runtime.given_up,
        "check_pages": guard is not None,
        "check_bytes": guard is not None and guard.byte_check is not None,
        "scrub": runtime.scrubber is not None,
        "pool_tokens": cache.shares.pool_tokens,
        "held_tokens": sum(req.kv.kv_allocated_len for req in runtime.held()),
        "free_tokens": layouts.full_allocator(cache.token_to_kv_pool_allocator).available_size(),
        "public_tokens": 0 if cache.pins.serving is None else cache.pins.serving.pinned_tokens,
        "public_prefixes": cache.pins.status(),
        "cached_tokens": cached,
        "pages_checked": guard.pages_checked if guard else 0,
        "violations": dict(guard.incidents.counts) if guard else {},
        "reservations_broken": cache.reservations_broken,
        "storage_rejects": 0,
        **{name: count for feature in runtime.features.values() for name, count in feature.status().items()},
    }


def _purge(scheduler: Scheduler, runtime: Runtime, shares: list[str]) -> dict[str, Any]:
    cache = runtime.cache
    shares = _with_other_epochs(cache, shares)
    before = _remaining(cache, shares)
    reqs = _requests_of(scheduler, shares)
    for req in reqs:
        queue.abort(scheduler, req, "The tenant's cache was purged.", HTTPStatus.SERVICE_UNAVAILABLE)
    cache.purge(shares)
    return {
        "found": before,
        "requests_ended": len(reqs),
        "scrub": runtime.scrubber is not None,
        "host": cache.cache_controller is not None,
        "storage": bool(cache.enable_storage),
    }


def _purge_progress(scheduler: Scheduler, runtime: Runtime, shares: list[str]) -> dict[str, Any]:
    """Count what a purge has not got rid of yet, because an ended request or a copy still holds it."""
    runtime.wait_for_scrubs()
    cache = runtime.cache
    holding = [req for req in queue.unfinished(scheduler) if req.kv.holds_kv] + runtime.held()
    running = [req for req in holding if req.kvguard.namespace.share in shares and cache.was_purged(req)]
    left = _remaining(cache, _with_other_epochs(cache, shares), cache.tree_core.condemned)
    progress = {"left": left, "running": len(running)}
    progress["storage_busy"] = False
    for feature in runtime.features.values():
        progress |= feature.purge_progress(shares)
    return progress


def _with_other_epochs(cache: GuardedRadixCache, shares: list[str]) -> list[str]:
    """An unlisted tenant's cache of an earlier epoch is unreachable, but stays until it is evicted."""
    names = {split_share(share)[2] for share in shares if share.startswith("unlisted/")}
    unlisted = (share for share in cache.shares.resident if names and share.startswith("unlisted/"))
    return list(dict.fromkeys([*shares, *(share for share in unlisted if split_share(share)[2] in names)]))


def _remaining(cache: GuardedRadixCache, shares: list[str], among: set[Node] | None = None) -> dict[str, int]:
    resident = [cache.shares.resident[name] for name in shares if name in cache.shares.resident]
    nodes = [node for share in resident for node in share.nodes if among is None or node in among]
    return {
        "device": sum(len(node.key) for node in nodes if not node.evicted),
        "host": sum(len(node.key) for node in nodes if node.component_data[FULL].host_value is not None),
    }


def _requests_of(scheduler: Scheduler, shares: list[str]) -> list[Req]:
    return [req for req in queue.unfinished(scheduler) if req.kvguard.namespace.share in shares]


def _tick(scheduler: Scheduler, runtime: Runtime, now: float) -> None:
    runtime.cache.expire(now)


_COMMANDS: dict[str, Callable[..., dict[str, Any] | None]] = {
    "status": _status,
    "reload": reloads.reload,
    "purge": _purge,
    "purge_progress": _purge_progress,
    "tick": _tick,
}
