"""Sees each torch operator: what it touches, whether it makes the host wait, and where its result lies."""

import contextlib
import functools
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda import memory, streams, trace
from simulated_cuda.trace import HOST, Work

# These return a value to the host, or a tensor whose size depends on the data.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ALONG_A_DIMENSION = {"index_select", "index_copy_", "index_fill_", "index_add_"}
_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


class _Thread(threading.local):
    to_device = None


_thread = _Thread()


@contextlib.contextmanager
def allocating(on_device):
    """Say where new tensors lie. Otherwise they follow their operator's inputs."""
    outer, _thread.to_device = _thread.to_device, on_device
    try:
        yield
    finally:
        _thread.to_device = outer


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        inputs = _tensors([*args, *kwargs.values()])
        if not _thread.to_device and not any(map(memory.buffer_of, inputs)):
            return operator(*args, **kwargs)
        if _is_composite(operator):  # inference mode hands these over whole
            with self:
                return operator.decompose(*args, **kwargs)
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return result
        reads_device = any(map(memory.on_device, inputs))
        new = [t for t in _tensors([result]) if not any(t is given for given in inputs)]
        if reads_device if _thread.to_device is None else _thread.to_device:
            for tensor in new:
                if memory.buffer_of(tensor) is None:
                    memory.place(tensor, streams.current_stream().stream_id)
        if name in _NO_WORK:
            return result
        accesses = functools.partial(_accesses, operator, name, args, kwargs, new)
        if not reads_device and not _thread.to_device:
            trace.add(Work(HOST, "operator", name, accesses(), trace.caller()))
            return result

        def again():
            fresh = _tensors([operator(*args, **kwargs)])
            for captured, tensor in zip(_tensors([result]), fresh, strict=True):
                if captured is not tensor:
                    captured.copy_(tensor)
            return accesses()

        streams.issue(_kind(name, args), name, accesses(), again)
        if _waits(name, args, kwargs):
            streams.block(name)
        return result


@functools.cache
def _is_composite(operator):
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _tensors(values):
    flat = (v for value in values for v in (value if isinstance(value, list | tuple) else [value]))
    return [value for value in flat if isinstance(value, torch.Tensor)]


def _kind(name, args):
    if name != "copy_" or memory.on_device(args[0]) == memory.on_device(args[1]):
        return "operator"
    return "upload" if memory.on_device(args[0]) else "download"


def _waits(name, args, kwargs):
    if (kind := _kind(name, args)) != "operator":
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return not non_blocking or (kind == "download" and not memory.is_pinned(args[0]))
    if name in _INDEXING:
        indices, values = _tensors([args[1]]), args[2:3]
        masks = [index for index in indices if index.dtype == torch.bool]
        if masks and len(indices) == 1 and values and not memory.on_device(values[0]):
            return False  # torch turns `tensor[mask] = number` into masked_fill_
        return bool(masks) or not all(map(memory.on_device, [*indices, *values]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


def _accesses(operator, name, args, kwargs, new):
    accesses = [access for tensor in new for access in memory.touch(tensor, True)]
    if name in _SHAPE_ONLY:
        return accesses
    for at, parameter in enumerate(operator._schema.arguments):
        for tensor in _tensors([args[at] if at < len(args) else kwargs.get(parameter.name)]):
            writes = parameter.alias_info is not None and parameter.alias_info.is_write
            accesses += memory.touch(tensor, writes, _picks(name, args) if at == 0 else None)
    return accesses


def _picks(name, args):
    """Return the indices to which an operator keeps, by dimension of its first argument."""
    if name in _ALONG_A_DIMENSION and args[0].dim():
        return {args[1] % args[0].dim(): args[2]}
    if name in _INDEXING and all(index.dtype != torch.bool for index in _tensors([args[1]])):
        return {dim: index for dim, index in enumerate(args[1]) if index is not None}
    return None
