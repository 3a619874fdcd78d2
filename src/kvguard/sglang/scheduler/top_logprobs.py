"""Each request pays for its own top logprobs.

For every prompt position in a batch, SGLang 0.5 builds a Python list as long as the batch's largest
`top_logprobs_num`. So a request for many top logprobs and a long prompt, each cheap alone, would take
gigabytes together. SGLang 1.0 keeps these values as tensors.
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
    """Call SGLang's function once for each request, with that request's own width.

    A chunk of logprobs can end inside a request. `done` is how many of the first request's positions were in
    earlier chunks, and the result is the `done` of the next chunk.
    """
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
