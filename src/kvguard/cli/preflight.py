"""`kvguard check -- FLAGS`."""

import contextlib
import dataclasses
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from kvguard.cli import launch
from kvguard.cli.options import POLICY_VARIABLE
from kvguard.cli.output import print_json
from kvguard.policy import Policy
from kvguard.sglang.preflight.hardware import GPUS

_DEFAULT, _LOCAL = "h100", "local"
GPU_HELP = f"Judge FLAGS as on {', '.join(GPUS)}, or `{_LOCAL}` for this machine. The default is {_DEFAULT}."


def would_start(given: Sequence[str], policy: Policy, gpu: str | None, as_json: bool) -> bool:
    """Print the launch's level and obstacles."""
    flags = _without_model_type(launch.with_model(given))
    gpu = _hardware(gpu, launch.chosen_device(flags))
    if gpu == _LOCAL and launch.uses_cpu(flags):
        os.environ.update(launch.cpu_environment(flags))
        flags = [*launch.cpu_flags(flags), *flags]
    os.environ.pop(POLICY_VARIABLE, None)  # or kvguard's plugin would treat this process as a server
    if not os.environ.get("KVGUARD_DEBUG"):  # SGLang has much to say about a machine without a GPU
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        from kvguard.sglang.flags.obstacle import listing
        from kvguard.sglang.preflight import command
        from kvguard.sglang.versions import VERSION

        installed = command.prepare()
        report = command.judge_command([*flags, *launch.GUARD_FLAGS], policy, gpu if gpu in GPUS else None)
    report = dataclasses.replace(report, obstacles=[*installed, *report.obstacles])
    facts = {"level": report.level, "sglang": VERSION, "gpu": gpu, "pool": report.pool}
    if as_json:
        print_json(
            facts
            | {"starts": not report.obstacles, "features": report.features, "given_up": report.given_up}
            | {"obstacles": [dataclasses.asdict(obstacle) for obstacle in report.obstacles]}
        )
        return not report.obstacles
    lines = [*facts.items(), ("features", ", ".join(report.features))]
    for name, text in [*lines, *(("given up", sentence) for sentence in report.given_up)]:
        if text:
            print(f"{name:10}{text}")
    print("\n" + (listing(report.obstacles) if report.obstacles else "Nothing found stops the start."))
    return not report.obstacles


def _hardware(gpu: str | None, device: str | None) -> str:
    is_nvidia = device in (None, "cuda")
    if gpu is None:
        return _DEFAULT if is_nvidia else _LOCAL
    gpu = gpu.lower()
    if gpu not in (*GPUS, _LOCAL):
        raise typer.BadParameter(f"choose from {', '.join(GPUS)} and {_LOCAL}", param_hint="--gpu")
    if gpu != _LOCAL and not is_nvidia:
        raise typer.BadParameter("--device or SGLANG_PLATFORM asks for other hardware", param_hint="--gpu")
    return gpu


def _without_model_type(flags: list[str]) -> list[str]:
    """`sglang serve` takes this flag itself, and `kvguard serve` overrides it."""
    return [
        flag
        for before, flag in zip(["", *flags], flags, strict=False)
        if before != "--model-type" and flag.partition("=")[0] != "--model-type"
    ]
