"""Notices that a policy file has changed, and decides whether a running server may take the change."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvguard.errors import PolicyError
from kvguard.policy.keyring import Keyring
from kvguard.policy.policy import Policy, fingerprint
from kvguard.policy.reading import blame, read_bytes, read_secret
from kvguard.policy.tenants import split_share


class _Stamp(NamedTuple):
    """Any write moves the change time, which no program can set. A symlink swap changes the inode."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


_Stamps = tuple[_Stamp | None, _Stamp | None]


class PolicyWatcher:
    """Call `poll` about once a second. While nothing changes it costs two `stat` calls.

    The first part of a policy is often a valid and laxer policy, so a file is read only once it has been
    left alone for `settle` seconds. That also outlasts the granularity of file times.
    """

    def __init__(self, policy: Policy, settle: float = 1.0) -> None:
        self.failing = False
        self._policy = policy
        self._settle = settle
        self._content = b""
        self._judged: _Stamps | None = None
        self._seen: _Stamps | None = None
        self._seen_at = 0.0
        self._retry_at = 0.0
        self._last_failure: tuple[str, str] | None = None
        try:
            content = read_bytes(policy.path)
        except (OSError, ValueError):
            return  # The first poll reports it.
        if fingerprint(content) == policy.fingerprint:
            self._content = content

    def poll(self) -> Policy | None:
        """The new policy, or None. Raises PolicyError once for each bad version, and sets `failing`."""
        stamps, started = self._stamps(), time.monotonic()
        retry = self.failing and started >= self._retry_at
        if (stamps == self._judged and not retry) or not self._settled(stamps):
            return None
        content = b""
        try:
            with blame(self._policy.path):
                content = read_bytes(self._policy.path)
            if self._stamps() != stamps:
                return None
            policy = self._judge(content)
        except PolicyError as error:
            # The cause may lie outside the file, so it is tried again, for a twentieth of the time at most.
            self._judged, self._retry_at = stamps, started + 20 * (time.monotonic() - started)
            failure = (fingerprint(content), str(error))
            if failure == self._last_failure:
                return None
            self.failing, self._last_failure = True, failure
            raise
        changed = self.failing or policy.fingerprint != self._policy.fingerprint
        self._policy, self._content, self._judged = policy, content, stamps
        self.failing, self._last_failure = False, None
        return policy if changed else None

    def _stamps(self) -> _Stamps:
        return _stamp(self._policy.path), _stamp(self._policy.secret_path)

    def _settled(self, stamps: _Stamps) -> bool:
        if stamps != self._seen:
            self._seen, self._seen_at = stamps, time.monotonic()
        # Watching for long enough also serves when the file is missing or its server's clock is ahead.
        if time.monotonic() - self._seen_at >= self._settle:
            return True
        latest = max(stamp.changed_ns if stamp else 0 for stamp in stamps)
        return stamps[0] is not None and time.time() - latest / 1e9 >= self._settle

    def _judge(self, content: bytes) -> Policy:
        old = self._policy
        with blame(old.path):
            if content == self._content:
                _check_secret(old, Keyring(read_secret(old.secret_path)))
                return old
            if _cut_inside_a_line(content, self._content):
                raise ValueError("looks half written: it is the last version, cut off inside a line")
        new = Policy.from_bytes(content, old.path)
        with blame(old.path):
            _check_secret(old, new.keyring)
            if problems := list(_refusals(old, new)):
                raise ValueError("\n".join(problems[:10]))
        return new


def _stamp(path: Path | None) -> _Stamp | None:
    if path is None:
        return None
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _cut_inside_a_line(content: bytes, last: bytes) -> bool:
    at_line_end = content.endswith((b"\n", b"\n\0")) or last[len(content) :][:2].lstrip(b"\0")[:1] in b"\r\n"
    return bool(content) and last.startswith(content) and not at_line_end


def _check_secret(old: Policy, keyring: Keyring) -> None:
    if not old.keyring.same_secret(keyring):
        raise ValueError("secret_file: a new secret needs a restart")


def _refusals(old: Policy, new: Policy) -> Iterator[str]:
    if new.public_prefixes != old.public_prefixes:
        yield "public_prefixes: a change needs a restart"
    if new.guard.model_dump() != old.guard.model_dump():
        yield "guard: a change needs a restart"
    before = _epochs(old)
    for (kind, id), epoch in _epochs(new).items():
        if epoch < before.get((kind, id), 0):
            yield f"epoch: fell from {before[kind, id]} to {epoch} for {kind} id {id}; it may only rise"


def _epochs(policy: Policy) -> dict[tuple[str, str], int]:
    return {(kind, id): epoch for kind, epoch, id in map(split_share, policy.shares)}
