"""A media item's identity is a hash of its namespace, its content and its shape.

SGLang encodes items of equal identity only once in a batch, and derives from the identity the token ids under
which their KV is cached. So items that differ in any of the three must never have the same one.
"""

import enum
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import IS_1_0


class _Item(Protocol):
    """`MultimodalDataItem`: one image, video or recording."""

    modality: enum.Enum
    identity: bytes | None
    hash: int | None
    feature: object
    model_specific_data: dict[str, object]
    offsets: list[tuple[int, int]] | None

    def set_pad_value(self) -> None: ...

    def set_identity(self, identity: bytes) -> None: ...


class _Media(Protocol):
    """A media processor's output for one prompt."""

    mm_items: Sequence[_Item]
    mrope_positions: torch.Tensor | None
    padded_input_ids: list[int] | None

    def build_padded_input_ids(self, ids: list[int], items: Sequence[_Item]) -> list[int]: ...


def identify(media: _Media, salt: str, options: object) -> None:
    """Give each item of a processor's output its identity. This hashes features, so run it in a thread."""
    for item in media.mm_items:
        item.set_pad_value()
        spans = item.offsets or []
        # Positions count from the item's start, so that its identity does not depend on the text before it.
        positions = media.mrope_positions
        layout = [
            end - start
            if positions is None
            else positions[..., start : end + 1] - positions[..., start, None]
            for start, end in spans
        ]
        content = (item.identity, item.hash, _shape(item.feature), item.model_specific_data)
        digest = hashlib.sha256()
        for part in _parts((salt, item.modality.name, content, layout, options)):
            digest.update(b"%d:%b" % (len(part), part))
        item.set_identity(digest.digest())
    if media.padded_input_ids is not None:
        media.padded_input_ids = media.build_padded_input_ids(media.padded_input_ids, media.mm_items)


def prepare_for_transport(original: Hook, processor: Any, items: Sequence[_Item], *args: Any) -> Any:
    """Hash each feature before CUDA IPC takes it out of this process's reach. SGLang 1.0 does so itself."""
    if not IS_1_0 and processor.use_cuda_ipc:
        for item in items:
            item.set_pad_value()
    return original(processor, items, *args)


def _shape(feature: object) -> object:
    if isinstance(feature, list | tuple):
        return [_shape(part) for part in feature]
    return tuple(getattr(feature, "shape", ()))


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, dict):
        yield from _parts(sorted(value.items(), key=lambda pair: str(pair[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for part in value:
            yield from _parts(part)
    elif isinstance(value, str | bytes | int | float | None):
        yield ascii(value).encode()
    else:
        # Any other object is a transport's or a decoder's handle, which differs each time an item is sent.
        yield type(value).__name__.encode()
