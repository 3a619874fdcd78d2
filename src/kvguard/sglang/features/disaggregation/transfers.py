"""The other server, as one end of a copy.

A prefill server writes a manifest of the pages that it sends. The decode server computes the same from what
has arrived, and compares. A manifest is two MACs: one of whose prompt this is, and one of what the pages
hold. With speculation, the second also covers the draft's first step. It travels in unused words of SGLang's
metadata row, which is written after the last page.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cryptography.hazmat.primitives.constant_time import bytes_eq

from kvguard.pages.checksum import Checksums
from kvguard.pages.copies import Check
from kvguard.pages.guard import PageGuard
from kvguard.pages.streams import Readback
from kvguard.policy.keyring import Keyring, utf8
from kvguard.sglang import versions
from kvguard.sglang.features.disaggregation.cast import Cast
from kvguard.sglang.protocols import Req
from kvguard.sglang.request_state import RequestState
from kvguard_kernels.warmup import warm_checksums

_FAULTS = (None, "damaged_transfer", "foreign_transfer")
"""The ranks agree on the highest index, so the more informative fault comes last."""

_MAC_BYTES = 16
_ROOM_BYTES = 8
_DRAFT_FIELDS = ("output_topk_p", "output_topk_index", "output_hidden_states", "output_dsa_topk_indices")

Sums = Callable[[], bytes]
"""Waits for the checksums of a row's pages."""


class Transfer(NamedTuple):
    """A request's row, as what a copy moves."""

    req: Req
    metadata_row: int = -1
    source: "Check[Transfer] | None" = None
    """On a prefill server, the check of the row that goes with the last chunk."""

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

    def __init__(self, scheduler: Any, guard: PageGuard, keyring: Keyring, cast: Cast | None) -> None:
        self._cast = cast
        self._speculates = scheduler.draft_worker is not None
        self._metadata = scheduler.disagg_metadata_buffers
        self._table: torch.Tensor = scheduler.req_to_token_pool.req_to_token
        self._checksums = [(pool, Checksums(pool.carried())) for pool in guard.pools]
        self._vocab_size: int = scheduler.model_config.vocab_size
        self._guard = guard
        self._keyring = keyring
        if self._table.is_cuda:
            warm_checksums(guard.ledger.page_size, self._table.device)

    def take(self, what: Transfer, slots: torch.Tensor) -> None:
        """Have the manifest written into `slots`, which here is the `manifest_field` and not slots of a pool.

        The checksums are queued behind the newest forward, so the transfer's thread waits for them, and not
        the scheduler. If the row has a fault, the manifest vouches for no content, and the decode server ends
        the request.
        """
        req, sums = what.req, self._sums(what.req)
        origin, room, first_token = self._origin(req), req.bootstrap_room, req.output_ids[0]

        def write() -> None:
            sound = what.source is not None and what.source.is_clean(what)
            content = (
                self._content(room, first_token, what.metadata_row, sums) if sound else bytes(_MAC_BYTES)
            )
            if req.metadata_buffer_index == what.metadata_row:  # after an abort, the row may be another's
                slots.copy_(torch.frombuffer(bytearray(origin + content), dtype=torch.uint8))

        versions.before_next_send(req.disagg_kv_sender, write)

    def launch(self, what: Transfer) -> Callable[[Transfer], Sequence[int]]:
        return functools.partial(self._verify, self._sums(what.req))

    def _verify(self, sums: Sums, what: Transfer) -> Sequence[int]:
        """The manifest is then wiped, so that it cannot vouch for a later transfer in the same row."""
        field = manifest_field(self._metadata, what.metadata_row)
        manifest = field.cpu().numpy().tobytes()
        field.zero_()
        if not bytes_eq(manifest[:_MAC_BYTES], self._origin(what.req)):
            return [_FAULTS.index("foreign_transfer")]
        first_token = int(self._metadata.output_ids[what.metadata_row, 0])
        content = self._content(what.req.bootstrap_room, first_token, what.metadata_row, sums)
        if not bytes_eq(manifest[_MAC_BYTES:], content):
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

    def _sums(self, req: Req) -> Sums:
        row = req.kv.req_pool_idx, len(req.origin_input_ids)
        if (cast := self._cast) is not None:  # which a model with a second pool cannot have
            pages = Readback(self._guard.pools[0].pages_of(*row))
            return lambda: cast.sums(pages.read())
        sums = Readback(torch.cat([checksums.of(pool.pages_of(*row)) for pool, checksums in self._checksums]))
        return lambda: sums.read().tobytes()

    def _content(self, room: int, first_token: int, metadata_row: int, sums: Sums) -> bytes:
        fields = [getattr(self._metadata, name) for name in _DRAFT_FIELDS] if self._speculates else []
        draft = [f[metadata_row].view(torch.uint8).cpu().numpy().tobytes() for f in fields if f is not None]
        return self._mac("transfer content 1", b"%d" % room, b"%d" % first_token, sums(), *draft)

    def _mac(self, label: str, *fields: bytes) -> bytes:
        return self._keyring.mac(label, *fields)[:_MAC_BYTES]
