"""The operator's event log: one JSON object a line, for refusals, reloads and incidents."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from pathlib import Path

from kvguard.errors import PolicyError

logger = logging.getLogger(__name__)


class EventLog:
    """Appends to `path`, or to standard error without one. Many processes may share a file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        if path is not None:
            try:
                self._append(path, b"")
            except OSError as error:
                raise PolicyError(f"event_log: cannot write to {path}: {error.strerror}") from None

    def write(self, event: str, **fields: object) -> None:
        """Callers pass no prompt, key, salt or ticket. ASCII escapes keep a tenant's text on its line."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "event": event, **fields}) + "\n"
        if self._path is not None:
            try:
                self._append(self._path, line.encode())
                return
            except OSError as error:  # a full disk must not take the server down
                logger.error("kvguard cannot write to its event log: %s", error.strerror)
        sys.stderr.write(line)
        sys.stderr.flush()

    @staticmethod
    def _append(path: Path, line: bytes) -> None:
        # Opened for each line, so that rotation needs no signal. One appending write is never interleaved.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, line)
        finally:
            os.close(descriptor)
