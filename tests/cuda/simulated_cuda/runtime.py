"""`torch.cuda` for one idle H100, and Gloo in place of NCCL."""

import contextlib
import functools
import types

import torch
import torch._dynamo  # it inspects `torch.cuda` when it is imported, and must find the real one
import torch.distributed

from simulated_cuda import streams, trace

PROPERTIES = types.SimpleNamespace(
    name="Simulated H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=1,  # grids are sized by this, and each program costs the interpreter milliseconds
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 << 20,
    warp_size=32,
    is_integrated=False,
    uuid="0",
    gcnArchName="",
)
_RESULTS = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_properties": PROPERTIES,
    "mem_get_info": (PROPERTIES.total_memory, PROPERTIES.total_memory),
    "graph_pool_handle": (0, 1),
    "memory_stats": {},
    "memory_snapshot": [],
    **dict.fromkeys(
        ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0
    ),
    **dict.fromkeys(["init", "set_device", "empty_cache", "reset_peak_memory_stats", "current_blas_handle"]),
    **dict.fromkeys(["manual_seed", "manual_seed_all"]),
}
_FROM_STREAMS = [
    *("Stream", "StreamContext", "Event", "CUDAGraph", "graph", "synchronize"),
    *("current_stream", "default_stream", "set_stream", "is_current_stream_capturing"),
]


def install():
    trace.start()
    cuda = vars(torch.cuda)
    cuda.update({name: _returning(result) for name, result in _RESULTS.items()})
    cuda.update({name: getattr(streams, name) for name in _FROM_STREAMS})
    cuda.update(stream=streams.StreamContext, device=_Inert, MemPool=_Inert, use_mem_pool=_Inert)
    module_of = torch.get_device_module
    torch.get_device_module = functools.cache(lambda device=None: module_of(device or "cuda"))
    for name in ("init_process_group", "new_group"):
        setattr(torch.distributed, name, _over_gloo(getattr(torch.distributed, name)))


def _returning(result):
    return lambda *_, **__: result


class _Inert(contextlib.nullcontext):
    id = (0, 1)

    def __init__(self, *_, **__):
        super().__init__()


def _over_gloo(create):
    def create_group(*args, backend=None, device_id=None, pg_options=None, **kwargs):
        with streams.as_cpu():
            return create(*args, backend="gloo", **kwargs)

    return create_group
