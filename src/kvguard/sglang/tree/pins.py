"""The public prefixes in the tree: computed by the server's own warm-up, then locked for good.

A request gets a public length only while all public prefixes are pinned. So a tenant's request never inserts
a public node, and whether such a node exists never depends on what a tenant has sent.
"""

from array import array
from collections.abc import Collection
from typing import Any, Protocol

from sglang.srt.mem_cache.radix_cache import RadixKey

from kvguard.cache.public import PublicPrefixes
from kvguard.sglang.protocols import Key, Req


class Locker(Protocol):
    def lock(self, node: int | None) -> Any: ...

    def unlock(self, lock: Any) -> None: ...


class Pins:
    def __init__(self, public: PublicPrefixes, cache: Locker) -> None:
        self.public = public
        self.declared = bool(public.prompts)
        self.ready = False
        self.version = 0
        """Changes whenever `ready` does."""
        self.warming = False
        self._cache = cache
        self._locks: dict[bytes, Any] = {}

    def missing(self) -> "list[array[int]]":
        return [prompt for prompt in self.public.prompts if prompt.tobytes() not in self._locks]

    def pin(self, req: Req) -> None:
        """Lock what a warm-up request has just inserted."""
        name = req.origin_input_ids.tobytes()
        whole = len(req.origin_input_ids) - self.public.lookahead
        if name not in self._locks and req.kv.cache_protected_len == whole:
            self._locks[name] = self._cache.lock(req.last_node)
            if len(self._locks) == len(self.public.prompts):
                self.ready = True
                self.version += 1

    def any_in(self, nodes: Collection[int]) -> bool:
        return any(lock.node in nodes for lock in self._locks.values())

    def unpin(self) -> None:
        for lock in self._locks.values():
            self._cache.unlock(lock)
        self.forget()

    def forget(self) -> None:
        """Start over, because the pins' locks are gone."""
        self._locks.clear()
        self.ready = self.warming = False
        self.version += 1

    def public_len_of(self, req: Req) -> int:
        """Return how many of a request's first tokens are public. This is fixed while it holds pages."""
        state = req.kvguard
        if state.pins_version != self.version and not req.kv.holds_kv:
            # With any of these, the same tokens give different KV, so the public pages would be wrong.
            plain = not req.extra_key and all(
                extra is None
                for extra in (
                    req.lora_id,
                    req.multimodal_inputs,
                    req.input_embeds,
                    req.positional_embed_overrides,
                    req.token_type_ids,
                )
            )
            shares = self.ready and plain and state.namespace is not self.public.namespace
            state.public_len = self.public.public_len(req.origin_input_ids) if shares else 0
            state.pins_version = self.version
        return state.public_len

    def key(self, key: Key, public_len: int) -> Key:
        """Return the key under which the tree files a request's `key`, which is left unchanged."""
        if not public_len:
            return key
        tokens = self.public.key_tokens(key.token_ids, public_len, key.cache_salt)
        public: Key = RadixKey(tokens, None, key.is_bigram, key.limit, self.public.namespace.salt)
        return public
