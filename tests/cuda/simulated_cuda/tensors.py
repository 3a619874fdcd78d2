"""Makes the CPU tensors that stand for device memory answer, move and refuse as CUDA tensors do."""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulated_cuda import memory, operators, streams, trace
from simulated_cuda.trace import HOST, Lend, Work

_ANSWERS = {
    Tensor.device.__get__: streams.DEVICE,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_python_operators = {}


def install():
    register, run_thread = torch.library.Library.impl, threading.Thread._bootstrap_inner

    def impl(library, name, function, *args, **kwargs):
        if library.ns == "sglang":
            _python_operators[f"sglang::{name}"] = function
        return register(library, name, function, *args, **kwargs)

    def run_on_device(thread):
        with Tensors(), operators.Operators():  # torch keeps its modes by thread
            run_thread(thread)

    torch.library.Library.impl, threading.Thread._bootstrap_inner = impl, run_on_device
    Tensor.record_stream = _record_stream  # torch's own parses its argument before any mode is asked
    Tensors().__enter__()
    operators.Operators().__enter__()


class Tensors(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _ANSWERS:
            return _ANSWERS[function] if memory.on_device(args[0]) else function(*args)
        if function in _METHODS:
            return _METHODS[function](*args, **kwargs)
        if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            name = getattr(function, "overloadpacket", function)._qualified_op_name
            if name in _python_operators:  # registered for CUDA alone, so torch would not find it
                with self:
                    return _python_operators[name](*args, **kwargs)
        if kwargs.get("pin_memory"):
            return memory.place(function(*args, **kwargs | {"pin_memory": False}), HOST)
        device = kwargs.get("device")
        if function is Tensor.new_tensor and device is None and memory.on_device(args[0]):
            device = streams.DEVICE
        if device is None or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        to_device = torch.device(device).type == "cuda" if not isinstance(device, int) else True
        kwargs = kwargs | {"device": "cpu"} if to_device else kwargs
        if function in _FROM_DATA:
            made = function(*args, **kwargs)
            return _move(made, to_device, made.dtype, non_blocking=False)
        with operators.allocating(to_device):
            return function(*args, **kwargs)


def _move(tensor, to_device, dtype, non_blocking, **options):
    if to_device == memory.on_device(tensor):
        return tensor.to(dtype, **options)
    with operators.allocating(to_device):
        moved = torch.empty_like(tensor, dtype=dtype)
    if non_blocking and not to_device:
        memory.place(moved, HOST)
    return moved.copy_(tensor, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(*args, **kwargs)
    like = args[0] if args and isinstance(args[0], Tensor) else tensor if device is None else None
    to_device = device.type == "cuda" if like is None else memory.on_device(like)
    options = {"copy": copy, "memory_format": layout or torch.preserve_format}
    return _move(tensor, to_device, dtype or tensor.dtype, non_blocking, **options)


def _cpu(tensor):
    return _move(tensor, False, tensor.dtype, non_blocking=False)


def _cuda(tensor, device=None, non_blocking=False):
    return _move(tensor, True, tensor.dtype, non_blocking)


def _pin_memory(tensor):
    return tensor if memory.is_pinned(tensor) else memory.place(tensor.clone(), HOST)


def _numpy(tensor, force=False):
    if memory.on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _read(_cpu(tensor), "numpy", force=force)


def _read(tensor, name, **options):
    with streams.as_cpu():
        if accesses := memory.touch(tensor, False):
            trace.add(Work(HOST, "operator", name, accesses, trace.caller()))
        return getattr(tensor, name)(**options)


def _record_stream(tensor, stream):
    trace.add(Lend(memory.buffer_of(tensor).number, stream.stream_id, trace.caller()))


def _pad_sequence(sequences, *args):
    with operators.allocating(memory.on_device(sequences[0])):  # it allocates in C++, from no input
        return torch._C._nn.pad_sequence(sequences, *args)


_METHODS = {
    torch._C._nn.pad_sequence: _pad_sequence,
    Tensor.to: _to,
    Tensor.cpu: _cpu,
    Tensor.cuda: _cuda,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: memory.is_pinned,
    Tensor.numpy: _numpy,
    Tensor.tolist: lambda tensor: _read(_cpu(tensor), "tolist"),
}
