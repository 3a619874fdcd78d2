"""The usage log: one JSON line a request, to bill from.

A thread does the writing, so neither a slow disk nor a full one holds up a request. Lines that cannot be
written wait in memory and are tried again. Processes that share the file take turns under a lock, and the
file never ends in part of a line.
"""

import fcntl
import itertools
import json
import logging
import os
import secrets
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from kvguard.errors import PolicyError
from kvguard.policy import Policy

logger = logging.getLogger(__name__)

MAX_WAITING = 200_000
"""Lines, which take about 60 MB. Further ones are counted as lost."""
_AT_ONCE = 1000


class UsageLog:
    def __init__(self, path: Path | None) -> None:
        self.enabled = path is not None
        self.error: str | None = None
        """Why the last write failed."""
        self.lost = 0
        self._path = path
        self._lines: deque[bytes] = deque()
        self._asked = False
        # At exit, Python waits for this thread to finish what it was given.
        self._writer = ThreadPoolExecutor(1, "kvguard-usage")

    @property
    def waiting(self) -> int:
        """The lines that are held up by a failed write, or by a disk that has fallen far behind."""
        return len(self._lines) if self.error is not None or len(self._lines) > _AT_ONCE else 0

    def move_to(self, path: Path | None) -> None:
        """Lines that wait go to the new file, or to the last one if there is none."""
        self.enabled, self._path = path is not None, path or self._path

    def write(self, fields: dict[str, object]) -> None:
        """ASCII escapes keep a tenant's name on its line."""
        if len(self._lines) >= MAX_WAITING:
            self.lost += 1
            return
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._lines.append(json.dumps({"time": time, "id": secrets.token_hex(16), **fields}).encode() + b"\n")
        if self.error is None:
            self.flush()

    def flush(self) -> None:
        """Have the waiting lines written. Never waits."""
        if self._lines and not self._asked:
            self._asked = True
            self._writer.submit(self._drain)

    def _drain(self) -> None:
        self._asked = False
        while self._lines and (path := self._path) is not None:
            lines = [self._lines[index] for index in range(min(len(self._lines), _AT_ONCE))]
            try:
                _append(path, lines, self._lines)
            except OSError as error:
                if self.error is None:
                    logger.error(
                        "kvguard cannot write to its usage log, and keeps trying: %s", error.strerror
                    )
                self.error = error.strerror or type(error).__name__
                return
            self.error = None


def check_usage_log(policy: Policy) -> None:
    """Raise PolicyError if the file cannot be opened. That it has no room is no reason to refuse."""
    if policy.usage_log is not None:
        try:
            os.close(_open(policy.usage_log))
        except OSError as error:
            raise PolicyError(f"usage_log: cannot write to {policy.usage_log}: {error.strerror}") from None


def _open(path: Path) -> int:
    # Opened for each write, so that rotation needs no signal.
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)


def _append(path: Path, lines: list[bytes], waiting: deque[bytes]) -> None:
    """Write as many whole lines as fit, and take those off the front of `waiting`."""
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        written = os.write(descriptor, b"".join(lines))
        whole = [end for end in itertools.accumulate(map(len, lines)) if end <= written]
        for _ in whole:
            waiting.popleft()
        if torn := written - max(whole, default=0):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - torn)
            raise OSError(0, "there is no room for another line")
    finally:
        os.close(descriptor)
