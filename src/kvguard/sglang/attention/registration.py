"""Registers `--attention-backend kvguard`. This runs in every process, so the backend itself loads late."""

from typing import Any

from sglang.srt.arg_groups.choices import ATTENTION_BACKEND_CHOICES
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from kvguard.sglang.names import BACKEND


def register() -> None:
    register_attention_backend(BACKEND)(_create)
    if BACKEND not in ATTENTION_BACKEND_CHOICES:
        ATTENTION_BACKEND_CHOICES.append(BACKEND)


def _create(runner: Any) -> Any:
    from kvguard.sglang.attention.backend import GuardedAttnBackend
    from kvguard.sglang.attention.support import check_runner

    check_runner(runner)
    return GuardedAttnBackend(runner)
