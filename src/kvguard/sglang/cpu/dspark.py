"""What DSPARK needs on a CPU. Its kernels are Triton's, or have torch versions."""

from typing import Any

import torch
from sglang.srt.arg_groups import speculative_hook

from kvguard.sglang.hooks import Hook


class _OnGpu:
    """SGLang's view of its arguments, with a device on which it allows DSPARK."""

    device = "xpu"

    def __init__(self, view: object) -> None:
        self._view = view

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)


def _handle_dspark(original: Hook, server_args: Any) -> None:
    view = speculative_hook.resolving_view
    speculative_hook.resolving_view = lambda args: _OnGpu(view(args))
    try:
        original(server_args)
    finally:
        speculative_hook.resolving_view = view


def install() -> None:
    tensors: Any = torch.Tensor
    tensors.record_stream = lambda *_: None  # a CPU has no streams


HOOKS: dict[str, Hook] = {"sglang.srt.arg_groups.speculative_hook._handle_dspark": _handle_dspark}
