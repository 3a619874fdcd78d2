"""Freeing the pages that have left a running request's window."""

from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.pages.claims import Claims
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scopes import FREER, passing


def slide(claims: Claims, original: Hook, req: Req, *args: Any, **kwargs: Any) -> None:
    """Free under the request's serial. One that has failed frees nothing more until it ends."""
    state = req.kvguard
    if state.claim is not None and (state.incident is None or state in claims.spared):
        with passing(FREER, state.claim.serial):
            original(req, *args, **kwargs)


def _checkpoint_kv_cache(original: Hook, req: Req, cache: Any) -> None:
    """SGLang slides a prompt's window only as it caches a chunk.

    A request that may not be cached would keep a window page for every token. Once it had filled the pool, it
    would wait for room for ever, and nobody else would be admitted.
    """
    original(req, cache)
    windows = cache.components.get(ComponentType.SWA) if req.skip_radix_cache_insert else None
    if windows is None or not cache.supports_prefix_sharing():
        return
    guard, end = runtime_of(cache).guard, req.extend_end - 2  # as for a key of token pairs
    if guard is None:
        windows._free_out_of_window_slots(req, end)
    else:
        slide(guard.claims, windows._free_out_of_window_slots, req, end)


HOOKS: dict[str, Hook] = {"sglang.srt.mem_cache.common.checkpoint_kv_cache": _checkpoint_kv_cache}
