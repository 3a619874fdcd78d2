"""Triton's kernels in its interpreter: the addresses that they touch, and the variants it would compile."""

import functools
import threading
import types

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter, jit

from kvguard_kernels.testing.interpreter import repair
from simulated_cuda import memory, runtime, streams, trace

_TARGET = GPUTarget("cuda", 10 * runtime.PROPERTIES.major + runtime.PROPERTIES.minor, 32)
_interpreting = threading.Lock()
_touched = {False: [], True: []}
_variants = set()


def install():
    repair()
    limits = {
        "max_shared_mem": runtime.PROPERTIES.shared_memory_per_block_optin,
        "multiprocessor_count": runtime.PROPERTIES.multi_processor_count,
    }
    driver = types.SimpleNamespace(
        get_current_target=lambda: _TARGET,
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: streams.DEVICE,
        utils=types.SimpleNamespace(get_device_properties=lambda _: limits),
    )
    triton.runtime.driver.set_active(driver)
    triton.runtime.Autotuner._bench = lambda *_, **__: [0.0]  # so the first configuration wins
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
    interpreter.InterpretedFunction.run = functools.partialmethod(
        _launch, interpreter.InterpretedFunction.run
    )
    _watch("create_masked_load", writes=False, mask_at=0)
    _watch("create_masked_store", writes=True, mask_at=1)
    _watch("create_atomic_cas", writes=True)
    _watch("create_atomic_rmw", writes=True, mask_at=1, pointers_at=1)
    _patch_language_once()
    # As on a GPU outside debug mode. The checks would make each 32-bit sum ten times slower.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def _launch(kernel, run, *args, grid, warmup, **kwargs):
    def execute():
        with _interpreting:  # the interpreter keeps the program's id in a global
            for runs in _touched.values():
                runs.clear()
            run(kernel, *args, grid=grid, warmup=False, **kwargs)
            return [
                access
                for writes, runs in _touched.items()
                if runs
                for access in memory.touch_addresses(*map(np.concatenate, zip(*runs, strict=True)), writes)
            ]

    with streams.as_cpu():
        _, specialization, options = _binder(kernel)(*args, **kwargs)
        variant = kernel.__name__, f"{specialization} {options}"
        if variant not in _variants:
            _variants.add(variant)
            trace.add(trace.Variant(*variant, trace.caller()))
        if warmup:
            return
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.numel() and memory.buffer_of(value) is None:
                raise ValueError(f"simulated CUDA: {kernel.__name__} was given a CPU tensor")
        streams.issue("kernel", kernel.__name__, execute(), execute)


@functools.cache
def _binder(kernel):
    """Return Triton's own function from a launch's arguments to what it specializes on."""
    compiled = jit.JITFunction(kernel.fn, **kernel.kwargs)
    return jit.create_function_from_signature(compiled.signature, compiled.params, make_backend(_TARGET))


def _watch(name, writes, mask_at=None, pointers_at=0):
    original = getattr(interpreter.InterpreterBuilder, name)

    def watched(builder, *args):
        pointers, *rest = args[pointers_at:]
        starts = pointers.data.ravel()
        if mask_at is not None:
            starts = starts[np.broadcast_to(rest[mask_at].data, pointers.data.shape).ravel().astype(bool)]
        if len(starts):
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            _touched[writes].append((starts, starts + width))
        return original(builder, *args)

    setattr(interpreter.InterpreterBuilder, name, watched)


def _patch_language_once():
    """The interpreter patches `triton.language` anew at each function call, which is most of its time."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
