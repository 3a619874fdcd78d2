"""SGLang asks CUDA for the GPU's generation when it resolves a sparse model's arguments."""

from typing import Any
from unittest import mock

import torch

from kvguard.sglang.hooks import Hook


def _as_on_hopper(original: Hook, server_args: Any) -> None:
    """The answer decides the format of FP8 pages."""
    if server_args.device != "cpu":
        original(server_args)
        return
    with mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)):
        original(server_args)


HOOKS: dict[str, Hook] = {"sglang.srt.arg_groups.model_hook.handle_model_specific_adjustments": _as_on_hopper}
