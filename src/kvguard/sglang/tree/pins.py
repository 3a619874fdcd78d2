"""The public prefixes in the tree: computed by the server's own warm-up, then locked for good.

A request gets a public length only while all of them are pinned. So a tenant never inserts a public node,
and whether one is there never depends on a tenant.
"""

from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey

from kvguard.cache.public import PublicPrefixes


class Pins:
    def __init__(self, public: PublicPrefixes, cache: Any) -> None:
        self.public = public
        self.declared = bool(public.prompts)
        self.ready = False
        self.version = 0
        """Changes whenever `ready` does."""
        self.warming = False
        self._cache = cache
        self._locks: dict[bytes, Any] = {}

    def missing(self) -> list[Any]:
        return [prompt for prompt in self.public.prompts if prompt.tobytes() not in self._locks]

    def pin(self, req: Any) -> None:
        """Lock what a warm-up request has just inserted."""
        name = req.origin_input_ids.tobytes()
        if name not in self._locks and req.kv.cache_protected_len == len(req.origin_input_ids):
            self._locks[name] = self._cache.lock(req.last_node)
            if len(self._locks) == len(self.public.prompts):
                self.ready = True
                self.version += 1

    def any_in(self, nodes: set[Any]) -> bool:
        return any(self._cache.tree_core.node_by_id(lock.node) in nodes for lock in self._locks.values())

    def unpin(self) -> None:
        for lock in self._locks.values():
            self._cache.unlock(lock)
        self.forget()

    def forget(self) -> None:
        """Start over, because the pins' locks are gone."""
        self._locks.clear()
        self.ready = self.warming = False
        self.version += 1

    def public_len_of(self, req: Any) -> int:
        """The length is fixed for as long as the request holds pages."""
        admission = req.kvguard
        if admission.pins_version != self.version and not req.kv.holds_kv:
            # Any of these makes the same tokens give other KV.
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
            shares = self.ready and plain and admission.namespace is not self.public.namespace
            admission.public_len = self.public.public_len(req.origin_input_ids) if shares else 0
            admission.pins_version = self.version
        return int(admission.public_len)

    def key(self, key: Any, public_len: int) -> Any:
        """Return the tree's key for a request's own. The request keeps its private salt."""
        if not public_len:
            return key
        tokens = self.public.key_tokens(key.token_ids, public_len, key.cache_salt)
        return RadixKey(tokens, None, key.is_bigram, key.limit, self.public.namespace.salt)
