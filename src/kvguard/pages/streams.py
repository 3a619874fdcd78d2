"""Ordering kvguard's work on the device, and getting results back without stalling the scheduler."""

import contextlib
import copy
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt
import torch


class Readback:
    """Copies a tensor to pinned memory on the current stream. Making one never waits."""

    def __init__(self, words: torch.Tensor) -> None:
        self.copied: torch.cuda.Event | None = None
        if words.is_cuda:
            self._words = torch.empty(words.shape, dtype=words.dtype, pin_memory=True)
            self._words.copy_(words, non_blocking=True)
            self.copied = torch.cuda.current_stream(words.device).record_event()
        else:
            self._words = words.clone()

    def part(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Readback":
        """Return a view of the same copy."""
        part = copy.copy(self)
        part._words = view(self._words)
        return part

    def read(self) -> npt.NDArray[np.int64]:
        """Wait for the copy, and so for all that its stream had to do before. Any thread may call this."""
        if self.copied is not None:
            self.copied.synchronize()
        return self._words.numpy()


@contextlib.contextmanager
def behind_forwards(forward_stream: torch.cuda.Stream | None, *inputs: torch.Tensor) -> Iterator[None]:
    """Queue the block's work after the forwards that have been launched, and before the next.

    `inputs` were made on the current stream, and nobody may change them afterwards. `forward_stream` is None
    where forwards run on the current stream, or on a CPU.
    """
    if forward_stream is None:
        yield
        return
    forward_stream.wait_stream(torch.cuda.current_stream(forward_stream.device))  # which computes the inputs
    for tensor in inputs:
        tensor.record_stream(forward_stream)
    with torch.cuda.stream(forward_stream):
        yield
