"""Keeps a kernel to one compiled variant, since a compilation stalls the scheduler for seconds.

Triton compiles a kernel again when an integer is 1 or a multiple of 16, when a pointer is aligned
differently, and when a tensor has another dtype. `unspecialized` rules out the first two, and `indices` and
`indices_in_place` the third. SGLang's lists are nearly always int64 already, and those cost nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl


def unspecialized(kernel: Callable[..., None]) -> Any:
    """Like `triton.jit`, but only constexpr arguments and dtypes select a variant."""
    parameters = inspect.signature(kernel).parameters.values()
    return triton.jit(
        kernel, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr]
    )


def indices(tensor: torch.Tensor) -> torch.Tensor:
    """Return a list that a kernel only reads as contiguous int64."""
    return tensor.long().contiguous()


@contextlib.contextmanager
def indices_in_place(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Like `indices`, for a list that the kernel changes. If it has to be copied, it is copied back."""
    wide = indices(tensor)
    yield wide
    if wide is not tensor:
        tensor.copy_(wide)
