"""Checksums of pages' bytes, computed where the pages are, so that no KV is copied to the host."""

import functools
import hashlib
from collections.abc import Sequence

import torch

_BLOCK_BYTES = 1 << 24


def checksums(buffers: Sequence[torch.Tensor], pages: torch.Tensor) -> bytes:
    """Return 8 bytes for each page of each buffer, shaped [pages, ...]. Waits for the device.

    Each is the sum, modulo 2**64, of the page's 32-bit words times odd pseudo-random weights. A change to
    one word always shows. It finds accidents only: whoever can choose the bytes can make a collision.
    """
    sums = []
    for buffer in buffers:
        raw = buffer.view(torch.uint8)
        width = raw[0].numel()
        weights = _weights(width // 4, buffer.device)
        for block in torch.split(pages, max(1, _BLOCK_BYTES // width)):
            sums.append((raw[block].flatten(1).view(torch.int32) * weights).sum(1))
    return torch.cat(sums).cpu().numpy().tobytes()


@functools.cache
def _weights(count: int, device: torch.device) -> torch.Tensor:
    # Not torch's generator, whose stream may differ between the two servers that compare sums.
    stream = bytearray(hashlib.shake_128(b"kvguard checksum 1").digest(8 * count))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)
