"""Purge and expiry in storage, on a thread of their own.

A purge puts a random record into the storage. The names of a share's pages depend on its records, which are
read before every use, so no server finds the earlier pages again. Then the pages are deleted, if they can be.
"""

import contextlib
import functools
import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from kvguard.errors import type_and_place
from kvguard.policy import CacheSettings
from kvguard.sglang.features.hicache.names import PERIODS, Names
from kvguard.sglang.features.hicache.store import RECORD_BYTES, Store

logger = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
MIN_SWEEP_SECONDS, MAX_SWEEP_SECONDS = 1.0, 600.0
_REST_PER_SWEEP = 20
"""However large the storage, sweeps take at most one part in this many of the time."""
_TIME_BYTES = 8


class Progress(NamedTuple):
    """The state of some shares' purges. All are numbers, so that ranks can take the highest."""

    unfinished: int = 0
    unrecorded: int = 0
    unsearched: int = 0
    """Whether the pages could not be listed."""
    undeleted: int = 0
    unlabelled: int = 0
    """Pages that may be anyone's."""


def time_of(records: Sequence[bytes]) -> float:
    """Return when the last purge was, in seconds since 1970."""
    return int.from_bytes(records[-1][:_TIME_BYTES], "big") / 1e6 if records else -math.inf


class Eraser:
    """The scheduler's thread may call all but `records` and `close`: the lock is never held during I/O.

    A share's `turn` counts this process's purges of it. Work that was queued in an earlier turn is dropped,
    and so is all work while a purge is unfinished or unrecorded.
    """

    def __init__(self, store: Store, names: Names, writes: bool) -> None:
        """`writes` is False on a rank for which another rank stores the pages."""
        self._store, self._names, self._writes = store, names, writes
        self._changed = threading.Condition()
        self._turns: Counter[str] = Counter()
        self._due: set[str] = set()
        self._outcomes: dict[str, tuple[int, Progress]] = {}
        """Each share's last finished purge, with its turn."""
        self._writing: list[str] = []
        self._records_seen: dict[str, int] = {}
        self._listed: Mapping[str, CacheSettings] = {}
        self._unlisted_ttl: float | None = None
        self._sweep_seconds = math.inf
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kvguard-eraser", daemon=True)
        self._thread.start()

    def configure(self, listed: Mapping[str, CacheSettings], unlisted: CacheSettings | None) -> None:
        """Take a policy's settings. A share that has left is purged, since a newcomer may get its name."""
        self.purge(self._listed.keys() - listed.keys())
        ttls = [settings.idle_ttl for settings in (*listed.values(), unlisted) if settings]
        shortest = min(filter(None, ttls), default=None)
        with self._changed:
            self._listed, self._unlisted_ttl = listed, unlisted.idle_ttl if unlisted else None
            self._sweep_seconds = math.inf
            if shortest is not None and self._writes and self._store.deletes:
                self._sweep_seconds = min(max(shortest / PERIODS, MIN_SWEEP_SECONDS), MAX_SWEEP_SECONDS)
            self._changed.notify_all()

    def purge(self, shares: Collection[str]) -> None:
        with self._changed:
            self._turns.update(iter(shares))
            self._due.update(shares)
            self._changed.notify_all()

    def turn(self, share: str) -> int:
        return self._turns[share]

    def progress(self, shares: Collection[str]) -> Progress:
        each = [self._progress(share) for share in shares]
        return Progress(*map(max, zip(Progress(), *each, strict=True))) if each else Progress()

    def _progress(self, share: str) -> Progress:
        turn, outcome = self._outcomes.get(share, (0, Progress()))
        return outcome if turn == self._turns[share] else Progress(unfinished=1)

    def records(self, share: str, turn: int) -> list[bytes] | None:
        """Read the share's records. None means that work of this turn must not use the storage."""
        progress = self._progress(share)
        if progress.unfinished or progress.unrecorded or turn != self._turns[share]:
            return None
        seen = self._records_seen.get(share, 0)
        records = self._store.records(functools.partial(self._names.record, share))
        if len(records) < seen:  # The storage has lost one, and may still have the pages from before it.
            self._records_seen.pop(share, None)
            self.purge([share])
            return None
        if records:
            self._records_seen[share] = len(records)
        return records

    @contextlib.contextmanager
    def writing(self, share: str) -> Iterator[None]:
        """A purge of the share waits for this block before it deletes."""
        with self._changed:
            self._writing.append(share)
        try:
            yield
        finally:
            with self._changed:
                self._writing.remove(share)
                if self._progress(share).unfinished:
                    self._changed.notify_all()

    def close(self) -> None:
        """Stop, once the purges that were asked for have been tried."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(RETRY_SECONDS)

    def _run(self) -> None:
        swept_at, rest = -MAX_SWEEP_SECONDS, 0.0
        unrecorded: list[str] = []
        retry_at = math.inf
        while True:
            with self._changed:
                sweep_at, now = swept_at + max(self._sweep_seconds, rest), time.monotonic()
                if now >= retry_at or self._due:
                    self._due.update(unrecorded)
                turns = {share: self._turns[share] for share in self._due}
                self._due.clear()
                if not turns and self._closed:
                    return
                if not turns and now < sweep_at:
                    self._changed.wait(min(sweep_at - now, retry_at - now, MAX_SWEEP_SECONDS))
                    continue
            if turns:
                unrecorded = self._erase(turns)
                retry_at = time.monotonic() + RETRY_SECONDS if unrecorded else math.inf
            else:
                self._expire()
                swept_at = time.monotonic()
                rest = (swept_at - now) * _REST_PER_SWEEP

    def _erase(self, turns: Mapping[str, int]) -> list[str]:
        """Return the shares whose purge could not be recorded."""
        unrecorded = {share for share in turns if self._writes and not self._record(share)}
        with self._changed:
            self._changed.wait_for(lambda: turns.keys().isdisjoint(self._writing))
        outcome = self._delete(turns) if self._writes else Progress()
        for share, turn in turns.items():
            self._outcomes[share] = turn, outcome._replace(unrecorded=int(share in unrecorded))
        return list(unrecorded)

    def _record(self, share: str) -> bool:
        now = (time.time_ns() // 1000).to_bytes(_TIME_BYTES, "big")
        record = now + secrets.token_bytes(RECORD_BYTES - _TIME_BYTES)
        name_of = functools.partial(self._names.record, share)
        try:
            self._store.add_record(name_of, record)
            self._records_seen[share] = len(self._store.records(name_of))
        except Exception as error:
            logger.error("kvguard: the storage did not take the record of a purge: %s", type_and_place(error))
            return False
        return True

    def _delete(self, shares: Collection[str]) -> Progress:
        """Delete these shares' pages, and those of their earlier epochs."""
        epochs = {label.owner: label.epoch for label in sorted(map(self._names.label, shares))}
        undeleted = unlabelled = 0
        try:
            for page in self._store.pages():
                if (label := self._names.label_in(page.name)) is None:
                    unlabelled += 1
                elif label.epoch <= epochs.get(label.owner, -1):
                    undeleted += not page.delete()
        except Exception as error:
            logger.error("kvguard: a purge could not list the stored pages: %s", type_and_place(error))
            return Progress(unsearched=1)
        return Progress(unsearched=int(not self._store.deletes), undeleted=undeleted, unlabelled=unlabelled)

    def _expire(self) -> None:
        listed, unlisted_ttl = self._listed, self._unlisted_ttl
        ttls = {self._names.label(share).owner: one.idle_ttl for share, one in listed.items() if one.idle_ttl}
        try:
            for page in self._store.pages():
                if (label := self._names.label_in(page.name)) is not None:
                    ttl = unlisted_ttl if label.unlisted else ttls.get(label.owner)
                    if ttl is not None and page.age() >= ttl:
                        page.delete()
        except Exception as error:
            logger.error("kvguard: expiry could not list the stored pages: %s", type_and_place(error))
