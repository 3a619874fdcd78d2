"""SGLang's `file` backend, whose pages kvguard can also list and delete."""

import contextlib
import functools
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kvguard.policy.cipher import DamagedPageError
from kvguard.sglang.features.hicache.store import RECORD_BYTES, Listed, RecordNames, Store

RECORDS_FOLDER = "kvguard-purges"
_ENDING = ".bin"


class FileStore(Store):
    """A share has one record, which each purge replaces.

    Records are in a subfolder, where all models and ranks find them, and SGLang neither evicts nor clears.
    """

    deletes = True

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._folder = Path(backend.file_path)

    def count_younger(self, names: Sequence[str], seconds: float) -> int:
        ages = (self._age(self.backend._get_suffixed_key(name)) for name in names)
        return next((place for place, age in enumerate(ages) if age >= seconds), len(names))

    def read(self, names: Sequence[str], size: int) -> Iterator[torch.Tensor | None]:
        target = torch.empty(size, dtype=torch.uint8)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if self._file(self.backend._get_suffixed_key(name)).stat().st_size != size:
                    raise DamagedPageError("a stored page has the wrong length")
            yield self.backend.get(name, target)

    def discard(self, names: Sequence[str]) -> None:
        for name in names:
            self._delete(self.backend._get_suffixed_key(name))

    def pages(self) -> Iterator[Listed]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.endswith(_ENDING):
                    stem = entry.name.removesuffix(_ENDING)
                    age, delete = functools.partial(self._age, stem), functools.partial(self._delete, stem)
                    yield Listed(stem.partition("_")[0], age, delete)

    def records(self, name_of: RecordNames) -> list[bytes]:
        try:
            with (self._folder / RECORDS_FOLDER / name_of(0)).open("rb") as file:
                return [file.read(RECORD_BYTES)]
        except FileNotFoundError:
            return []

    def add_record(self, name_of: RecordNames, record: bytes) -> None:
        """When this returns, the record survives a loss of power."""
        folder = self._folder / RECORDS_FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{secrets.token_hex(16)}"
        try:
            draft.write_bytes(record)
            _sync(draft)
            draft.replace(folder / name_of(0))
        finally:
            draft.unlink(missing_ok=True)
        _sync(folder)
        _sync(self._folder)

    def _file(self, stem: str) -> Path:
        return self._folder / f"{stem}{_ENDING}"

    def _age(self, stem: str) -> float:
        try:
            return time.time() - self._file(stem).stat().st_mtime
        except FileNotFoundError:
            return float("inf")

    def _delete(self, stem: str) -> bool:
        try:
            self._file(stem).unlink(missing_ok=True)
        except OSError:
            return False
        self.backend._evictor.abort(stem)  # so that the file no longer counts towards the size limit
        if self.backend.metadata_cache is not None:
            self.backend.metadata_cache.remove(stem)
        return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
