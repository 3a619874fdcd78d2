"""An SGLang plugin for the tests' server. LoRA asks for pinned memory, which needs a GPU driver."""

import functools


class UnpinnedTorch:
    def __getattr__(self, name):
        import torch

        found = getattr(torch, name)
        return functools.partial(unpinned, found) if name in ("tensor", "zeros") else found


def unpinned(make, *args, pin_memory=False, **kwargs):
    return make(*args, **kwargs)


def register():
    import torch
    from sglang.srt.lora import layers
    from sglang.srt.lora.backend import torch_backend

    torch.Tensor.pin_memory = lambda tensor: tensor
    layers.torch = torch_backend.torch = UnpinnedTorch()
