"""Compile every kernel ahead of time, and print its machine code's figures beside SGLang's. Needs no GPU.

    python bench/compile.py [--sm 90] [--layers gqa128-fp8 ...]

Writes bench/out/compile.json. Exits 1 if any kernel spills, or if on sm_90 a decode kernel has more
instructions in its key loop than SGLang's, or fits fewer blocks on a multiprocessor. For another Triton, put
it first on PYTHONPATH.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)  # before Triton loads: a process cannot do both

import stock
import torch
import triton
from cubin import compile_launches

from kvguard_kernels import Splits, decode_attention, extend_attention, warmup
from kvguard_kernels.testing.batches import Layer, random_batch

SHAPES = {
    "gqa64": Layer(32, 8, 64, 64),
    "gqa96": Layer(32, 8, 96, 96),
    "gqa128": Layer(32, 8, 128, 128),
    "gqa256": Layer(16, 8, 256, 256),
    "mha64": Layer(32, 32, 64, 64),
    "mha128": Layer(32, 32, 128, 128),
    "mha256": Layer(16, 16, 256, 256),
    "mla": Layer(64, 1, 576, 512),
    "gqa128-page64": Layer(32, 8, 128, 128, page_size=64),
    "mla-page64": Layer(64, 1, 576, 512, page_size=64),
    "gqa128-page3-window-cap": Layer(32, 8, 128, 128, page_size=3, window=1024, logit_cap=30.0),
}
LAYERS = {
    f"{name}-{kind}": replace(layer, fp8=kind == "fp8")
    for name, layer in SHAPES.items()
    for kind in ("bf16", "fp8")
} | {"gqa128-fp16": replace(SHAPES["gqa128"], dtype=torch.float16)}
PAGE_SIZES = (1, 64)
KINDS = ("decode", "extend", "ledger")


def compile_attention(name: str, kind: str, sm: int, with_stock: bool) -> Iterator[dict]:
    layer = LAYERS[name]
    batch = random_batch(layer, [70, 5], [9, 40] if kind == "extend" else None)
    splits = Splits.even(256 if batch.kv.is_latent else 8, 2, layer.heads, layer.value_size, batch.q.device)

    def ours() -> None:
        if kind == "extend":
            batch.attend()
        else:
            options = {"logit_cap": layer.logit_cap, "splits": splits, "dependent_launch": sm >= 90}
            decode_attention(batch.q, batch.kv, scale=layer.scale, **options)

    with mock.patch(f"kvguard_kernels.{kind}.capability", return_value=divmod(sm, 10)):
        main, *merge = compile_launches(ours, sm)
    entry = {"sm": sm, "kind": kind, "layer": name, "ours": main}
    if with_stock:
        stock.pretend_gpu(sm)
        entry["stock"] = compile_launches(lambda: stock.attend(batch, splits, sm >= 90), sm)[0]
        if kind == "decode":
            # SGLang's MHA kernel takes 64 tokens in each turn of its loop. All the other kernels take 32.
            entry["stock"]["loops"] = [
                n // (1 + (layer.heads == layer.kv_heads)) for n in entry["stock"]["loops"]
            ]
    yield entry
    yield from ({"sm": sm, "kind": "merge", "layer": name, "ours": kernel} for kernel in merge)
    if kind == "extend" and batch.kv.is_latent:
        q, v = (torch.empty((49, layer.heads, size), dtype=layer.dtype) for size in (192, 128))
        (kernel,) = compile_launches(
            lambda: extend_attention(q, q, v, batch.q_indptr, 40, None, scale=1.0), sm
        )
        yield {"sm": sm, "kind": "expanded", "layer": name, "ours": kernel}


def missed_targets(entry: dict) -> list[str]:
    ours, theirs = entry["ours"], entry.get("stock")
    missed = {"spills": ours["spill_bytes"] > 0}
    if theirs is not None and (entry["kind"], entry["sm"]) == ("decode", 90):
        missed["loop"] = max(ours["loops"]) > max(theirs["loops"])
        missed["blocks"] = ours["resident_blocks"] < theirs["resident_blocks"]
    return [target for target, failed in missed.items() if failed]


def compile_ledger(sm: int) -> Iterator[dict]:
    """Compile what a server's warm-up does, which is every variant for its page size."""
    launchers = {"states": partial(warmup.warm_states, "cpu")}
    for size in PAGE_SIZES:
        for warm in (warmup.warm_ledger, warmup.warm_windows, warmup.warm_checksums):
            launchers[f"{warm.__name__} {size}"] = partial(warm, size, "cpu")
    for name, launcher in launchers.items():
        for kernel in compile_launches(launcher, sm):
            label = "-page".join([kernel["kernel"].strip("_").removesuffix("_kernel"), *name.split()[1:]])
            yield {"sm": sm, "kind": "ledger", "layer": label, "ours": kernel}


def figures(kernel: dict | None) -> str:
    if kernel is None:
        return ""
    loops = "+".join(map(str, kernel["loops"])) or "-"
    return f"{kernel['registers']:>5} {kernel['spill_bytes']:>6} {loops:>10} {kernel['resident_blocks']:>7}"


def compile_all(options: argparse.Namespace) -> Iterator[dict]:
    for sm in options.sm:
        for kind in options.kinds:
            if kind == "ledger":
                yield from compile_ledger(sm)
                continue
            for name in options.layers:
                if sm >= 89 or not LAYERS[name].fp8:
                    yield from compile_attention(name, kind, sm, with_stock=sm in options.stock_sm)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sm", type=int, nargs="+", choices=(80, 86, 89, 90, 100), default=(80, 90, 100))
    parser.add_argument("--stock-sm", type=int, nargs="*", default=[90], help="where to compile SGLang's too")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS), metavar="LAYER")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "compile.json")
    options = parser.parse_args()
    report = {"triton": triton.__version__, "sglang": stock.use(), "kernels": []}

    columns = " regs spills       loop  blocks"
    print(f"{'':<45}{'kvguard':^31} |{'SGLang':^31}\n{'':<45}{columns} |{columns}")
    for entry in compile_all(options):
        entry["missed"] = missed_targets(entry)
        report["kernels"].append(entry)
        label = f"sm_{entry['sm']:<4}{entry['kind']:<9}{entry['layer']:<29}"
        missed = " ".join(f"MISSED {target}" for target in entry["missed"])
        print(f"{label}{figures(entry['ours'])} |{figures(entry.get('stock'))} {missed}".rstrip(), flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    return int(any(entry["missed"] for entry in report["kernels"]))


if __name__ == "__main__":
    sys.exit(main())
