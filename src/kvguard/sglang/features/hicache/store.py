"""What kvguard needs of a storage backend, and how far SGLang's interface for backends provides it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kvguard.errors import KvguardError

RECORD_BYTES = 24
_MAX_RECORDS = 1 << 16
_RECORD_ATTEMPTS = 100

RecordNames = Callable[[int], str]
"""The names of one share's records, by their number."""


class StorageError(KvguardError):
    """The backend did not keep, or did not return, the record of a purge."""


class Listed(NamedTuple):
    name: str
    age: Callable[[], float]
    """In seconds."""
    delete: Callable[[], bool]
    """Returns whether the page is gone."""


class Store:
    """Any backend. It cannot list or delete, and need not overwrite, so each purge adds a record."""

    deletes = False
    record_prefix = ""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def count(self, names: Sequence[str]) -> int:
        """Return how many exist, from the first on."""
        return int(self.backend.batch_exists(list(names)))

    def count_younger(self, names: Sequence[str], seconds: float) -> int:
        """Like `count`, for those that are known to be younger than `seconds`."""
        return 0

    def read(self, names: Sequence[str], size: int) -> Iterator[torch.Tensor | None]:
        """Yield None, or end early, at one that is missing. Each may reuse the memory of the last."""
        targets = [torch.empty(size, dtype=torch.uint8) for _ in names]
        yield from self.backend.batch_get(list(names), targets) or ()

    def write(self, names: Sequence[str], contents: Sequence[bytearray]) -> bool:
        tensors = [torch.frombuffer(content, dtype=torch.uint8) for content in contents]
        return bool(self.backend.batch_set(list(names), tensors))

    def discard(self, names: Sequence[str]) -> None:
        """Delete these pages, if the backend can."""

    def clear(self) -> Any:
        """Delete everyone's pages."""
        return self.backend.clear()

    def pages(self) -> Iterator[Listed]:
        """List the pages of all models and ranks, if the backend `deletes`."""
        yield from ()

    def records(self, name_of: RecordNames) -> list[bytes]:
        """Return a share's records, the newest last.

        All are read every time. A backend that evicts the least recently used thus drops a purge's pages
        before its record.
        """
        names: list[str] = []
        while len(names) < _MAX_RECORDS:
            further = [
                self.record_prefix + name_of(number) for number in range(len(names), 2 * len(names) + 1)
            ]
            names += further[: (found := self.count(further))]
            if found < len(further):
                read = self.read(names, RECORD_BYTES) if names else ()
                records = [record.numpy().tobytes() for record in read if record is not None]
                if len(records) != len(names):
                    raise StorageError("the storage backend has the record of a purge, but did not return it")
                return records
        raise StorageError("the storage backend has too many records of one tenant's purges")

    def add_record(self, name_of: RecordNames, record: bytes) -> None:
        """Other ranks and servers may be taking the same number, so the record is read back."""
        records = self.records(name_of)
        for _ in range(_RECORD_ATTEMPTS):
            number = len(records)
            self.write([self.record_prefix + name_of(number)], [bytearray(record)])
            if record in (records := self.records(name_of)):
                return
            if len(records) <= number:
                break
        raise StorageError("the storage backend did not keep the record of a purge")
