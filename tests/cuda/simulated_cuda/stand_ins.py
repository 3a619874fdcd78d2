"""CPU code in place of SGLang's compiled CUDA kernels. A kernel that has none here raises when called."""

import ctypes
import functools
import importlib.machinery
import sys
import types

import torch

from simulated_cuda import memory, streams
from simulated_cuda.imports import after_import
from simulated_cuda.trace import HOST

_KERNELS = {"weak_ref_tensor": torch.Tensor.detach, "is_arch_support_pdl": lambda: True}


def install():
    sys.meta_path.insert(0, _KernelPackages())
    after_import("sglang.kernels.jit.utils.compile.loader", _replace_jit)
    # These two ask NVIDIA's runtime, past torch.
    _set(
        "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph",
        _is_stream_capturing=lambda _: streams.is_current_stream_capturing(),
    )
    _set("sglang.srt.mem_cache.pool_host.common", _cuda_host_register=lambda t, *_: memory.place(t, HOST))
    # SGLang has Triton kernels for EAGLE's tree, which it takes only on Intel's GPUs.
    _set("sglang.kernels.ops.speculative.spec_tree", _is_xpu=True, _is_cuda=False)
    # SGLang leaves 10 GiB free beside a host pool, which is more than a small machine has.
    _set("sglang.srt.mem_cache.pool_host.base", HICACHE_HOST_MEMORY_RESERVE_BYTES=1 << 30)


def _set(module_name, **names):
    after_import(module_name, lambda module: vars(module).update(names))


def _kernel(function):
    """Register a function that does a kernel's work on the CPU and returns its accesses."""

    def launch(*args, **kwargs):
        execute = functools.partial(function, *args, **kwargs)
        with streams.as_cpu():
            streams.issue("kernel", function.__name__, execute(), execute)

    _KERNELS[function.__name__] = launch


@_kernel
def clamp_position(positions, lengths):
    positions.copy_((lengths - 1).clamp(min=0))
    return memory.touch(positions, True) + memory.touch(lengths, False)


@_kernel
def store_cache(keys, values, key_pool, value_pool, slots, limit, skipped):
    if ((slots < 0) | (slots >= limit)).any():
        raise RuntimeError("simulated CUDA: store_cache was given a slot outside the pool")
    accesses, kept = memory.touch(slots, False), slots != skipped
    for rows, pool in ((keys, key_pool), (values, value_pool)):
        pool.view(torch.uint8)[slots[kept]] = rows.view(torch.uint8)[kept]
        accesses += memory.touch(rows, False) + memory.touch(pool, True, {0: slots[kept]})
    return accesses


@_kernel
def transfer_kv_all_layer_lf_pf(
    src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices, item_size, dst_layout_dim, num_layers
):
    """HiCache's copy to the host, from a list of each layer's address."""
    accesses = memory.touch(src_indices, False) + memory.touch(dst_indices, False)
    for layers, host in ((src_k_layers, dst_k), (src_v_layers, dst_v)):
        for layer, address in enumerate(layers.tolist()[:num_layers]):
            targets = host.data_ptr() + layer * item_size + dst_indices * dst_layout_dim
            accesses += _copy(address + src_indices * item_size, targets, item_size)
    return accesses


@_kernel
def transfer_kv_per_layer_pf_lf(
    src_k, dst_k, src_v, dst_v, src_indices, dst_indices, layer_id, item_size, src_layout_dim
):
    """HiCache's copy of one layer back to the device."""
    accesses = memory.touch(src_indices, False) + memory.touch(dst_indices, False)
    for host, pool in ((src_k, dst_k), (src_v, dst_v)):
        sources = host.data_ptr() + layer_id * item_size + src_indices * src_layout_dim
        accesses += _copy(sources, pool.data_ptr() + dst_indices * item_size, item_size)
    return accesses


def _copy(sources, targets, size):
    accesses = memory.touch_addresses(sources, sources + size, False)
    accesses += memory.touch_addresses(targets, targets + size, True)
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        ctypes.memmove(target, source, size)
    return accesses


def _find(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"simulated CUDA has no stand-in for the kernel {name}")

    return _KERNELS.get(name, missing)


class _KernelPackages:
    """Every name in these packages imports. The real ones need NVIDIA's driver."""

    def find_spec(self, name, path, target=None):
        has_fallback = name == "sgl_kernel.scalar_type"
        if name.partition(".")[0] in ("sgl_kernel", "flash_mla") and not has_fallback:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _find


def _replace_jit(loader):
    build = loader.load_jit

    def load_jit(*args, **kwargs):
        if not kwargs.get("cuda_files"):
            return build(*args, **kwargs)
        names = [name for name, _ in kwargs.get("cuda_wrappers") or ()]
        if not any(name in _KERNELS for name in names):  # SGLang has a way in torch for many of these
            raise NotImplementedError(f"simulated CUDA has no stand-in for the kernels {names}")
        return types.SimpleNamespace(**{name: _find(name) for name in names})

    loader.load_jit = load_jit
