"""The other server, as one end of a copy.

A prefill server writes a manifest of the pages that it sends. The decode server computes the same from what
has arrived, and compares. A manifest is two MACs: one of whose prompt this is, and one of what the pages
hold. It travels in unused words of SGLang's metadata row, which is written after the last page.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cryptography.hazmat.primitives.constant_time import bytes_eq

from kvguard.pages.checksum import checksums
from kvguard.pages.guard import PageGuard
from kvguard.policy.keyring import Keyring, utf8
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import Req
from kvguard.sglang.request_state import RequestState

_FAULTS = (None, "damaged_transfer", "foreign_transfer")
"""The ranks agree on the highest index, so the more informative fault comes last."""

_MAC_BYTES = 16
_ROOM_BYTES = 8


class Transfer(NamedTuple):
    """A request's row, as what a copy moves."""

    req: Req
    metadata_row: int = -1

    @property
    def request(self) -> RequestState:
        return self.req.kvguard

    @property
    def length(self) -> int:
        return self.req.kv.kv_allocated_len


def manifest_field(metadata: Any, row: int) -> torch.Tensor:
    words: torch.Tensor = metadata.bootstrap_room[row]
    return words.view(torch.uint8)[_ROOM_BYTES : _ROOM_BYTES + 2 * _MAC_BYTES]


class Manifests:
    """Writes and verifies manifests. This reads the row's pages, so the row must have been checked first."""

    def __init__(self, scheduler: Any, guard: PageGuard, keyring: Keyring) -> None:
        self._metadata = scheduler.disagg_metadata_buffers
        self._table: torch.Tensor = scheduler.req_to_token_pool.req_to_token
        self._buffers = layouts.page_buffers(scheduler.token_to_kv_pool_allocator) or ()
        self._vocab_size: int = scheduler.model_config.vocab_size
        self._guard = guard
        self._keyring = keyring

    def take(self, what: Transfer, slots: torch.Tensor) -> None:
        """Write the manifest into `slots`, which here is the `manifest_field` and not slots of a pool."""
        manifest = self._origin(what.req) + self._content(what.req, what.req.output_ids[0])
        slots.copy_(torch.frombuffer(bytearray(manifest), dtype=torch.uint8))

    def faults(self, what: Transfer) -> Sequence[int]:
        """Verify the manifest.

        It is then wiped, so that it cannot vouch for a later transfer in the same row.
        """
        field = manifest_field(self._metadata, what.metadata_row)
        manifest = field.cpu().numpy().tobytes()
        field.zero_()
        if not bytes_eq(manifest[:_MAC_BYTES], self._origin(what.req)):
            return [_FAULTS.index("foreign_transfer")]
        first_token = int(self._metadata.output_ids[what.metadata_row, 0])
        if not bytes_eq(manifest[_MAC_BYTES:], self._content(what.req, first_token)):
            return [_FAULTS.index("damaged_transfer")]
        return [0]

    def contain(self, what: Transfer, faults: Sequence[int]) -> bool:
        if kind := _FAULTS[faults[0]]:
            self._guard.claims.fail(what.request, kind)
        return kind is None

    def _origin(self, req: Req) -> bytes:
        namespace = req.kvguard.namespace
        # Under request scope each server draws a salt of its own, and keys its media markers with it.
        salt = "" if namespace.scope == "request" else namespace.salt
        prompt = np.minimum(req.origin_input_ids, self._vocab_size).astype("<i8")
        fields = map(utf8, (namespace.share, salt, str(req.bootstrap_room)))
        return self._mac("transfer origin 1", *fields, prompt.tobytes())

    def _content(self, req: Req, first_token: int) -> bytes:
        size = self._guard.ledger.page_size
        pages = self._table[req.kv.req_pool_idx, : len(req.origin_input_ids) : size].long() // size
        sums = checksums(self._buffers, pages)
        return self._mac("transfer content 1", b"%d" % req.bootstrap_room, b"%d" % first_token, sums)

    def _mac(self, label: str, *fields: bytes) -> bytes:
        return self._keyring.mac(label, *fields)[:_MAC_BYTES]
