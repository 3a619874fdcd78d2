"""The plugin that host.py loads into its servers, ahead of kvguard's."""

import json
import os
import time

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from kvguard.sglang.hooks import attach
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scheduler import hooks

now = time.perf_counter_ns
in_hooks = 0


def register() -> None:
    hooks.HOOKS.update({target: timed(hook) for target, hook in hooks.HOOKS.items()})
    attach({"sglang.srt.managers.scheduler.Scheduler.run_event_loop": run_event_loop})


def timed(hook):
    """Count a hook's own time, without that of the function that it wraps."""

    def call(original, *args, **kwargs):
        global in_hooks

        def paused(*args, **kwargs):
            global in_hooks
            in_hooks += now()
            result = original(*args, **kwargs)
            in_hooks -= now()
            return result

        in_hooks -= now()
        result = hook(paused, *args, **kwargs)
        in_hooks += now()
        return result

    return call


def run_event_loop(original, scheduler):
    runner = scheduler.tp_worker.model_runner
    logits = torch.zeros(256, runner.model_config.vocab_size)
    runner.model.forward = lambda ids, positions, batch, **_: LogitsProcessorOutput(
        logits[: batch.batch_size]
    )
    if os.environ.get("KVGUARD_POLICY"):
        runtime = runtime_of(scheduler)
        report = torch.zeros((256, 8, 3), dtype=torch.int64)  # the shape that a GPU reports at batch 64
        runtime.guard.pools[0].splits = lambda size: 8
        runtime.guard.ledger.new_report = lambda size, splits: report[:size]
        runtime.guard.ledger._gate = lambda *_: None
        runtime.guard.ledger._untag = lambda tags, freed, *_: freed
        runtime.healer.audit_idle = lambda: None  # nothing is tagged without the gate

    run_batch, steps, last = scheduler.run_batch, [], None

    def counted(batch, *args, **kwargs):
        nonlocal last
        decoding = batch.forward_mode.is_decode()
        if last is not None and decoding:
            steps.append(
                {
                    "batch": len(batch.reqs),
                    "step": (now() - last[0]) / 1000,
                    "hooks": (in_hooks - last[1]) / 1000,
                }
            )
        if len(steps) == 100:
            with open(os.environ["PROBE_LOG"], "a") as log:
                log.writelines(json.dumps(step) + "\n" for step in steps)
            steps.clear()
        if not decoding:
            steps.clear()
        last = (now(), in_hooks) if decoding else None
        return run_batch(batch, *args, **kwargs)

    scheduler.run_batch = counted
    original(scheduler)
