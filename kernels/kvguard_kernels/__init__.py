"""Triton kernels that check who owns a KV page before they read it. See docs/kernels.md."""

from kvguard_kernels.decode import Splits, decode_attention
from kvguard_kernels.extend import extend_attention
from kvguard_kernels.paged import Guard, PagedKV

__all__ = ["Guard", "PagedKV", "Splits", "decode_attention", "extend_attention"]
