"""A simulated CUDA device, for tests. See docs/simulated-cuda.md.

Work runs at once, on the CPU, in the order in which the host issues it. Each process writes what it issued
to a trace, and `judge` works out from the trace which other orders a GPU would have been free to choose.
"""

import importlib
import multiprocessing
import os
from pathlib import Path

from simulated_cuda.imports import after_import

_SETTINGS = {
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "false",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the Rust one calls torch past Python
}


def environment(folder):
    """Return the variables that put a command on the device, with its traces in `folder`."""
    path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    Path(folder).mkdir(parents=True, exist_ok=True)
    return _SETTINGS | {"SIMULATED_CUDA": str(folder), "PYTHONPATH": os.pathsep.join(filter(None, path))}


def install():
    """Call before torch is imported. A process that never imports it pays nothing."""
    os.environ.update(_SETTINGS)
    os.environ.pop("SGLANG_PLATFORM", None)
    after_import("torch", _install)
    after_import("triton", lambda _: importlib.import_module("torch"))
    after_import("sglang", _fork)


def _install(_):
    for name in ("runtime", "kernels", "tensors", "stand_ins", "probes"):
        importlib.import_module(f"simulated_cuda.{name}").install()


def _fork(_):
    """Unlike CUDA, this device survives a fork, which saves each of SGLang's processes its imports."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
