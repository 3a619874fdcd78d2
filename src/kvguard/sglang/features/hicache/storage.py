"""Stands between HiCache and its storage backend, which sees only keyed names and encrypted pages.

SGLang would store an indexer's or a draft model's part of a page, its sidecars, under names of their own.
Here they are encrypted together with the KV, so that no part can be older than another.
"""

import contextlib
import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, PoolTransferResult

from kvguard.errors import UnguardedError
from kvguard.policy import Keyring
from kvguard.policy.cipher import OVERHEAD_BYTES, DamagedPageError, PageCipher
from kvguard.sglang.features.hicache.eraser import Eraser, time_of
from kvguard.sglang.features.hicache.file_store import FileStore
from kvguard.sglang.features.hicache.mooncake_store import MooncakeStore
from kvguard.sglang.features.hicache.names import Names, Naming
from kvguard.sglang.features.hicache.store import Store
from kvguard.sglang.flags.features import Settings
from kvguard.sglang.scopes import passing

# The server arguments that change the KV of a prompt. Changing this list makes every stored page unreachable.
_MODEL_ARGUMENTS = (
    "model_path",
    "revision",
    "weight_version",
    "dtype",
    "quantization",
    "quantization_param_path",
    "json_model_override_args",
)
_DRAFT_ARGUMENTS = (
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_draft_model_quantization",
    "speculative_draft_kv_cache_dtype",
)
# None of these carries a page or a name. SGLang gets no other method of the backend.
_PASSED_ON = frozenset(
    {"get_stats", "describe_l3_object_layout"}
    | {"consumes_kv_hints", "pending_kv_events", "requires_rank_local_backup", "rank_keyed_mha_drafts"}
)
_LOOKUP_PAGES = 128


class Errand(NamedTuple):
    """For whom a read or a write is, as of the moment that the scheduler queued it."""

    share: str
    turn: int
    ttl: float | None
    since: float
    """When the pages to be written entered the cache."""


_ERRAND: ContextVar[Errand | None] = ContextVar("errand", default=None)
"""SGLang passes no request or node to its storage threads. Without an errand nothing is found or stored."""


def context_of(setting: Settings, controller: Any) -> bytes:
    """Describe the model and the KV format. A stored page is bound to this."""
    pool, config = controller.storage_host_pool, controller.storage_config
    described = {name: setting(name) for name in _MODEL_ARGUMENTS} | {
        # The host pool keeps every FP8 type as bytes.
        "kv_dtype": str(controller.mem_pool_device.dtype).removeprefix("torch."),
        "layout": pool.layout,
        "page_size": pool.page_size,
        "page_bytes": pool.page_size * pool.size_per_token,
        # Under MLA every rank has the same KV, and one stores it for all.
        "shard": None if config.is_mla_model else [config.tp_rank, config.tp_size],
    }
    if setting("speculative_algorithm") is not None:
        described |= {name: setting(name) for name in _DRAFT_ARGUMENTS}
    return json.dumps(described, sort_keys=True, separators=(",", ":")).encode()


class EncryptedStorage:
    """Takes the backend's place in `controller`. Pages are read and written on SGLang's storage threads."""

    def __init__(self, controller: Any, keyring: Keyring, context: bytes) -> None:
        self._backend = backend = controller.storage_backend
        is_mooncake = controller.storage_backend_type == "mooncake"
        if controller.page_set_func != controller._generic_page_set and not is_mooncake:
            raise UnguardedError(
                f"the storage backend {type(backend).__name__} reads the host pool itself "
                "(interface_v1), so kvguard cannot encrypt its pages"
            )
        self.rejects = 0
        """Stored pages that were there but damaged. One thread counts them."""
        self._pool = controller.storage_host_pool
        self._entries = controller.mem_pool_host.entries
        """SGLang may add a draft model's pool to this list later, but before any request."""
        # A subclass may keep its pages anywhere.
        kind = MooncakeStore if is_mooncake else FileStore if type(backend) is HiCacheFile else Store
        self._store = kind(backend)
        self._names = Names(keyring, context)
        self._cipher = PageCipher(keyring.storage_key(), context)
        self.eraser = Eraser(self._store, self._names, writes=not controller.backup_skip)
        controller.storage_backend = self
        controller.page_get_func, controller.page_set_func = self._get_pages, self._set_pages
        controller._storage_hit_query = functools.partial(_on_errand, controller._storage_hit_query)
        controller._page_backup = functools.partial(_on_errand, controller._page_backup)
        for queue in (controller.prefetch_queue, controller.backup_queue):
            queue.put = functools.partial(_put_with_errand, queue.put)

    def __getattr__(self, name: str) -> Any:
        if name not in _PASSED_ON:
            raise AttributeError(f"kvguard does not pass {name} on to the storage backend")
        return getattr(self._backend, name)

    def get_kv_hint_source(self) -> None:
        """No router is told where stored pages are."""

    def clear(self) -> Any:
        return self._store.clear()

    def close(self) -> None:
        self.eraser.close()
        if hasattr(self._backend, "close"):
            self._backend.close()

    def serving(
        self, share: str, ttl: float | None, since: float = -math.inf
    ) -> contextlib.AbstractContextManager[None]:
        """The reads and writes that the scheduler queues within this block are for `share`."""
        return passing(_ERRAND, Errand(share, self.eraser.turn(share), ttl, since))

    def batch_exists(self, hashes: Sequence[str], extra_info: Any = None) -> int:
        """Count the stored pages.

        `extra_info` may hold SGLang's unkeyed names, so the backend does not get it.
        """
        if (errand := _ERRAND.get()) is None or (records := self._records(errand)) is None:
            return 0
        return len(self._find(errand, records, hashes))

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Sequence[Any], extra_info: Any = None
    ) -> Any:
        found = self.batch_exists(keys)
        return PoolTransferResult(found, {transfer.name: found for transfer in pool_transfers})

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        """Sidecars move with their KV, and SGLang counts a page only if that has moved."""
        return {transfer.name: [True] * len(transfer.keys) for transfer in transfers}

    batch_set_v2 = batch_get_v2

    def register_mem_host_pool_v2(self, pool: object, name: str) -> None:
        """The backend reads no host pool."""

    def _set_pages(self, hashes: Sequence[str], slots: torch.Tensor, extra_info: Any = None) -> bool:
        if (errand := _ERRAND.get()) is None:
            return False
        with self.eraser.writing(errand.share):
            # A purge through another server has left this one's memory as it was.
            if (records := self._records(errand)) is None or errand.since <= time_of(records):
                return False
            naming = self._names.format_2(errand.share, records, errand.ttl, time.time())[0]
            names, encrypted = list(map(naming, hashes)), []
            for name, slot in zip(names, slots[:: self._pool.page_size].tolist(), strict=True):
                parts = [entry.host_pool.get_data_page(slot).view(torch.uint8) for entry in self._entries]
                page = torch.cat(parts) if len(parts) > 1 else parts[0]
                encrypted.append(self._cipher.encrypt(name, page.numpy().data))
            written = self._store.write(names, encrypted)
            if self._records(errand) != records:  # That purge may have finished deleting already.
                self._store.discard(names)
                return False
        return written

    def _get_pages(
        self, operation: Any, hashes: Sequence[str], slots: torch.Tensor, extra_info: Any = None
    ) -> int:
        """Return how many pages, from the first on, are now in the host pool."""
        if (errand := _errand_of(operation)) is None or (records := self._records(errand)) is None:
            return 0
        if not (names := self._find(errand, records, hashes)):
            return 0
        shapes = [entry.host_pool.get_data_page(0) for entry in self._entries]
        page = torch.empty(sum(shape.nbytes for shape in shapes), dtype=torch.uint8)
        plain, parts = page.numpy().data, page.split_with_sizes([shape.nbytes for shape in shapes])
        loaded = 0
        try:
            for stored in self._store.read(names, page.nbytes + OVERHEAD_BYTES):
                if stored is None or operation.is_terminated():
                    break
                self._cipher.decrypt(names[loaded], stored.numpy().data, plain)
                slot = int(slots[loaded * self._pool.page_size])
                for entry, part, shape in zip(self._entries, parts, shapes, strict=True):
                    entry.host_pool.set_from_flat_data_page(slot, part.view(shape.dtype))
                loaded += 1
        except DamagedPageError:
            self.rejects += 1
            # Few backends overwrite, so the page would stay a miss, with all after it.
            self._store.discard([names[loaded]])
        return loaded if self._records(errand) == records else 0

    def _records(self, errand: Errand) -> list[bytes] | None:
        return self.eraser.records(errand.share, errand.turn)

    def _find(self, errand: Errand, records: list[bytes], hashes: Sequence[str]) -> list[str]:
        """Return the names of the stored pages, from the first on. They may differ in format and period."""
        store, ttl = self._store, errand.ttl
        places: list[tuple[Naming, Callable[[list[str]], int]]] = [
            (naming, store.count) for naming in self._names.format_2(errand.share, records, ttl, time.time())
        ]
        if not records:
            count = store.count if ttl is None else functools.partial(store.count_younger, seconds=ttl)
            places.append((self._names.format_1, count))
        names: list[str] = []
        place, step, misses = 0, 1, 0
        while len(names) < len(hashes) and misses < len(places):
            naming, counter = places[place]
            further = list(map(naming, hashes[len(names) : len(names) + step]))
            names += further[: (found := counter(further))]
            if found == len(further):
                step, misses = _LOOKUP_PAGES, 0
            else:
                place, step, misses = (place + 1) % len(places), 1, 1 if found else misses + 1
        return names


def _put_with_errand(put: Callable[..., None], operation: Any, *args: Any, **kwargs: Any) -> None:
    if operation is not None:  # None wakes the thread
        operation.kvguard_errand = _ERRAND.get()
    put(operation, *args, **kwargs)


def _errand_of(operation: Any) -> Errand | None:
    errand: Errand | None = vars(operation).get("kvguard_errand")
    return errand


def _on_errand(method: Callable[[Any], Any], operation: Any) -> Any:
    with passing(_ERRAND, _errand_of(operation)):
        return method(operation)
