"""Mooncake's store. SGLang connects to it, and kvguard moves encrypted pages through its own buffers."""

import functools
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import httpx
import torch

from kvguard.errors import UnguardedError
from kvguard.policy.cipher import DamagedPageError
from kvguard.sglang.features.hicache.store import Listed, StorageError, Store
from kvguard.sglang.hooks import Hook

PREFIX = "kvguard/"
_RECORDS = "purges/"
_NOT_FOUND = -704
_LISTING_SECONDS = 60


class MooncakeStore(Store):
    """Keys hold no model and no rank. A page's name depends on both, and a purge is for all of them."""

    deletes = True
    record_prefix = _RECORDS

    def __init__(self, backend: Any) -> None:
        from mooncake.store import ReplicateConfig

        super().__init__(backend)
        config = backend.config
        if config.standalone_storage:
            raise UnguardedError("Mooncake's standalone_storage shares the host pool with another process")
        master = config.master_server_address.rpartition(":")[0]
        self._listing = f"http://{master}:{config.master_metrics_port}/get_all_keys"
        self._client = backend.store
        self._evictable, self._pinned = ReplicateConfig(), ReplicateConfig()
        self._pinned.with_hard_pin = True
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}
        self._first_listed: dict[str, float] = {}

    def count(self, names: Sequence[str]) -> int:
        """A failed look-up is a miss for a page. For a record, a miss would undo its purge."""
        for place, answer in enumerate(self._client.batch_is_exist([PREFIX + name for name in names])):
            if answer < 0 and names[place].startswith(_RECORDS):
                raise StorageError("Mooncake's master did not say whether it has the record of a purge")
            if answer != 1:
                return place
        return len(names)

    def read(self, names: Sequence[str], size: int) -> Iterator[torch.Tensor | None]:
        buffer = self._buffer(size)
        for key in (PREFIX + name for name in names):
            if self._client.get_into(key, buffer.data_ptr(), size) == size:
                yield buffer
            elif 0 < self._client.get_size(key) != size:
                raise DamagedPageError("a stored page has the wrong length")
            else:
                return

    def write(self, names: Sequence[str], contents: Sequence[bytearray]) -> bool:
        for name, content in zip(names, contents, strict=True):
            buffer = self._buffer(len(content)).copy_(torch.frombuffer(content, dtype=torch.uint8))
            config = self._pinned if name.startswith(_RECORDS) else self._evictable
            if self._client.put_from(PREFIX + name, buffer.data_ptr(), len(content), config):
                return False
        return True

    def discard(self, names: Sequence[str]) -> None:
        for name in names:
            self._delete(name)

    def pages(self) -> Iterator[Listed]:
        """Mooncake does not tell a page's age, so that counts from when this process first listed it."""
        now, before = time.monotonic(), self._first_listed
        self._first_listed = {name: before.get(name, now) for name in self._names() if "/" not in name}
        for name, since in self._first_listed.items():
            yield Listed(name, functools.partial(float, now - since), functools.partial(self._delete, name))

    def clear(self) -> None:
        """SGLang's would remove the records, and leave the pages that were read a moment ago."""
        self._client.remove_by_regex(f"^{PREFIX}[^/]+$", True)

    def _names(self) -> list[str]:
        """List the keys, and prove with one of our own that the list is of the store that we write to."""
        marker = f"listings/{secrets.token_hex(16)}"
        self.write([marker], [bytearray(1)])
        try:
            listing = httpx.get(self._listing, timeout=_LISTING_SECONDS, trust_env=False).raise_for_status()
        finally:
            self._delete(marker)
        names = [key.removeprefix(PREFIX) for key in listing.text.splitlines() if key.startswith(PREFIX)]
        if marker not in names:
            raise StorageError("the list from Mooncake's master is not that of this store")
        return names

    def _delete(self, name: str) -> bool:
        """By force, since reading an object protects it for some seconds."""
        return self._client.remove(PREFIX + name, True) in (0, _NOT_FOUND)

    def _buffer(self, size: int) -> torch.Tensor:
        """Return this thread's buffer of that size. Mooncake moves only memory that is registered with it."""
        if (key := (threading.get_ident(), size)) not in self._buffers:
            buffer = torch.zeros(size, dtype=torch.uint8)
            if self._client.register_buffer(buffer.data_ptr(), size):
                raise StorageError("Mooncake did not register a buffer")
            self._buffers[key] = buffer
        return self._buffers[key]


def _register_nothing(original: Hook, backend: object, tensor: torch.Tensor) -> None:
    """SGLang would register the host pool, which is not encrypted, and so open it to Mooncake's peers."""


HOOKS: dict[str, Hook] = {
    "sglang.srt.mem_cache.storage.mooncake_store.mooncake_store.MooncakeBaseStore.register_buffer": (
        _register_nothing
    )
}
