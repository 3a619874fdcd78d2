"""What the trace must know of SGLang, and cannot see from the device. These change nothing that it does."""

import functools

import numpy as np

from simulated_cuda import memory, streams, trace
from simulated_cuda.imports import after_import
from simulated_cuda.trace import HOST, Mark, Work

_MOONCAKE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"


def install():
    _around("sglang.srt.managers.scheduler", "Scheduler", "run_event_loop", _serve)
    _around("sglang.srt.model_executor.model_runner", "ModelRunner", "forward", _forward)
    _around(_MOONCAKE, "MooncakeTransferEngine", "batch_transfer_sync", _send)
    _around("sglang.srt.disaggregation.common.conn", "CommonKVReceiver", "send_metadata", _offer)


def _around(module_name, class_name, name, probe):
    def patch(module):
        original = getattr(getattr(module, class_name), name)

        @functools.wraps(original)
        def probed(*args, **kwargs):
            return probe(original, *args, **kwargs)

        setattr(getattr(module, class_name), name, probed)

    after_import(module_name, patch)


def _serve(original, scheduler):
    trace.add(Mark("serving"))
    return original(scheduler)


def _forward(original, runner, forward_batch, *args, **kwargs):
    streams.forwards += 1
    trace.add(Mark("forward", forward_batch.forward_mode.name))
    try:
        return original(runner, forward_batch, *args, **kwargs)
    finally:
        trace.add(Mark("forward end"))


def _send(original, engine, session, sources, targets, sizes):
    """A network card reads pages on no stream, so only what the host has waited for comes before it."""
    runs = [(at, at + size) for at, size in zip(sources, sizes, strict=True) if memory.is_traced(at)]
    if runs:
        _transfer(*zip(*runs, strict=True), writes=False)
    return original(engine, session, sources, targets, sizes)


def _offer(original, receiver, pages, *args, **kwargs):
    """A prefill server may write these pages as soon as it is told of them."""
    pool = receiver.kv_mgr.kv_args
    sizes = np.array(pool.kv_item_lens)[:, None]
    starts = np.array(pool.kv_data_ptrs)[:, None] + sizes * pages
    if starts.size:
        _transfer(starts.ravel(), (starts + sizes).ravel(), writes=True)
    return original(receiver, pages, *args, **kwargs)


def _transfer(starts, ends, writes):
    trace.add(
        Work(HOST, "transfer", "a transfer", memory.touch_addresses(starts, ends, writes), trace.caller())
    )
