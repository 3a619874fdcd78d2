"""The scheduler's other caches that are keyed by content, where a hit would tell what another tenant sent.

Compiled grammars are kept for each namespace apart, and media embeddings are not kept at all.
"""

from contextvars import ContextVar
from typing import Any, Self

from kvguard.sglang.hooks import Hook

MAX_GRAMMARS = 4096

_SALT: ContextVar[str | None] = ContextVar("kvguard_grammar_salt", default=None)
"""Carries a request's salt into SGLang's cache look-up, which is given only the grammar."""


class GrammarKey(tuple[str, ...]):
    """Unpacks and prints like SGLang's key, but two keys are equal only if their salts are too."""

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


def init_grammar_manager(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
    """Turn off XGrammar's own cache of whole grammars and of their rules, which all tenants would share."""
    original(manager, *args, **kwargs)
    backend = getattr(manager.grammar_backend, "grammar_backend", manager.grammar_backend)
    if hasattr(backend, "grammar_compiler"):
        backend.grammar_compiler = type(backend.grammar_compiler)(
            backend._tokenizer_info, cache_enabled=False
        )


def process_req_with_grammar(original: Hook, manager: Any, req: Any) -> Any:
    token = _SALT.set(req.cache_salt)
    try:
        compiling = original(manager, req)
    finally:
        _SALT.reset(token)
    if compiling:
        req.grammar_key = GrammarKey(req.grammar_key, req.cache_salt)
        # SGLang's cache has no bound, and tenants can make any number of namespaces.
        if len(manager.grammar_backend.cache) >= MAX_GRAMMARS:
            manager.grammar_backend.reset()
    return compiling


def get_cached_grammar(
    original: Hook, backend: object, key: tuple[str, ...], *args: Any, **kwargs: Any
) -> Any:
    return original(backend, GrammarKey(key, _SALT.get()), *args, **kwargs)


def init_embedding_cache(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """The cache of media embeddings is off: called without a size, SGLang gives it none."""
    return original()


_MANAGER = "sglang.srt.constrained.grammar_manager.GrammarManager"
_BACKEND = "sglang.srt.constrained.base_grammar_backend.BaseGrammarBackend"

HOOKS: dict[str, Hook] = {
    f"{_MANAGER}.__init__": init_grammar_manager,
    f"{_MANAGER}.process_req_with_grammar": process_req_with_grammar,
    f"{_BACKEND}.get_cached_or_future_value": get_cached_grammar,
    "sglang.srt.managers.mm_schedule.init_mm_embedding_cache": init_embedding_cache,
}
