"""LoRA and Mamba ask for pinned memory, which needs a GPU's driver. On a CPU they get ordinary memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.lora import layers
from sglang.srt.lora.backend import torch_backend


def install() -> None:
    tensors: Any = torch.Tensor
    tensors.pin_memory = lambda tensor: tensor
    layers.torch = torch_backend.torch = _UnpinnedTorch()


class _UnpinnedTorch:
    def __getattr__(self, name: str) -> Any:
        found = getattr(torch, name)
        return functools.partial(_unpinned, found) if name in ("tensor", "zeros") else found


def _unpinned(make: Callable[..., Any], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
    return make(*args, **kwargs)
