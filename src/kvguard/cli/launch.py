"""What `kvguard serve` makes of the user's flags. `kvguard check` judges the same."""

import os
from collections.abc import Sequence

import typer

from kvguard.errors import UnguardedError

MODEL_FLAGS = ("--model-path", "--model")
GUARD_FLAGS = ("--radix-cache-backend", "kvguard")
"""They go last, so that they win over an abbreviated flag or a --config file."""

_CPU_PLATFORM = "kvguard_cpu"
_CPU_POOL_TOKENS = 8192


def with_model(given: Sequence[str]) -> list[str]:
    """The flags, with a model that was given bare behind its flag."""
    flags = list(given)
    if flags and not flags[0].startswith("-"):
        flags.insert(0, "--model-path")
    if value(flags, *MODEL_FLAGS, "--config") is None:
        raise typer.BadParameter("give --model-path, a model's folder or its Hugging Face name")
    if value(flags, "--radix-cache-backend") not in (None, "kvguard"):
        raise UnguardedError("--radix-cache-backend: another backend would leave the cache unguarded")
    return flags


def value(flags: Sequence[str], *names: str) -> str | None:
    """The last value given for any of the names, as in SGLang's own parser."""
    found = None
    for flag, following in zip(flags, [*flags[1:], None], strict=False):
        name, equals, attached = flag.partition("=")
        if name in names:
            found = attached if equals else following
    return found


def chosen_device(flags: Sequence[str]) -> str | None:
    """The platform or device that the user asks for, if any."""
    if platform := os.environ.get("SGLANG_PLATFORM"):
        return "cpu" if platform == _CPU_PLATFORM else platform
    return value(flags, "--device")


def uses_cpu(flags: Sequence[str]) -> bool:
    if device := chosen_device(flags):
        return device == "cpu"
    import torch

    return not torch.accelerator.is_available()


def _uses_triton(flags: Sequence[str]) -> bool:
    return value(flags, "--attention-backend") in ("kvguard", "triton")


def cpu_flags(flags: Sequence[str]) -> list[str]:
    """Defaults for a CPU. They go first, so the user's flags win, but they override a --config file."""
    needed = ["--device", "cpu", "--sleep-on-idle"]
    if value(flags, "--config") is not None:
        return needed
    dtype = "float16" if _uses_triton(flags) else "float32"
    return [*needed, "--dtype", dtype, "--max-total-tokens", str(_CPU_POOL_TOKENS)]


def cpu_environment(flags: Sequence[str]) -> dict[str, str]:
    defaults = {
        "SGLANG_PLATFORM": _CPU_PLATFORM,
        # SGLang's other processes need cores too, and threads that fight for one are several times slower.
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
    }
    if value(flags, "--dist-init-addr", "--disaggregation-mode") is None:
        defaults |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if _uses_triton(flags):
        defaults["TRITON_INTERPRET"] = "1"
    return {name: os.environ.get(name) or value for name, value in defaults.items()}
