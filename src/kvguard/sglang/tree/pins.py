"""The public prefixes in the tree: computed by the server's own warm-up, then locked until they are removed.

A request gets its public length only from prefixes that are pinned. So a tenant's request never inserts a
public node, and whether such a node exists never depends on what a tenant has sent. While changed prefixes
are being computed, those that have not changed go on serving.
"""

from array import array
from collections import Counter
from collections.abc import Collection
from typing import Any, Protocol

from sglang.srt.mem_cache.radix_cache import RadixKey

from kvguard.cache.public import PublicPrefixes
from kvguard.sglang.protocols import Key, Req

_MOST_TRIES = 8


class Locker(Protocol):
    def lock(self, node: int | None) -> Any: ...

    def unlock(self, lock: Any) -> None: ...


class Pins:
    def __init__(self, public: PublicPrefixes, cache: Locker) -> None:
        self.public = public
        self.serving: PublicPrefixes | None = None
        """The part of `public` that requests may share now."""
        self.declared = bool(public.prompts)
        """Stays set when the last prefix is removed, since waiting requests may have a public length."""
        self.version = 0
        """Changes whenever `serving` does."""
        self.warming = False
        """False while `to_warm` may have something to return."""
        self.warm_ups = 0
        """How many have been sent."""
        self._under_way: set[bytes] = set()
        self._stops: Counter[tuple[bytes, int]] = Counter()
        self._cache = cache
        self._locks: dict[bytes, Any] = {}
        self._hits: Counter[bytes] = Counter()

    @property
    def ready(self) -> bool:
        """Whether all prefixes are pinned."""
        return self.serving is self.public

    def change(self, public: PublicPrefixes) -> None:
        """Unpin the prefixes that `public` lacks, and have its new ones warmed up."""
        if public.prompts == self.public.prompts:  # at most the names differ
            self.public, self.serving = public, public if self.ready else self.serving
            return
        wanted = {prompt.tobytes() for prompt in public.prompts}
        for name in [name for name in self._locks if name not in wanted]:
            self._cache.unlock(self._locks.pop(name))
            del self._hits[name]
        pinned = {name: prompt for name, prompt in public.named.items() if prompt.tobytes() in self._locks}
        self.public, self.declared, self.warming = public, True, False
        self.serving = public.with_prefixes(pinned) if self.missing() else public
        self.version += 1

    def nodes(self) -> list[int]:
        """The nodes with which the pinned prefixes end."""
        return [lock.node for lock in self._locks.values()]

    def count_hit(self, prompt: "array[int]", public_len: int) -> None:
        """Count a request for each prefix that it shares whole. Nearly every chat shares the first tokens."""
        for prefix in self.public.prompts:
            if len(prefix) - self.public.lookahead <= public_len and prompt[: len(prefix)] == prefix:
                self._hits[prefix.tobytes()] += 1

    def status(self) -> dict[str, dict[str, int]]:
        served = self.serving.named if self.serving is not None else {}
        return {
            name: {
                "tokens": max(len(prompt) - self.public.lookahead, 0),
                "ready": bool(prompt) and name in served,
                "hits": self._hits[prompt.tobytes()],
            }
            for name, prompt in self.public.named.items()
        }

    def missing(self) -> "list[array[int]]":
        return [prompt for prompt in self.public.prompts if prompt.tobytes() not in self._locks]

    def to_warm(self) -> "list[array[int]]":
        """Return the prefixes that need a warm-up. The caller must send them."""
        prompts = [prompt for prompt in self.missing() if prompt.tobytes() not in self._under_way]
        self._under_way.update(prompt.tobytes() for prompt in prompts)
        self.warming = True
        return prompts

    def end_warm_up(self, req: Req) -> None:
        """Have it sent again if it pinned nothing, since a busy server may never be idle.

        A hybrid's can be cached short of its end: where it left a cached prefix, or where a chunk was cut.
        The next goes on from there. If several get no further, the rest wait for `retry`.
        """
        name = req.origin_input_ids.tobytes()
        self._under_way.discard(name)
        if req.origin_input_ids in self.missing():
            self._stops[name, req.kv.cache_protected_len] += 1
            self.warming &= self._stops[name, req.kv.cache_protected_len] > _MOST_TRIES

    def retry(self) -> None:
        """Call when no request is left, so that the warm-ups which were aborted are sent again."""
        self._under_way.clear()
        self._stops.clear()
        self.warming = False

    def pin(self, req: Req) -> None:
        """Lock what a warm-up request has just inserted, unless its prefix was removed meanwhile."""
        name = req.origin_input_ids.tobytes()
        whole = len(req.origin_input_ids) - self.public.lookahead
        if req.origin_input_ids in self.missing() and req.kv.cache_protected_len == whole:
            self._locks[name] = self._cache.lock(req.last_node)
            if len(self._locks) == len(self.public.prompts):
                self.serving = self.public
                self.version += 1

    def any_in(self, nodes: Collection[int]) -> bool:
        return any(node in nodes for node in self.nodes())

    def unpin(self) -> None:
        for lock in self._locks.values():
            self._cache.unlock(lock)
        self.forget()

    def forget(self) -> None:
        """Start over, because the pins' locks are gone."""
        self._locks.clear()
        self.serving = None
        self.retry()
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
            serving = self.serving if plain and state.namespace is not self.public.namespace else None
            state.public_len = 0 if serving is None else serving.public_len(req.origin_input_ids)
            state.pins_version = self.version
        return state.public_len

    def key(self, key: Key, public_len: int) -> Key:
        """Return the key under which the tree files a request's `key`, which is left unchanged."""
        if not public_len:
            return key
        tokens = self.public.key_tokens(key.token_ids, public_len, key.cache_salt)
        public: Key = RadixKey(tokens, None, key.is_bigram, key.limit, self.public.namespace.salt)
        return public
