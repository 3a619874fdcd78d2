"""What the attention kernels read, and the limits on it. Launchers check all that a pointer would hide."""

from dataclasses import dataclass

import torch

from kvguard_kernels.tags import CLAIM_WORDS

FP8 = torch.float8_e4m3fn
LATENT = (576, 512)
"""MLA's head sizes: a key is the value followed by 64 rotary numbers."""

_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Guard:
    """The ledger, laid out as `kvguard_kernels.tags` describes."""

    tags: torch.Tensor
    claims: torch.Tensor
    flags: torch.Tensor
    """int64 [rows]. The kernels raise a row's entry to its fault, and never lower it."""
    page_size: int

    def __post_init__(self) -> None:
        if self.page_size < 1:
            raise ValueError(f"page_size is {self.page_size}; it must be at least 1")
        require("tags", self.tags, (None, 2), (torch.int64,), self.tags.device)
        require("claims", self.claims, (None, CLAIM_WORDS), (torch.int64,), self.tags.device)
        require("flags", self.flags, (len(self.claims),), (torch.int64,), self.tags.device)


@dataclass(frozen=True)
class PagedKV:
    """One layer's pool, and the slots that each request of a batch reads from it."""

    k: torch.Tensor
    """[slots, KV heads, key size]"""
    v: torch.Tensor
    """[slots, KV heads, value size]. For MLA, `k[..., :512]`."""
    indptr: torch.Tensor
    """[batch + 1]. Request `i` reads `indices[indptr[i]:indptr[i + 1]]`, in the order of its tokens."""
    indices: torch.Tensor
    ends: torch.Tensor
    """[batch]. One more than the position of each list's last token, so a list may be a sliding window."""
    rows: torch.Tensor
    """[batch]. Each request's row of the claims and flags. Row 0 is padding, and reads nothing."""
    guard: Guard
    k_scale: float = 1.0
    v_scale: float = 1.0

    def __post_init__(self) -> None:
        device = self.guard.tags.device
        require("rows", self.rows, (None,), _INTEGERS, device)
        require("ends", self.ends, (len(self.rows),), _INTEGERS, device)
        require("indptr", self.indptr, (len(self.rows) + 1,), _INTEGERS, device)
        require("indices", self.indices, (None,), _INTEGERS, device)
        require_heads("k", self.k, (None, None, None), (torch.bfloat16, torch.float16, FP8), device)
        require_heads("v", self.v, (*self.k.shape[:2], None), (self.k.dtype,), device)
        if len(self.k) >= 2**31:
            raise ValueError(f"the pool has {len(self.k)} slots; the limit is 2**31 - 1")
        if self.is_latent and (self.v.data_ptr(), self.v.stride(0)) != (self.k.data_ptr(), self.k.stride(0)):
            raise ValueError("with MLA's head sizes, v must be the view k[..., :512]")

    @property
    def is_latent(self) -> bool:
        return (self.k.shape[2], self.v.shape[2]) == LATENT

    def check_arguments(self) -> tuple[torch.Tensor | int, ...]:
        """Return what a kernel passes on to `locate` and `check_span`."""
        guard = self.guard
        num_pages = min(len(guard.tags), len(self.k) // guard.page_size)
        lists = (self.indptr, self.indices, self.ends, self.rows)
        return (
            *lists,
            guard.tags,
            guard.claims,
            guard.flags,
            len(self.indices),
            len(guard.claims),
            num_pages,
        )


def check_support(
    dtype: torch.dtype, kv_dtype: torch.dtype, key_size: int, value_size: int, device: torch.device
) -> None:
    """Raise ValueError unless the kernels serve such a layer."""
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"queries of {dtype} are not supported; use bfloat16 or float16")
    if kv_dtype not in (dtype, FP8):
        raise ValueError(f"pages of {kv_dtype} are not supported; use {dtype} or {FP8}")
    if (key_size, value_size) != LATENT and not (64 <= key_size <= 256 and 64 <= value_size <= 256):
        raise ValueError(
            f"head sizes {key_size} (keys) and {value_size} (values) are not supported; "
            "use 64 to 256, or MLA's 576 and 512"
        )
    if kv_dtype == FP8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError(f"pages of {FP8} need a GPU of compute capability 8.9 or later")


def prepare_output(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None, logit_cap: float
) -> torch.Tensor:
    """Check the queries against the keys and values, and return where the result goes."""
    check_support(q.dtype, k.dtype, k.shape[2], v.shape[2], k.device)
    require_heads("q", q, (None, None, k.shape[2]), (q.dtype,), k.device)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} KV heads evenly")
    if not 0 <= logit_cap < float("inf"):
        raise ValueError(f"logit_cap is {logit_cap}; it must be finite and positive, or 0 for none")
    shape = (*q.shape[:2], v.shape[2])
    if out is None:
        return q.new_empty(shape)
    require_heads("out", out, shape, (q.dtype,), q.device)
    return out


def require(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """Raise unless the tensor is contiguous and as described. None in `shape` is any size."""
    _require_kind(name, tensor, shape, dtypes, device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def require_heads(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """Like `require`, but only each head need be contiguous."""
    _require_kind(name, tensor, shape, dtypes, device)
    if tensor.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous in its last dimension")


def _require_kind(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    if tensor.dim() != len(shape) or any(
        n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{wanted}]")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}")
