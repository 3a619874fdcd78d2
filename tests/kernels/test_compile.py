"""Every kernel compiles for real GPUs, and decode costs no more there than SGLang's kernel."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench" / "compile.py"


def compiled(tmp_path, *flags):
    # In a process of its own, since this one may be interpreting.
    out = tmp_path / "compile.json"
    run = subprocess.run([sys.executable, BENCH, "--out", out, *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads(out.read_text())["kernels"]


def assert_decode_costs_no_more(kernels, count):
    pairs = [(k["ours"], k["stock"]) for k in kernels if (k["kind"], k["sm"]) == ("decode", 90)]
    assert len(pairs) == count
    for ours, stock in pairs:
        assert ours["spill_bytes"] == 0
        assert 0 < max(ours["loops"]) <= max(stock["loops"])
        assert ours["resident_blocks"] >= stock["resident_blocks"]


def test_every_kernel_compiles_for_hopper(tmp_path):
    kernels = compiled(tmp_path, "--sm", "90", "--layers", "gqa128-fp8")
    assert {kernel["kind"] for kernel in kernels} == {"decode", "merge", "extend", "ledger"}
    assert_decode_costs_no_more(kernels, 1)


@pytest.mark.long
def test_gqa_and_mla_compile_for_every_target(tmp_path):
    kernels = compiled(tmp_path, "--layers", "gqa128-bf16", "gqa128-fp8", "mla-bf16", "mla-fp8")
    for sm, layers in {80: 2, 90: 4, 100: 4}.items():
        kinds = [kernel["kind"] for kernel in kernels if kernel["sm"] == sm]
        assert kinds.count("decode") == kinds.count("extend") == layers
        assert kinds.count("ledger") == 24
    assert_decode_costs_no_more(kernels, 4)
