"""Repairs BF16 and FP8 in Triton's interpreter, which computes on their raw bits and misrounds them.

This patches private parts of Triton, so it is for tests only. Conversions follow torch, with FP8
saturating as it does on a GPU.
"""

import dataclasses
import functools
from typing import Any

import torch
from triton.runtime import interpreter

# The interpreter keeps these types as unsigned integers.
_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


@functools.cache
def repair() -> None:
    """Make casts and matrix products right. The kernels do no other arithmetic in these types."""
    builder = interpreter.InterpreterBuilder
    cast, convert = builder.cast_impl, builder.create_fp_to_fp

    def repaired(original: Any) -> Any:
        def method(self: Any, source: Any, target: Any, *rounding: Any) -> Any:
            if source.dtype.scalar.name in _NARROW or target.scalar.name in _NARROW:
                return _narrow(_widen(source), target.scalar)
            return original(self, source, target, *rounding)

        return method

    def dot(self: Any, left: Any, right: Any, addend: Any, *precision: Any) -> Any:
        product = _widen(left) @ _widen(right) + _widen(addend)
        return _narrow(product, addend.dtype.scalar)

    builder.cast_impl, builder.create_fp_to_fp, builder.create_dot = repaired(cast), repaired(convert), dot
    # The interpreter spends a sixth of its time on checks for overflow, and then drops their results.
    running = interpreter.interpreter_builder
    running.options = dataclasses.replace(running.options, sanitize_overflow=running.options.debug)


def _widen(handle: Any) -> torch.Tensor:
    tensor = torch.from_numpy(handle.data.copy())
    name = handle.dtype.scalar.name
    return (tensor.view(_NARROW[name][0]) if name in _NARROW else tensor).float()


def _narrow(tensor: torch.Tensor, scalar: Any) -> Any:
    if scalar.name not in _NARROW:
        return interpreter.TensorHandle(tensor.numpy().astype(interpreter._get_np_dtype(scalar)), scalar)
    dtype, bits = _NARROW[scalar.name]
    if dtype == torch.float8_e4m3fn:
        tensor = tensor.clamp(-448, 448)
    return interpreter.TensorHandle(tensor.to(dtype).view(bits).numpy(), scalar)
