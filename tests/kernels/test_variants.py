"""After the warm-up, no batch size, count, alignment or index dtype makes Triton compile anything."""

import itertools

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from kvguard_kernels import warmup
from kvguard_kernels.checksum import check_bytes, page_sums, record_sums
from kvguard_kernels.gate import gate
from kvguard_kernels.scrub import layout_of, scrub
from kvguard_kernels.states import Admissions, check_states
from kvguard_kernels.untag import untag
from kvguard_kernels.windows import check_windows

PAGE_SIZE = 4


def warm_up(device="cpu"):
    warmup.warm_ledger(PAGE_SIZE, device)
    warmup.warm_windows(PAGE_SIZE, device)
    warmup.warm_states(device)
    warmup.warm_checksums(PAGE_SIZE, device)


@pytest.fixture
def variants(monkeypatch):
    """Launch nothing, and collect the keys under which Triton would cache each launch's machine code."""
    backend, binders, keys = make_backend(GPUTarget("cuda", 90, 32)), {}, set()

    def record(kernel, *args, grid, warmup, **keywords):
        if kernel.fn not in binders:
            jitted = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
            binders[kernel.fn] = create_function_from_signature(jitted.signature, jitted.params, backend)
        _, specialization, options = binders[kernel.fn](*args, **keywords)
        keys.add((kernel.fn.__name__, str(specialization), str(options)))

    monkeypatch.setattr(InterpretedFunction, "run", record)
    monkeypatch.setattr(JITFunction, "run", record)
    return keys


def launch_everything(count, dtype, offset):
    def zeros(*shape, dtype=torch.int64):
        return torch.zeros(torch.Size(shape).numel() + offset, dtype=dtype)[offset:].view(shape)

    tags, claims, listed = zeros(count, 2), zeros(count, 5), zeros(count, dtype=dtype)
    table, pairs = zeros(count, count, dtype=torch.int32), zeros(count, 2, dtype=dtype)
    layout = layout_of([table] * count)
    for out, spans in itertools.product((None, zeros(count, 16, 3)[:, 1:2]), (None, pairs)):
        gate(tags, claims, table, listed, listed, listed, spans, PAGE_SIZE, out)
        check_windows(
            tags, tags, zeros(count * PAGE_SIZE), table, listed, listed, spans, count, PAGE_SIZE, out
        )
        check_bytes(layout, zeros(count), table, listed, [count] * count, PAGE_SIZE, out)
        for some in (None, listed):
            check_states(tags, claims, table[0], listed, some, None, out)
            check_states(
                tags, claims, table[0], listed, some, Admissions(pairs, pairs, some, some, some), out
            )
    for serial in (0, 1, 16, 2**35):
        untag(tags, listed, serial, zeros(1))
    scrub(layout, listed, count)
    page_sums(layout, listed, count)
    record_sums(layout, zeros(count), listed)


def test_the_warm_up_covers_every_variant(variants):
    warm_up()
    warmed = variants.copy()
    variants.clear()
    for arguments in itertools.product((1, 3, 16, 700), (torch.int32, torch.int64), (0, 1)):
        launch_everything(*arguments)
    assert variants == warmed and len(warmed) == 12

    warmup.warm_windows(PAGE_SIZE * 2, "cpu")
    assert len(variants - warmed) == 2


def test_the_warm_ups_own_checks_find_no_fault(device, monkeypatch):
    reports = []
    for check in (gate, check_windows, check_bytes):
        monkeypatch.setattr(warmup, check.__name__, lambda *args, check=check: reports.append(check(*args)))
    warm_up(device)
    assert len(reports) == 5 and not any(report.any() for report in reports)
