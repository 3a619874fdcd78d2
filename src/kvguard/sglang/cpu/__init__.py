"""The `kvguard_cpu` platform, which runs SGLang's stock wheel on any CPU, guarded or not."""

import os

NAME = "kvguard_cpu"


def is_selected() -> bool:
    return os.environ.get("SGLANG_PLATFORM") == NAME


def activate() -> str | None:
    """SGLang's entry point. It is called at every start, so it imports nothing and answers only if chosen."""
    return "kvguard.sglang.cpu.platform:CpuPlatform" if is_selected() else None
