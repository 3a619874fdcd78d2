"""Which CPU allocations stand for device memory or pinned memory, and which of their bytes are touched."""

import itertools
import weakref

import numpy as np

from simulated_cuda import trace
from simulated_cuda.trace import HOST, Access

_numbers = itertools.count()
_live = weakref.WeakValueDictionary()


class Buffer:
    """An attribute of a torch storage, so that all views share it and it dies with the last of them."""

    def __init__(self, storage, stream):
        self.number = next(_numbers)
        self.stream = stream
        """Where it was allocated: `HOST` for pinned memory."""
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        _live[self.number] = self
        if stream != HOST:  # torch keeps pinned memory until the copies that use it are done
            weakref.finalize(self, trace.add, trace.Free(self.number, stream)).atexit = False


def place(tensor, stream):
    storage = tensor.untyped_storage()
    storage.simulated = Buffer(storage, stream)
    return tensor


def buffer_of(tensor):
    """Return None for ordinary host memory."""
    try:
        return tensor.untyped_storage().__dict__.get("simulated")
    except (NotImplementedError, RuntimeError):  # a sparse tensor has no storage
        return None


def on_device(tensor):
    return (buffer := buffer_of(tensor)) is not None and buffer.stream != HOST


def is_pinned(tensor):
    return (buffer := buffer_of(tensor)) is not None and buffer.stream == HOST


def is_traced(address):
    return any(0 <= address - buffer.address < buffer.size for buffer in _buffers())


def touch(tensor, writes, picks=None):
    """Return the accesses to a tensor, or only to the indices that `picks` has for some dimensions."""
    buffer, width = buffer_of(tensor), tensor.element_size()
    if buffer is None or not tensor.numel():
        return []
    first = tensor.storage_offset()
    if not picks and tensor.is_contiguous():
        return [Access(buffer.number, first * width, (first + tensor.numel()) * width, writes)]
    picks, run = picks or {}, 1
    picked = (index.long().numpy() % tensor.size(dim) * tensor.stride(dim) for dim, index in picks.items())
    starts = np.ravel(first + sum(picked))
    whole = [(tensor.stride(dim), size) for dim, size in enumerate(tensor.shape) if dim not in picks]
    for stride, size in sorted(whole):
        if stride == run:
            run *= size
        elif stride:
            starts = np.add.outer(starts, np.arange(size) * stride).ravel()
    if not len(starts):
        return []
    return [Access(buffer.number, *_merge(starts * width, (starts + run) * width), writes)]


def touch_addresses(starts, ends, writes):
    """Return the accesses for runs of raw addresses. One outside all buffers raises, as a GPU may."""
    starts, ends = _merge(np.asarray(starts, np.int64), np.asarray(ends, np.int64))
    buffers = sorted(_buffers(), key=lambda buffer: buffer.address)
    places = np.searchsorted([buffer.address for buffer in buffers], starts, "right") - 1
    accesses = []
    for at in np.unique(places):
        buffer, own = buffers[at], places == at
        if at < 0 or ends[own][-1] > buffer.address + buffer.size:
            raise RuntimeError("simulated CUDA: an illegal memory access")
        accesses.append(
            Access(buffer.number, starts[own] - buffer.address, ends[own] - buffer.address, writes)
        )
    return accesses


def _buffers():
    return [buffer for reference in _live.valuerefs() if (buffer := reference()) and buffer.size]


def _merge(starts, ends):
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    gaps = starts[1:] > ends[:-1]
    return starts[np.append(True, gaps)], ends[np.append(gaps, True)]
