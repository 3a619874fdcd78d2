"""SGLang's other caches that are keyed by content, where a hit would tell what another tenant sent."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

from kvguard.errors import UnguardedError

MAX_GRAMMARS = 4096

_SALT: ContextVar[str | None] = ContextVar("kvguard_grammar_salt", default=None)


class GrammarKey(tuple[str, ...]):
    """Unpacks and prints like SGLang's key, but equals it only within one namespace."""

    _salt: str | None

    def __new__(cls, key: tuple[str, ...], salt: str | None) -> Self:
        self = super().__new__(cls, key)
        self._salt = salt
        return self

    def __hash__(self) -> int:
        return hash((*self, self._salt))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GrammarKey) and (*self, self._salt) == (*other, other._salt)

    def __ne__(self, other: object) -> bool:
        return not self == other


def init_grammar_manager(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> None:
    """XGrammar's compiler has a cache of its own, of whole grammars and of their rules. That one is off."""
    original(manager, *args, **kwargs)
    backend = getattr(manager.grammar_backend, "grammar_backend", manager.grammar_backend)
    if hasattr(backend, "grammar_compiler"):
        backend.grammar_compiler = type(backend.grammar_compiler)(
            backend._tokenizer_info, cache_enabled=False
        )


def process_req_with_grammar(original: Callable[..., Any], manager: Any, req: Any) -> Any:
    token = _SALT.set(req.cache_salt)
    try:
        compiling = original(manager, req)
    finally:
        _SALT.reset(token)
    if compiling:
        req.grammar_key = GrammarKey(req.grammar_key, req.cache_salt)
        # Namespaces are not bounded, and neither is SGLang's cache.
        if len(manager.grammar_backend.cache) >= MAX_GRAMMARS:
            manager.grammar_backend.reset()
    return compiling


def get_cached_grammar(
    original: Callable[..., Any], backend: Any, key: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(backend, GrammarKey(key, _SALT.get()), *args, **kwargs)


def init_embedding_cache(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The cache of media embeddings is off: its default size is zero."""
    return original()


def init_preprocess_cache(
    original: Callable[..., Any], cache: Any, max_size_bytes: int, *args: Any, **kwargs: Any
) -> Any:
    """The cache of decoded media is off."""
    return original(cache, 0, *args, **kwargs)


def render_chat_template(original: Callable[..., Any], *args: Any, use_cache: bool, **kwargs: Any) -> Any:
    """The cache of rendered conversations is off."""
    return original(*args, use_cache=False, **kwargs)


def init_segment_encoder(original: Callable[..., Any], encoder: Any, *args: Any, **kwargs: Any) -> None:
    """The cache of tokenized messages is off: none is short enough for it."""
    original(encoder, *args, **kwargs)
    module: Any = sys.modules[type(encoder).__module__]
    if not hasattr(module, "_SEGMENT_CACHE_MAX_ENTRY_TOKENS"):
        raise UnguardedError("kvguard cannot switch off this SGLang's cache of tokenized messages")
    module._SEGMENT_CACHE_MAX_ENTRY_TOKENS = -1
