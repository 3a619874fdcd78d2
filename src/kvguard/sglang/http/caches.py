"""The HTTP process's caches that are keyed by content. A hit would tell what another tenant sent."""

import sys
from typing import Any

from kvguard.errors import UnguardedError
from kvguard.sglang.hooks import Hook


def init_preprocess_cache(
    original: Hook, cache: object, max_size_bytes: int, *args: Any, **kwargs: Any
) -> Any:
    """The cache of decoded media is off."""
    return original(cache, 0, *args, **kwargs)


def render_chat_template(original: Hook, *args: Any, use_cache: bool, **kwargs: Any) -> Any:
    """The cache of rendered conversations is off."""
    return original(*args, use_cache=False, **kwargs)


def init_segment_encoder(original: Hook, encoder: object, *args: Any, **kwargs: Any) -> None:
    """The cache of tokenized messages is off: its limit on an entry's length is set below zero."""
    original(encoder, *args, **kwargs)
    module: Any = sys.modules[type(encoder).__module__]
    if not hasattr(module, "_SEGMENT_CACHE_MAX_ENTRY_TOKENS"):
        raise UnguardedError("kvguard cannot switch off this SGLang's cache of tokenized messages")
    module._SEGMENT_CACHE_MAX_ENTRY_TOKENS = -1
