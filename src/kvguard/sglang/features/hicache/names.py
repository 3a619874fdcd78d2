"""The names under which storage sees pages and the records of purges. docs/hicache.md specifies them.

SGLang names a page by an unkeyed hash of the previous page's name and its own tokens. Whoever can list such
names can confirm a guess of the tokens, and with small pages try them all. So names are keyed.

A page decrypts only under its name, so storage cannot change what the name depends on: the purges before it,
and when it was stored.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cryptography.hazmat.primitives.constant_time import bytes_eq

from kvguard.policy import Keyring
from kvguard.policy.keyring import utf8
from kvguard.policy.tenants import split_share

Naming = Callable[[str], str]
"""From SGLang's hash of a page to its name."""

PERIODS = 4
"""A time to live is cut into this many periods. A page is looked for under the name of each."""

_NAME = re.compile(r"[0-9a-f]{64}")
_LISTED, _UNLISTED = b"kvg2", b"kvgu"
_LAST_EPOCH = 2**32 - 1


class Label(NamedTuple):
    """Whose a page is. Its name holds this under a mask of its own, so no two names can be linked."""

    owner: bytes
    """The same for all epochs of a tenant or group."""
    epoch: int
    unlisted: bool


class Names:
    def __init__(self, keyring: Keyring, context: bytes) -> None:
        self._mac, self._context = keyring.mac, context

    def format_1(self, page_hash: str) -> str:
        return self._mac("stored page", self._context, bytes.fromhex(page_hash)).hex()

    def format_2(self, share: str, records: Sequence[bytes], ttl: float | None, now: float) -> list[Naming]:
        """Return the naming for a page that is stored now, then those of earlier pages that still live."""
        periods = [""]
        if ttl is not None:
            length = max(1, int(ttl * 1000))
            current = int(now * 1000) * PERIODS // length
            periods = [f"{length}/{current - age}" for age in range(PERIODS)]
        owner, epoch, unlisted = self.label(share)
        label = owner + epoch.to_bytes(4, "big") + (_UNLISTED if unlisted else _LISTED)

        def naming(period: str) -> Naming:
            series = self._mac("stored series", self._context, period.encode(), *records)

            def name(page_hash: str) -> str:
                head = self._mac("stored page 2", series, bytes.fromhex(page_hash))[:16]
                return (head + self._mask(head, label)).hex()

            return name

        return [naming(period) for period in periods]

    def record(self, share: str, number: int) -> str:
        """It has no context, since a purge is for every model and rank."""
        return self._mac("purge record", utf8(share), str(number).encode()).hex()

    def label(self, share: str) -> Label:
        kind, epoch, id = split_share(share)
        owner = self._mac("stored owner", kind.encode(), utf8(id))[:8]
        return Label(owner, min(epoch, _LAST_EPOCH), kind == "unlisted")

    def label_in(self, name: str) -> Label | None:
        """Return None for a name of format 1, of another secret, or of something else."""
        if not _NAME.fullmatch(name):
            return None
        raw = bytes.fromhex(name)
        label = self._mask(raw[:16], raw[16:])
        unlisted = bytes_eq(label[12:], _UNLISTED)
        if not unlisted and not bytes_eq(label[12:], _LISTED):
            return None
        return Label(label[:8], int.from_bytes(label[8:12], "big"), unlisted)

    def _mask(self, head: bytes, label: bytes) -> bytes:
        mask = self._mac("stored label", head)[:16]
        return (int.from_bytes(label, "big") ^ int.from_bytes(mask, "big")).to_bytes(16, "big")
