"""`kvguard serve`: checks the policy, then becomes `sglang serve` with kvguard selected."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from kvguard.cli.check import warn
from kvguard.cli.options import DEFAULT_POLICY, POLICY_VARIABLE, PolicyPath
from kvguard.cli.output import remark
from kvguard.errors import KvguardError, UnguardedError
from kvguard.policy import Policy

_CPU_PLATFORM = "kvguard_cpu"
_CPU_POOL_TOKENS = 8192
_MODEL_FLAGS = ("--model-path", "--model")
_MODEL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.safetensors"]
# -P keeps the working folder off the path, where a `kernels` or `sglang` folder would shadow a package.
_SGLANG = ("-P", "-c", "from sglang.cli.main import main; main()", "serve")


def serve(context: typer.Context, policy: PolicyPath = DEFAULT_POLICY) -> None:
    """Run SGLang under kvguard: on the GPU if there is one, else on the CPU.

    Give --model-path, and any other flag of `sglang serve`.
    """
    loaded = Policy.load(policy)
    warn(loaded)
    flags, environment = plan(context.args, loaded.path)
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *_SGLANG, *flags], os.environ | environment)


def plan(given: Sequence[str], policy: Path) -> tuple[list[str], dict[str, str]]:
    """SGLang's flags, and what to add to the environment."""
    flags = list(given)
    if flags and not flags[0].startswith("-"):
        flags.insert(0, "--model-path")
    if _value(flags, *_MODEL_FLAGS, "--config") is None:
        raise typer.BadParameter("give --model-path, a model's folder or its Hugging Face name")
    if _value(flags, "--radix-cache-backend") not in (None, "kvguard"):
        raise UnguardedError("--radix-cache-backend: another backend would leave the cache unguarded")
    environment = {POLICY_VARIABLE: str(policy)}
    if _uses_cpu(flags):
        remark("Serving on the CPU, which suits trials and tests.")
        environment |= _cpu_environment(flags)
        flags = _with_local_model([*_cpu_flags(flags), *flags])
    # Last, so that it wins over an abbreviated flag or a --config file.
    return [*flags, "--model-type", "llm", "--radix-cache-backend", "kvguard"], environment


def _value(flags: Sequence[str], *names: str) -> str | None:
    """The last value given for any of the names, as in SGLang's own parser."""
    found = None
    for flag, following in zip(flags, [*flags[1:], None], strict=False):
        name, equals, attached = flag.partition("=")
        if name in names:
            found = attached if equals else following
    return found


def _uses_cpu(flags: Sequence[str]) -> bool:
    if platform := os.environ.get("SGLANG_PLATFORM"):
        return platform == _CPU_PLATFORM
    if device := _value(flags, "--device"):
        return device == "cpu"
    import torch

    return not torch.accelerator.is_available()


def _uses_triton(flags: Sequence[str]) -> bool:
    return _value(flags, "--attention-backend") in ("kvguard", "triton")


def _cpu_flags(flags: Sequence[str]) -> list[str]:
    """Defaults for a CPU. They go first, so the user's flags win, but they override a --config file."""
    needed = ["--device", "cpu", "--sleep-on-idle"]
    if _value(flags, "--config") is not None:
        return needed
    dtype = "float16" if _uses_triton(flags) else "float32"
    return [*needed, "--dtype", dtype, "--max-total-tokens", str(_CPU_POOL_TOKENS)]


def _cpu_environment(flags: Sequence[str]) -> dict[str, str]:
    defaults = {
        "SGLANG_PLATFORM": _CPU_PLATFORM,
        # SGLang's other processes need cores too, and threads that fight for one are several times slower.
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
    }
    if _value(flags, "--dist-init-addr", "--disaggregation-mode") is None:
        defaults |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if _uses_triton(flags):
        defaults["TRITON_INTERPRET"] = "1"
    return {name: os.environ.get(name) or value for name, value in defaults.items()}


def _with_local_model(flags: list[str]) -> list[str]:
    """Given a hub name, each of SGLang's processes would ask the hub again for files that do not exist."""
    model = _value(flags, *_MODEL_FLAGS)
    if model is None or "://" in model or os.path.exists(model):
        return flags
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise typer.BadParameter(f"there is no folder {model}", param_hint="--model-path")
    from huggingface_hub import snapshot_download

    revision, cache = _value(flags, "--revision"), _value(flags, "--download-dir")
    try:
        folder = snapshot_download(model, revision=revision, cache_dir=cache, allow_patterns=_MODEL_FILES)
    except Exception as error:  # The hub's errors have no common base.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise KvguardError(f"--model-path: {model} is no folder, and its download failed: {cause}") from None
    if not any(Path(folder).glob("*.safetensors")):
        return flags  # SGLang knows how to fetch the other formats.
    return ["--served-model-name", model, *flags, "--model-path", folder]
