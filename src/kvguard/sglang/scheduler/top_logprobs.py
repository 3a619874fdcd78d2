"""Each request pays for its own top logprobs.

SGLang 0.5 makes Python lists of the batch's widest `top_logprobs_num` for every prompt position in the batch.
So one wide request beside one long prompt, each cheap alone, would take gigabytes. 1.0 keeps them as tensors.
"""

from typing import Any

import torch

from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import IS_1_0

_NARROW = 32


def get_top_logprobs_chunk(
    original: Hook,
    logprobs: torch.Tensor,
    widths: list[int],
    lengths: list[int],
    values: list[object],
    indices: list[object],
    done: int,
    **options: Any,
) -> Any:
    """`done` counts the first request's positions that earlier chunks held, and so does the result."""
    if max(widths) <= _NARROW:
        return original(logprobs, widths, lengths, values, indices, done, **options)
    start = carried = 0
    for width, length in zip(widths, lengths, strict=True):
        rows = slice(start, start + max(0, length - done))
        own = {
            name: tuple(tensor[rows] for tensor in option) if isinstance(option, tuple) else option
            for name, option in options.items()
        }
        carried = original(logprobs[rows], [width], [length], values, indices, done, **own) or carried
        start, done = rows.stop, 0
    return carried


HOOKS: dict[str, Hook] = (
    {} if IS_1_0 else {"sglang.srt.layers.logprob_processor.get_top_logprobs_chunk": get_top_logprobs_chunk}
)
