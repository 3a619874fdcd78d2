"""`kvguard serve`: checks the policy, then becomes `sglang serve` with kvguard selected."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from kvguard.cli import launch
from kvguard.cli.check import warn
from kvguard.cli.options import DEFAULT_POLICY, POLICY_VARIABLE, PolicyPath
from kvguard.cli.output import remark
from kvguard.errors import KvguardError
from kvguard.policy import Policy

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
    flags = launch.with_model(given)
    environment = {POLICY_VARIABLE: str(policy)}
    if launch.uses_cpu(flags):
        remark("Serving on the CPU, which suits trials and tests.")
        environment |= launch.cpu_environment(flags)
        flags = _with_local_model([*launch.cpu_flags(flags), *flags])
    return [*flags, "--model-type", "llm", *launch.GUARD_FLAGS], environment


def _with_local_model(flags: list[str]) -> list[str]:
    """Given a hub name, each of SGLang's processes would ask the hub again for files that do not exist."""
    model = launch.value(flags, *launch.MODEL_FLAGS)
    if model is None or "://" in model or os.path.exists(model):
        return flags
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise typer.BadParameter(f"there is no folder {model}", param_hint="--model-path")
    from huggingface_hub import snapshot_download

    revision, cache = launch.value(flags, "--revision"), launch.value(flags, "--download-dir")
    try:
        folder = snapshot_download(model, revision=revision, cache_dir=cache, allow_patterns=_MODEL_FILES)
    except Exception as error:  # The hub's errors have no common base.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise KvguardError(f"--model-path: {model} is no folder, and its download failed: {cause}") from None
    if not any(Path(folder).glob("*.safetensors")):
        return flags  # SGLang knows how to fetch the other formats.
    return ["--served-model-name", model, *flags, "--model-path", folder]
