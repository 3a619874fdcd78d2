"""What a prefill server says about the pages that it sent, for the decode server to work out again.

A manifest is two MACs: whose prompt this is, and what the pages hold. It travels in unused words of
SGLang's metadata row, which is written after the last page.
"""

from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.constant_time import bytes_eq

from kvguard.pages.checksum import checksums
from kvguard.policy.keyring import utf8
from kvguard.sglang.scheduler import pools

FAULTS = (None, "damaged_transfer", "foreign_transfer")
"""From the least telling to the most."""

_MAC_BYTES = 16
_ROOM_BYTES = 8


def write(scheduler: Any, req: Any, slot: int) -> None:
    manifest = _origin(scheduler, req) + _content(scheduler, req, req.output_ids[0])
    _field(scheduler, slot).copy_(torch.frombuffer(bytearray(manifest), dtype=torch.uint8))


def check(scheduler: Any, req: Any, slot: int) -> int:
    """Return an index into `FAULTS`. The manifest is wiped, so that it vouches for nothing that follows."""
    field = _field(scheduler, slot)
    manifest = field.cpu().numpy().tobytes()
    field.zero_()
    if not bytes_eq(manifest[:_MAC_BYTES], _origin(scheduler, req)):
        return FAULTS.index("foreign_transfer")
    first_token = int(scheduler.disagg_metadata_buffers.output_ids[slot, 0])
    if not bytes_eq(manifest[_MAC_BYTES:], _content(scheduler, req, first_token)):
        return FAULTS.index("damaged_transfer")
    return 0


def _field(scheduler: Any, slot: int) -> torch.Tensor:
    row: torch.Tensor = scheduler.disagg_metadata_buffers.bootstrap_room[slot]
    return row.view(torch.uint8)[_ROOM_BYTES : _ROOM_BYTES + 2 * _MAC_BYTES]


def _origin(scheduler: Any, req: Any) -> bytes:
    namespace = req.kvguard.namespace
    # Under request scope each server draws a salt of its own, and keys its media markers with it.
    salt = "" if namespace.scope == "request" else namespace.salt
    prompt = np.minimum(req.origin_input_ids, scheduler.model_config.vocab_size).astype("<i8")
    fields = map(utf8, (namespace.share, salt, str(req.bootstrap_room)))
    return _mac(scheduler, "transfer origin 1", *fields, prompt.tobytes())


def _content(scheduler: Any, req: Any, first_token: int) -> bytes:
    allocator = scheduler.token_to_kv_pool_allocator
    row = scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
    pages = row[: len(req.origin_input_ids) : allocator.page_size].long() // allocator.page_size
    sums = checksums(pools.page_buffers(allocator) or (), pages)
    return _mac(scheduler, "transfer content 1", b"%d" % req.bootstrap_room, b"%d" % first_token, sums)


def _mac(scheduler: Any, label: str, *fields: bytes) -> bytes:
    return bytes(scheduler.tree_cache.setup.policy.keyring.mac(label, *fields)[:_MAC_BYTES])
