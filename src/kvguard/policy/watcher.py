"""Notices that a policy file has changed, and decides whether a running server may take the change."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kvguard.errors import PolicyError
from kvguard.policy.cuts import is_plainly_cut, omissions
from kvguard.policy.departures import Departures
from kvguard.policy.keyring import Keyring
from kvguard.policy.policy import Policy, fingerprint
from kvguard.policy.reading import blame, kept_from_collector, read_bytes, read_secret
from kvguard.policy.rereading import reread
from kvguard.policy.tenants import split_share
from kvguard.policy.tightening import tighten

_TIMER_SLACK = 0.01
"""An event loop's timer may fire a little early."""


class _Stamp(NamedTuple):
    """Any write moves the change time, which no program can set. A symlink swap changes the inode."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


_Stamps = tuple[_Stamp | None, ...]


class PolicyWatcher:
    """Call `poll` about once a second. While nothing changes it costs one `stat` call a file.

    A file is read only once it has been left alone for `settle` seconds, which outlasts most writers
    and the granularity of file times. `vet` may refuse a changed policy by raising PolicyError.
    """

    def __init__(
        self, policy: Policy, settle: float = 1.0, vet: Callable[[Policy], object] = lambda policy: None
    ) -> None:
        self.policy = policy
        """The policy in force: the last file that was accepted in full, as refused files tightened it."""
        self.failing = False
        self.departures = Departures()
        self._whole = policy
        self._tools_files = policy.tools_files
        """Those of the last file that loaded, since mending one of them may get that file accepted."""
        self._settle, self._vet = settle, vet
        self._offered: Policy | None = None
        self._judged: _Stamps | None = None
        self._seen: _Stamps | None = None
        self._seen_at = self._settles_at = 0.0
        self._retry_at = math.inf
        self._last_failure: tuple[str, str] | None = None

    @property
    def tightened(self) -> bool:
        return self.policy is not self._whole

    def pause(self, longest: float) -> float:
        """Seconds until the next poll: `longest`, unless a changed file can be read sooner."""
        left = self._settles_at - time.monotonic()
        return left if 0 < left < longest else longest

    def poll(self) -> Policy | None:
        """The new policy, or None. Raises PolicyError once for each bad version, and sets `failing`.

        Even after an error, `policy` has taken on whatever the bad version tightens.
        """
        if (policy := self.offer()) is not None:
            self.accept(policy)
        return policy

    def offer(self) -> Policy | None:
        """As `poll`, but the caller decides: it goes on with `accept` or `refuse`."""
        stamps, started = self._stamps(), time.monotonic()
        if (stamps == self._judged and started < self._retry_at) or not self._settled(stamps):
            return None
        content = b""
        try:
            with blame(self._whole.path):
                content = read_bytes(self._whole.path)
            if self._stamps() != stamps:
                return None
            with kept_from_collector():
                policy = self._judge(content)
        except PolicyError as error:
            # The cause may lie outside the file, so it is tried again. Retries take at most 5% of the time.
            self._judged, self._retry_at = stamps, started + 20 * (time.monotonic() - started)
            failure = (fingerprint(content), str(error))
            if failure == self._last_failure:
                return None
            self.failing, self._last_failure, self._offered = True, failure, None
            self.take_tightenings(content)
            raise
        self._judged, self._retry_at, self._last_failure = stamps, math.inf, None
        if policy is self.policy and not self.failing and self._offered is None:
            return None
        self._offered = policy
        return policy

    def accept(self, policy: Policy) -> None:
        self._put_in_force(policy)
        self._whole, self.failing, self._offered = policy, False, None

    def refuse(self, policy: Policy) -> None:
        self.failing, self._offered = True, None
        self.take_tightenings(policy.content)

    def take_tightenings(self, content: bytes) -> None:
        restored = content == self._whole.content
        self._put_in_force(self._whole if restored else tighten(self.policy, content))

    def _put_in_force(self, policy: Policy) -> None:
        if policy is not self.policy:
            with kept_from_collector():
                self.departures.follow(self.policy, policy, self._whole)
            self.policy = policy

    def _stamps(self) -> _Stamps:
        whole = self._whole
        return tuple(map(_stamp, (whole.path, whole.secret_path, *self._tools_files)))

    def _settled(self, stamps: _Stamps) -> bool:
        if stamps != self._seen:
            self._seen, self._seen_at = stamps, time.monotonic()
        # Unchanged stamps are proof enough, also if the file is missing or its file server's clock is ahead.
        quiet = time.monotonic() - self._seen_at
        if stamps[0] is not None:
            quiet = max(quiet, time.time() - max(stamp.changed_ns for stamp in stamps if stamp) / 1e9)
        self._settles_at = time.monotonic() + self._settle - quiet + _TIMER_SLACK
        return quiet >= self._settle

    def _judge(self, content: bytes) -> Policy:
        whole = self._whole
        with blame(whole.path):
            if content == whole.content and not whole.tools_files:
                _check_secret(whole, Keyring(read_secret(whole.secret_path)))
                return whole
            if is_plainly_cut(content, whole):
                raise ValueError("looks half written: it is the start of the last version")
        new = reread(whole, content)
        self._tools_files = new.tools_files
        with blame(whole.path):
            _check_secret(whole, new.keyring)
            if new.fingerprint == whole.fingerprint and content == whole.content:
                return whole
            found = itertools.chain(
                _refusals(whole, new, self.departures), omissions(self.policy, whole, self.departures, new)
            )
            if problems := list(itertools.islice(found, 10)):
                raise ValueError("\n".join(problems))
        self._vet(new)
        return new


def _stamp(path: Path | None) -> _Stamp | None:
    if path is None:
        return None
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _check_secret(old: Policy, keyring: Keyring) -> None:
    if not old.keyring.same_secret(keyring):
        raise ValueError("secret_file: a new secret needs a restart")


def _refusals(old: Policy, new: Policy, departures: Departures) -> Iterator[str]:
    if new.guard.model_dump(exclude={"on_violation"}) != old.guard.model_dump(exclude={"on_violation"}):
        yield "guard: a change needs a restart"
    # A share that both have is at the same epoch in both.
    before = _epochs(
        [
            *(share for share in old.roster.shares if share not in new.roster.shares),
            *departures.returning_to(new),
        ]
    )
    if not any(before.values()):
        return
    for (kind, id), epoch in _epochs(new.shares).items():
        if epoch < before.get((kind, id), 0):
            yield f"epoch: fell from {before[kind, id]} to {epoch} for {kind} id {id}; it may only rise"


def _epochs(shares: Iterable[str]) -> dict[tuple[str, str], int]:
    return {(kind, id): epoch for kind, epoch, id in map(split_share, shares)}
