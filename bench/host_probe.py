"""The plugin that host.py loads into its servers. It takes the device's work out, and leaves the host's."""

import os
from types import SimpleNamespace

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from kvguard.pages import Scrubber
from kvguard.sglang.hooks import attach
from kvguard.sglang.runtime import runtime_of
from kvguard_kernels.gate import gate
from kvguard_kernels.scrub import scrub
from kvguard_kernels.untag import untag

H100_PROGRAMS = 4 * 132


def register() -> None:
    attach({"sglang.srt.managers.scheduler.Scheduler.run_event_loop": run_event_loop})


def launch_nothing() -> None:
    """Triton binds the arguments and looks the kernel up as ever. Only its call of the driver is left out."""
    target = GPUTarget("cuda", 90, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    kernel = SimpleNamespace(run=lambda *_: None, launch_metadata=lambda *_: None)
    kernel.function = kernel.packed_metadata = None
    JITFunction._do_compile = lambda self, key, *_: self.device_caches[0][0].setdefault(key, kernel)


def run_event_loop(original, scheduler):
    runner = scheduler.tp_worker.model_runner
    logits = torch.zeros(256, runner.model_config.vocab_size)
    runner.model.forward = lambda ids, positions, batch, **_: LogitsProcessorOutput(
        logits[: batch.batch_size]
    )
    if os.environ.get("KVGUARD_POLICY"):
        launch_nothing()
        runtime = runtime_of(scheduler)
        ledger = runtime.guard.ledger
        runtime.guard.pools[0].splits = lambda size: max(1, min(32, H100_PROGRAMS // size))
        ledger.new_report = lambda size, splits: ledger.tags.new_zeros((size, splits, 3))
        ledger._gate = gate
        ledger._untag = lambda tags, pages, *rest: (untag(tags, pages, *rest), pages)[1]
        Scrubber.scrub = lambda self, pages: scrub(self._layout, pages, self._num_pages)
        runtime.healer.audit_idle = lambda: None  # nothing is tagged, since no kernel runs
    original(scheduler)
