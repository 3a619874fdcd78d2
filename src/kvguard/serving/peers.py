"""What the tokenizer workers of one server share, through a private folder.

Each running sequence holds a lock on one byte of a shared file. If a worker dies, the operating system
releases its locks, so its tenants get their places back.
"""

import atexit
import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

FOLDER_VARIABLE = "KVGUARD_WORKER_FOLDER"


def make_folder() -> None:
    """Call in the main process, before it starts the workers."""
    folder = os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="kvguard-workers-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


class Peers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = secrets.token_hex(8)
        self._locks = os.open(folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)
        # A process never blocks on its own POSIX locks, so it has to remember them.
        self._held: set[int] = set()
        self._purges = os.open(folder / "purges", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._read_to = os.fstat(self._purges).st_size

    @classmethod
    def join(cls) -> Self | None:
        """Return None if the server has only one worker."""
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder)) if folder else None

    def lock(self, offset: int) -> bool:
        """Take the lock on this byte, unless this worker or another holds it."""
        if offset in self._held:
            return False
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        self._held.add(offset)
        return True

    def unlock(self, offset: int) -> None:
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, offset)
        self._held.remove(offset)

    def announce_purge(self, identities: list[str]) -> None:
        os.write(self._purges, json.dumps([self._name, identities]).encode() + b"\n")

    def purged(self) -> set[str]:
        """The identities that other workers have purged since the last call."""
        size = os.fstat(self._purges).st_size
        if size == self._read_to:
            return set()
        *lines, partial = os.pread(self._purges, size - self._read_to, self._read_to).split(b"\n")
        self._read_to = size - len(partial)
        return {one for sender, purged in map(json.loads, lines) if sender != self._name for one in purged}

    def publish_counts(self, counts: Mapping[tuple[str, str], int]) -> None:
        draft = self._folder / f"draft-{self._name}"
        draft.write_text(json.dumps([[*key, count] for key, count in counts.items()]))
        draft.replace(self._folder / f"counts-{self._name}")

    def counts(self) -> Iterator[tuple[str, str, int]]:
        """Each worker's last counts, as name, label and count. Dead workers' stay, so no counter falls."""
        for path in self._folder.glob("counts-*"):
            yield from json.loads(path.read_text())

    def marker(self, name: str) -> Path:
        """A file whose existence every worker can see."""
        return self._folder / f"marker-{name}"
