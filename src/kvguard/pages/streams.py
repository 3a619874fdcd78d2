"""Ordering kvguard's work on the device, and getting results back without stalling the scheduler."""

import contextlib
import copy
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt
import torch


class Fence:
    """The end of the work that a stream has so far. With no stream, as on a CPU, it is already passed."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._event = None if stream is None else stream.record_event()

    def is_passed(self) -> bool:
        """Never waits. Ranks may get different answers, so no collective may depend on this."""
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """Any thread may call this."""
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None


class Readback:
    """Copies a tensor to pinned memory on the current stream. Making one never waits."""

    def __init__(self, words: torch.Tensor) -> None:
        if words.is_cuda:
            self._words = torch.empty(words.shape, dtype=words.dtype, pin_memory=True)
            self._words.copy_(words, non_blocking=True)
        else:
            self._words = words.clone()
        self._copied = Fence(torch.cuda.current_stream(words.device) if words.is_cuda else None)

    def part(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Readback":
        """Return a view of the same copy."""
        part = copy.copy(self)
        part._words = view(self._words)
        return part

    def read(self) -> npt.NDArray[np.int64]:
        """Wait for the copy, and so for all that its stream had to do before. Any thread may call this."""
        self._copied.wait()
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
