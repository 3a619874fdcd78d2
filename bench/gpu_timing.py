"""The timings of bench/gpu.py.

Each launch replays from a CUDA graph, with a cold L2 cache as in a real model.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import stock
import torch

from kvguard_kernels import Splits, decode_attention
from kvguard_kernels.gate import gate
from kvguard_kernels.scrub import layout_of, scrub
from kvguard_kernels.testing.attention import relative_error
from kvguard_kernels.testing.batches import Batch, Layer, random_batch
from kvguard_kernels.testing.interpreter import repair

LAYERS = {
    "gqa128-bf16": Layer(32, 8, 128, 128),
    "gqa128-fp8": Layer(32, 8, 128, 128, fp8=True),
    "mla-bf16": Layer(64, 1, 576, 512),
    "mla-fp8": Layer(64, 1, 576, 512, fp8=True),
}
BATCHES = (1, 2, 4, 8, 16, 32, 64)
TOKENS = 8192
NEW_TOKENS = 128
ATTENTION_TARGET = 1.0
GATE_TARGET_US = 15


class Clock:
    def __init__(self, device: str) -> None:
        self.on_gpu = device == "cuda"
        self._spoiler = torch.empty(2**28 if self.on_gpu else 2**10, dtype=torch.uint8, device=device)

    def __call__(self, **launches: Callable[[], object]) -> dict[str, list[float]]:
        """Time the launches in turns. Return each one's 20th, 50th and 80th percentile, in microseconds."""
        runs = {name: self._record(launch) for name, launch in launches.items()}
        samples: dict[str, list[float]] = {name: [] for name in runs}
        deadline = time.monotonic() + 0.3
        for turn in range(200 if self.on_gpu else 2):
            if turn >= 10 and time.monotonic() > deadline:
                break
            for name, run in runs.items():
                samples[name].append(self._once(run))
        deciles = {
            name: statistics.quantiles(times, n=10, method="inclusive") for name, times in samples.items()
        }
        return {f"{name}_us": [round(cuts[i], 2) for i in (1, 4, 7)] for name, cuts in deciles.items()}

    def _record(self, launch: Callable[[], object]) -> Callable[[], object]:
        if not self.on_gpu:
            return launch
        launch()  # compiles, which a capture does not allow
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch()
        return graph.replay

    def _once(self, run: Callable[[], object]) -> float:
        # Besides emptying L2, this keeps the GPU busy while the host queues the launch.
        for _ in range(2):
            self._spoiler.zero_()
        if not self.on_gpu:
            began = time.perf_counter()
            run()
            return (time.perf_counter() - began) * 1e6
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3


def measure(rehearse: bool) -> Iterator[dict]:
    device = "cpu" if rehearse else "cuda"
    if rehearse:
        repair()
    clock = Clock(device)
    source, target = torch.zeros((2, 2**12 if rehearse else 2**30), dtype=torch.uint8, device=device)
    times = clock(copy=lambda: target.copy_(source), launch=lambda: target[:1].zero_())
    bytes_per_us = 2 * source.nbytes / times["copy_us"][1]
    right = torch.equal(source, target)
    yield {"what": "floor", "right": right, "gigabytes_per_second": round(bytes_per_us / 1e3, 1), **times}

    tokens, new_tokens = (40, 3) if rehearse else (TOKENS, NEW_TOKENS)
    for name, layer in LAYERS.items():
        if layer.fp8 and not rehearse and torch.cuda.get_device_capability() < (8, 9):
            continue
        if rehearse:
            layer = replace(layer, heads=2, kv_heads=1)
        for size in BATCHES[1:2] if rehearse else BATCHES:
            batch = random_batch(layer, [tokens] * size, device=device)
            entries = [time_attention(clock, batch)]
            if name == "gqa128-bf16":
                entries += [time_gate(clock, batch), time_scrub(clock, batch)]
            entries.append(
                time_attention(clock, random_batch(layer, [tokens] * size, [new_tokens] * size, device))
            )
            for entry in entries:
                floor_us = round(entry["bytes"] / bytes_per_us, 2)
                yield {"layer": name, "batch": size, "tokens": tokens, "floor_us": floor_us, **entry}


def time_attention(clock: Clock, batch: Batch) -> dict:
    layer, kv = batch.layer, batch.kv
    cores = torch.cuda.get_device_properties(0).multi_processor_count if clock.on_gpu else 2
    count, room = stock.split_counts(batch, cores)
    splits = Splits.even(room, len(kv.rows), layer.heads, layer.value_size, batch.q.device)
    splits.counts.fill_(count)
    early = clock.on_gpu and torch.cuda.get_device_capability() >= (9, 0)

    def ours() -> torch.Tensor:
        if batch.new is not None:
            return batch.attend()
        return decode_attention(batch.q, kv, scale=layer.scale, splits=splits, dependent_launch=early)

    error = relative_error(ours(), stock.attend(batch, splits, early))
    times = clock(ours=ours, stock=lambda: stock.attend(batch, splits, early))
    ratio = times["ours_us"][1] / times["stock_us"][1]
    return times | {
        "what": "decode" if batch.new is None else "extend",
        "bytes": len(kv.indices) * (kv.k[0].nbytes + (0 if kv.is_latent else kv.v[0].nbytes)),
        "ratio": round(ratio, 3),
        "met": ratio <= ATTENTION_TARGET,
        "error": error,
        # A flagged request skips its keys, and would look fast.
        "right": error < (0.1 if layer.fp8 else 0.01) and not kv.guard.flags.any(),
    }


def time_gate(clock: Clock, batch: Batch) -> dict:
    kv, guard = batch.kv, batch.kv.guard
    lists = kv.indices.view(len(kv.rows), -1)
    table, written = torch.cat([lists[:1] * 0, lists]).int(), lists[:, -1].clone()

    def launch() -> torch.Tensor:
        return gate(guard.tags, guard.claims, table, kv.rows, kv.ends, written, None, guard.page_size)

    times = clock(ours=launch)
    faults, _, pages = launch().unbind(2)
    return times | {
        "what": "gate",
        "bytes": lists.numel() * (table.element_size() + guard.tags[0].nbytes),
        "met": times["ours_us"][1] <= GATE_TARGET_US,
        "right": not faults.any() and int(pages.sum()) == lists.numel(),
    }


def time_scrub(clock: Clock, batch: Batch) -> dict:
    """Free all that the batch holds of one layer, beside torch's way to do the same."""
    buffers, pages = [batch.kv.k, batch.kv.v], batch.kv.indices
    layout = layout_of(buffers)
    scrub(layout, pages, len(batch.kv.k))
    right = all(int(buffer.flatten(1).any(1).sum()) == len(buffer) - len(pages) for buffer in buffers)
    times = clock(
        ours=lambda: scrub(layout, pages, len(batch.kv.k)),
        torch=lambda: [buffer.index_fill_(0, pages, 0) for buffer in buffers],
    )
    return times | {"what": "scrub", "bytes": sum(len(pages) * b[0].nbytes for b in buffers), "right": right}


def describe(entry: dict) -> str:
    if entry["what"] == "floor":
        return f"copy: {entry['gigabytes_per_second']} GB/s; an empty launch: {entry['launch_us'][1]} us"
    line = f"{entry['what']:<7}{entry['layer']:<12} batch {entry['batch']:<3}{entry['ours_us'][1]:>11.1f} us"
    line += f"   floor {entry['floor_us']:>8.1f}"
    for other in ("stock", "torch"):
        if f"{other}_us" in entry:
            line += f"   {other} {entry[f'{other}_us'][1]:>10.1f}"
    if "ratio" in entry:
        line += f"   x{entry['ratio']:.2f}"
    return line + "   MISSED" * (not entry.get("met", True)) + "   WRONG" * (not entry["right"])
