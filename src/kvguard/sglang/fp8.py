"""The two ways in which SGLang keeps KV in FP8."""

import torch

GROUP = 128
_E4M3 = torch.float8_e4m3fn

Scale = torch.Tensor | float | None


def plain(values: torch.Tensor, dtype: torch.dtype, scale: Scale = None) -> torch.Tensor:
    """Return one byte for each value. `scale` is the layer's own, and attention multiplies by it again."""
    most = torch.finfo(dtype).max  # beyond it, E4M3 has only NaN
    return (values if scale is None else values / scale).clamp(-most, most).to(dtype).view(torch.uint8)


def quantize_groups(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bytes of the values, and a float32 scale for each group of them."""
    groups = torch.unflatten(values.float(), -1, (-1, GROUP))
    scales = groups.abs().amax(-1) / torch.finfo(_E4M3).max
    return plain((groups * scales.reciprocal()[..., None]).nan_to_num(0), _E4M3).flatten(-2), scales


def dequantize_groups(quantized: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return quantized.view(_E4M3).float() * scales.repeat_interleave(GROUP, -1)


def pack(rows: torch.Tensor, latent: int) -> torch.Tensor:
    """Return sparse MLA's rows: the `latent` first values in FP8, their scales, and the rest in BF16."""
    quantized, scales = quantize_groups(rows[..., :latent])
    rotary = rows[..., latent:].bfloat16().contiguous()
    return torch.cat([quantized, scales.view(torch.uint8), rotary.view(torch.uint8)], -1)


def unpack(rows: torch.Tensor, latent: int) -> torch.Tensor:
    quantized, scales, rotary = rows.view(torch.uint8).tensor_split(
        [latent, latent + latent // GROUP * 4], -1
    )
    values = dequantize_groups(quantized, scales.contiguous().view(torch.float32))
    return torch.cat([values, rotary.contiguous().view(torch.bfloat16).float()], -1)
