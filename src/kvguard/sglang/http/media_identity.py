"""A media item is known by its namespace, its content and its shape.

SGLang encodes items of equal identity once a batch, and derives from it the token ids that key their KV.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kvguard.sglang.versions import IS_1_0


def identify(media: Any, salt: str, options: object) -> None:
    """Give each item of a processor's output its identity. This hashes features, so run it in a thread."""
    for item in media.mm_items:
        item.set_pad_value()
        spans = item.offsets or []
        # Positions are relative, or an image would change with the text before it.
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


def prepare_for_transport(original: Callable[..., Any], processor: Any, items: Any, *args: Any) -> Any:
    """A feature that is handed to the scheduler by CUDA IPC can be read only before that. 1.0 does so."""
    if not IS_1_0 and processor.use_cuda_ipc:
        for item in items:
            item.set_pad_value()
    return original(processor, items, *args)


def _shape(feature: Any) -> object:
    if isinstance(feature, list | tuple):
        return [_shape(part) for part in feature]
    return tuple(getattr(feature, "shape", ()))


def _parts(value: Any) -> Iterator[bytes]:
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
        # A handle of a transport or a decoder, which differs at each sending of the same item.
        yield type(value).__name__.encode()
