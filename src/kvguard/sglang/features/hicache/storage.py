"""Stands between HiCache and its storage backend, which sees only keyed names and encrypted pages.

SGLang names a page by an unkeyed hash of the previous page's name and its own tokens. Whoever can list such
names can confirm a guess of the tokens, and with small pages try them all. So names are keyed too.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheFile

from kvguard.errors import UnguardedError
from kvguard.policy import Keyring
from kvguard.policy.cipher import OVERHEAD_BYTES, DamagedPageError, PageCipher
from kvguard.sglang.flags.features import Settings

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
# None of these carries a page or a name. SGLang gets no other method of the backend.
_PASSED_ON = frozenset(
    {"clear", "close", "get_stats", "describe_l3_object_layout"}
    | {"consumes_kv_hints", "pending_kv_events", "requires_rank_local_backup"}
)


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
    return json.dumps(described, sort_keys=True, separators=(",", ":")).encode()


class EncryptedStorage:
    """Takes the backend's place in `controller`. Its methods run on SGLang's storage threads."""

    def __init__(self, controller: Any, keyring: Keyring, context: bytes) -> None:
        self._backend = controller.storage_backend
        if controller.page_set_func != controller._generic_page_set:
            raise UnguardedError(
                f"the storage backend {type(self._backend).__name__} reads the host pool itself "
                "(interface_v1), so kvguard cannot encrypt its pages"
            )
        self.rejects = 0
        """Stored pages that were there but damaged. One thread counts them."""
        self._pool = controller.storage_host_pool
        self._keyring = keyring
        self._context = context
        self._cipher = PageCipher(keyring.storage_key(), context)
        controller.storage_backend = self
        controller.page_get_func, controller.page_set_func = self._get_pages, self._set_pages

    def __getattr__(self, name: str) -> Any:
        if name not in _PASSED_ON:
            raise AttributeError(f"kvguard does not pass {name} on to the storage backend")
        return getattr(self._backend, name)

    def get_kv_hint_source(self) -> None:
        """No router is told where stored pages are."""

    def batch_exists(self, hashes: Sequence[str], extra_info: Any = None) -> int:
        """Count the stored pages.

        `extra_info` may hold SGLang's unkeyed names, so the backend does not get it.
        """
        return int(self._backend.batch_exists(self._names(hashes)))

    def _set_pages(self, hashes: Sequence[str], slots: torch.Tensor, extra_info: Any = None) -> bool:
        names, encrypted = self._names(hashes), []
        for name, slot in zip(names, slots[:: self._pool.page_size].tolist(), strict=True):
            page = self._pool.get_data_page(slot).view(torch.uint8)
            encrypted.append(
                torch.frombuffer(self._cipher.encrypt(name, page.numpy().data), dtype=torch.uint8)
            )
        return bool(self._backend.batch_set(names, encrypted))

    def _get_pages(
        self, operation: Any, hashes: Sequence[str], slots: torch.Tensor, extra_info: Any = None
    ) -> int:
        """Return how many pages, from the first on, are now in the host pool."""
        names, page = self._names(hashes), self._pool.get_dummy_flat_data_page()
        plain = page.view(torch.uint8).numpy().data
        loaded = 0
        try:
            for stored in self._read(names, page.nbytes + OVERHEAD_BYTES):
                if stored is None or operation.is_terminated():
                    break
                self._cipher.decrypt(names[loaded], stored.numpy().data, plain)
                self._pool.set_from_flat_data_page(int(slots[loaded * self._pool.page_size]), page)
                loaded += 1
        except DamagedPageError:
            self.rejects += 1
            self._discard(names[loaded])
        return loaded

    def _read(self, names: list[str], size: int) -> Iterator[torch.Tensor | None]:
        if not isinstance(self._backend, HiCacheFile):
            targets = [torch.empty(size, dtype=torch.uint8) for _ in names]
            yield from self._backend.batch_get(names, targets) or ()
            return
        target = torch.empty(size, dtype=torch.uint8)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if self._file_of(name).stat().st_size != size:
                    raise DamagedPageError("a stored page has the wrong length")
            yield self._backend.get(name, target)

    def _file_of(self, name: str) -> Path:
        return Path(self._backend.file_path, f"{self._backend._get_suffixed_key(name)}.bin")

    def _discard(self, name: str) -> None:
        """Delete a damaged page.

        The file backend never overwrites, so it would stay a miss, with all after it.
        """
        if isinstance(self._backend, HiCacheFile):
            with contextlib.suppress(OSError):
                self._file_of(name).unlink()
            if self._backend.metadata_cache is not None:
                self._backend.metadata_cache.remove(self._backend._get_suffixed_key(name))

    def _names(self, hashes: Sequence[str]) -> list[str]:
        return [self._keyring.mac("stored page", self._context, bytes.fromhex(h)).hex() for h in hashes]
