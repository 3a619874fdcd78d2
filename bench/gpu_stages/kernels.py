"""Times each kernel beside the memory-bandwidth floor, and attention beside SGLang's Triton kernels."""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import stock
import torch

from gpu_stages.checks import time_checksums, time_gate
from gpu_stages.clock import Clock
from gpu_stages.report import Report
from kvguard_kernels import Splits, decode_attention
from kvguard_kernels.scrub import layout_of, scrub
from kvguard_kernels.testing.attention import relative_error
from kvguard_kernels.testing.batches import Batch, Layer, random_batch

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
GATE_TARGET_US, GATE_TARGET_BATCH = 15, 64


class _HostGenerator(torch.Generator):
    """The simulated device's tensors lie on the CPU, so their random numbers must come from there."""

    device = torch.device("cuda")

    def __new__(cls, device: str) -> "_HostGenerator":
        return super().__new__(cls)

    def __init__(self, device: str) -> None:
        super().__init__()


def run(report: Report, options: argparse.Namespace) -> None:
    report.note(sglang=stock.use())
    if report.simulated:
        torch.Generator = _HostGenerator
    clock = Clock(report.simulated)
    source = torch.randint(256, (2**12 if report.simulated else 2**30,), dtype=torch.uint8, device="cuda")
    target = torch.zeros_like(source)
    times = clock.replayed(launch=lambda: target[:1].zero_(), copy=lambda: target.copy_(source))
    bytes_per_us = 2 * source.nbytes / times["copy_us"][1]
    floor = {
        "what": "floor",
        "right": torch.equal(source, target),
        "gigabytes_per_second": bytes_per_us / 1e3,
    }
    report.add(
        floor | times, f"copy: {bytes_per_us / 1e3:.1f} GB/s; empty launch: {times['launch_us'][1]} us"
    )
    batches = options.batches or ((2,) if report.simulated else BATCHES)
    for entry in measure(clock, report.simulated, batches):
        entry["floor_us"] = round(entry["bytes"] / bytes_per_us, 2)
        report.add(entry, describe(entry), judge(entry))


def measure(clock: Clock, tiny: bool, batches: tuple[int, ...]) -> Iterator[dict]:
    tokens, new_tokens = (32, 3) if tiny else (TOKENS, NEW_TOKENS)
    for page_size in (1, 16):
        # Llama 3 8B in BF16
        for entry in time_checksums(clock, *((1, 64) if tiny else (32, 2048)), tokens, page_size):
            yield {"layer": f"page{page_size}", "batch": 1, "tokens": tokens, **entry}
    for name in ("gqa128-bf16", "mla-fp8") if tiny else LAYERS:
        layer = LAYERS[name]
        if layer.fp8 and torch.cuda.get_device_capability() < (8, 9):
            continue
        if tiny:
            layer = replace(layer, heads=2, kv_heads=1)
        for size in batches:
            batch = random_batch(layer, [tokens] * size, device="cuda")
            entries = [time_attention(clock, batch)]
            if name == "gqa128-bf16":
                entries += [time_gate(clock, batch), time_scrub(clock, batch)]
            batch = random_batch(layer, [tokens] * size, [new_tokens] * size, "cuda")
            for entry in (*entries, time_attention(clock, batch)):
                yield {"layer": name, "batch": size, "tokens": tokens, **entry}


def time_attention(clock: Clock, batch: Batch) -> dict:
    layer, kv = batch.layer, batch.kv
    cores = torch.cuda.get_device_properties(0).multi_processor_count
    count, room = stock.split_counts(batch, cores)
    splits = Splits.even(room, len(kv.rows), layer.heads, layer.value_size, batch.q.device)
    splits.counts.fill_(count)
    early = torch.cuda.get_device_capability() >= (9, 0)

    def ours() -> torch.Tensor:
        if batch.new is not None:
            return batch.attend()
        return decode_attention(batch.q, kv, scale=layer.scale, splits=splits, dependent_launch=early)

    error = relative_error(ours(), stock.attend(batch, splits, early))
    times = clock.replayed(ours=ours, stock=lambda: stock.attend(batch, splits, early))
    ratio = times["ours_us"][1] / times["stock_us"][1]
    return times | {
        "what": "decode" if batch.new is None else "extend",
        "bytes": len(kv.indices) * (kv.k[0].nbytes + (0 if kv.is_latent else kv.v[0].nbytes)),
        "ratio": round(ratio, 3),
        "error": error,
        # A flagged request skips its keys, and would look fast.
        "right": error < (0.1 if layer.fp8 else 0.01) and not kv.guard.flags.any(),
    }


def time_scrub(clock: Clock, batch: Batch) -> dict:
    """Free all that the batch holds of one layer, beside torch's way to do the same."""
    buffers, pages = [batch.kv.k, batch.kv.v], batch.kv.indices
    layout = layout_of(buffers)
    scrub(layout, pages, len(batch.kv.k))
    right = all(int(buffer.flatten(1).any(1).sum()) == len(buffer) - len(pages) for buffer in buffers)
    times = clock.replayed(
        ours=lambda: scrub(layout, pages, len(batch.kv.k)),
        torch=lambda: [buffer.index_fill_(0, pages, 0) for buffer in buffers],
    )
    return times | {"what": "scrub", "bytes": sum(len(pages) * b[0].nbytes for b in buffers), "right": right}


def judge(entry: dict) -> str | None:
    if "ratio" in entry:
        return "met" if entry["ratio"] <= ATTENTION_TARGET else "missed"
    if (entry["what"], entry["batch"]) == ("gate", GATE_TARGET_BATCH):
        return "met" if entry["ours_us"][1] <= GATE_TARGET_US else "missed"
    return None


def describe(entry: dict) -> str:
    line = f"{entry['what']:<8}{entry['layer']:<12} batch {entry['batch']:<3}{entry['ours_us'][1]:>11.1f} us"
    line += f"   floor {entry['floor_us']:>8.1f}"
    for other in ("stock", "torch", "host", "device"):
        if f"{other}_us" in entry:
            line += f"   {other} {entry[f'{other}_us'][1]:>10.1f}"
    return line + (f"   x{entry['ratio']:.2f}" if "ratio" in entry else "")
