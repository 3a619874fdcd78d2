"""Split-KV decode: one query a request, over slots that are checked before they are loaded."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kvguard_kernels.paged import FP8, PagedKV, prepare_output, require
from kvguard_kernels.prologue import UNSPECIALIZED, check_span, locate
from kvguard_kernels.softmax import LOG2_E, NO_SCORE, attend, head_constants, load_heads

# Weights are rounded against the running peak, so FP8 results depend on where tiles and splits begin.
# These are SGLang's boundaries.
_BLOCK_N = tl.constexpr(32)


@dataclass(frozen=True)
class Splits:
    """How many programs share each request's list, and scratch memory for their partial results."""

    counts: torch.Tensor
    """int32 [batch], each taken as at least 1 and at most the scratch's number of splits"""
    values: torch.Tensor
    """float32 [batch, heads, splits, value size]; its content on entry does not matter"""
    weights: torch.Tensor
    """float32 [batch, heads, splits]; likewise"""

    @classmethod
    def even(cls, count: int, batch: int, heads: int, value_size: int, device: torch.device) -> "Splits":
        """Allocate for `count` splits of every request."""
        return cls(
            torch.full((batch,), count, dtype=torch.int32, device=device),
            torch.empty((batch, heads, count, value_size), dtype=torch.float32, device=device),
            torch.empty((batch, heads, count), dtype=torch.float32, device=device),
        )


def decode_attention(
    q: torch.Tensor,
    kv: PagedKV,
    *,
    scale: float,
    logit_cap: float = 0.0,
    splits: Splits | None = None,
    out: torch.Tensor | None = None,
    dependent_launch: bool = False,
) -> torch.Tensor:
    """Attend from `q` [batch, heads, key size] to each request's whole list.

    A request with a slot that fails its check is flagged, and its result is finite but meaningless.
    `dependent_launch` lets the merge start up while the splits finish; it needs sm_90 or later.
    """
    out = prepare_output(q, kv.k, kv.v, out, logit_cap)
    batch, heads, value_size = out.shape
    if batch != len(kv.rows):
        raise ValueError(f"there are {batch} queries for {len(kv.rows)} requests")
    splits = splits or Splits.even(8, batch, heads, value_size, q.device)
    require("splits.counts", splits.counts, (batch,), (torch.int32,), q.device)
    require("splits.values", splits.values, (batch, heads, None, value_size), (torch.float32,), q.device)
    require("splits.weights", splits.weights, splits.values.shape[:3], (torch.float32,), q.device)
    max_splits = splits.values.shape[2]
    if max_splits < 1:
        raise ValueError("splits must have room for at least one split")
    if batch == 0:
        return out

    kv_heads = kv.k.shape[1]
    group = heads // kv_heads
    shared = {"HEADS": heads, "MAX_SPLITS": max_splits, "DEPENDENT_LAUNCH": dependent_launch}
    tuning = _tuning(kv, group)
    # Head tiles come first in the grid: neighbouring programs then read the same lists, tags and slots.
    _decode_split_kernel[kv_heads * triton.cdiv(group, tuning["BLOCK_H"]), batch, max_splits](
        *(q, kv.k, kv.v, splits.counts, splits.values, splits.weights),
        *kv.check_arguments(),
        scale * kv.k_scale * LOG2_E,
        *q.stride()[:2],
        *kv.k.stride()[:2],
        *kv.v.stride()[:2],
        GROUP=group,
        PAGE_SIZE=kv.guard.page_size,
        LATENT=kv.is_latent,
        LOGIT_CAP=logit_cap * LOG2_E,
        **head_constants(q.shape[2], value_size),
        **shared,
        **tuning,
    )
    block_splits = min(triton.next_power_of_2(max_splits), 32)
    block_value = min(triton.next_power_of_2(value_size), 4096 // block_splits)
    _decode_merge_kernel[batch, heads, triton.cdiv(value_size, block_value)](
        *(splits.counts, splits.values, splits.weights, out, kv.v_scale, *out.stride()[:2]),
        VALUE=value_size,
        BLOCK_VALUE=block_value,
        ALL_SPLITS=triton.next_power_of_2(max_splits),
        BLOCK_SPLITS=block_splits,
        **shared,
        **({"launch_pdl": True} if dependent_launch else {}),
    )
    return out


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """Return the compute capability to tune for. The interpreter ignores all tuning."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def _tuning(kv: PagedKV, group: int) -> dict[str, int]:
    """Return what keeps each shape free of spills, with as many resident blocks as SGLang's kernel.

    These come from bench/compile.py on sm_90, and not from timings.
    """
    size, fp8 = max(kv.k.shape[2], kv.v.shape[2]), kv.k.dtype == FP8
    # Three stages fetch the next slots during a tile. Five also fetch the next tile, if that is small.
    tuning = {"num_warps": 4, "num_stages": 5 if fp8 and not kv.is_latent else 3}
    tuning["BLOCK_H"] = 8 if group == 1 else 16
    # Any wider, and the check would need more registers than the loop.
    tuning["BLOCK_CHECK"] = 256 if size <= 64 or (size <= 128 and not fp8 and kv.guard.page_size > 1) else 512
    # What is hoisted out of these loops spills.
    tuning["TIGHT"] = fp8 and (kv.is_latent or (group == 1 and size > 128))
    if fp8 and group == 1:
        tuning |= {"num_stages": 3, "maxnreg": 80} if size <= 128 else {"num_stages": 1, "maxnreg": 128}
    elif not fp8 and size <= 128:
        tuning["maxnreg"] = 56 if size <= 64 and group == 1 else 64 if size <= 64 else 72
    # The limits above are as tight as Triton 3.8 allows on sm_90. Elsewhere these shapes would spill.
    if not triton.__version__.startswith("3.8.") or capability(kv.k.device) != (9, 0):
        if group == 1 and not fp8 and size <= 128:
            tuning["maxnreg"] = 72 if size <= 64 else 80
        elif group == 1 and 64 < size <= 128:
            tuning["maxnreg"] = 128
        elif group > 1 and fp8 and 128 < size <= 256:
            tuning["maxnreg"] = 168
    return tuning


@triton.jit
def _count_splits(counts_ptr: tl.tensor, request: tl.tensor, MAX_SPLITS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(counts_ptr + request), 1), MAX_SPLITS)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _decode_split_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    values_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    num_indices: tl.tensor,
    num_rows: tl.tensor,
    num_pages: tl.tensor,
    scale: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    K_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    LOGIT_CAP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_CHECK: tl.constexpr,
    TIGHT: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(GROUP, BLOCK_H)
    kv_head = tl.program_id(0) // tiles
    request = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    count = _count_splits(counts_ptr, request, MAX_SPLITS)
    if split >= count:
        return

    row, begin, length, first_position = locate(
        indptr_ptr, ends_ptr, rows_ptr, flags_ptr, request, num_indices, num_rows
    )
    list_ptr = indices_ptr + begin
    share = tl.cdiv(length, count * _BLOCK_N) * _BLOCK_N
    start = split * share
    stop = tl.minimum(start + share, length)
    stop = check_span(
        list_ptr, tags_ptr, claims_ptr, flags_ptr, row,
        first_position, start, stop, num_pages, PAGE_SIZE, BLOCK_CHECK,
    )  # fmt: skip

    member = tl.program_id(0) % tiles * BLOCK_H + tl.arange(0, BLOCK_H)
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    q_ptrs = q_ptr + request * q_stride + head * q_head_stride
    q = load_heads(q_ptrs, KEY, BLOCK_KEY)
    q_tail = load_heads(q_ptrs + KEY, TAIL, TAIL) if TAIL else q
    # Round where SGLang does, so that the two backends give the same tokens from FP8 pages.
    if GROUP > 1:
        q = q.to(k_ptr.dtype.element_ty)
        if not LATENT:
            q_tail = q_tail.to(k_ptr.dtype.element_ty)
        elif k_ptr.dtype.element_ty == tl.float8e4nv:
            # The products are taken in FP16 either way. Left to widen the query itself, Triton 3.9 holds it
            # in registers for the whole loop, which spills.
            q = q.to(tl.float16)
    elif k_ptr.dtype.element_ty == tl.float8e4nv:
        q, q_tail = q.to(tl.float16), q_tail.to(tl.float16)  # FP8 widens to this in a single instruction

    weighted = tl.zeros([BLOCK_H, BLOCK_VALUE], tl.float32)
    peak = tl.full([BLOCK_H], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)
    k_ptr += kv_head.to(tl.int64) * K_HEAD_STRIDE
    v_ptr += kv_head.to(tl.int64) * V_HEAD_STRIDE
    for block in tl.range(start, stop, _BLOCK_N, disable_licm=TIGHT):
        entry = block + tl.arange(0, _BLOCK_N)
        # A checked slot fits 32 bits, and saying so makes each address a single multiply-add.
        slot = tl.load(list_ptr + tl.minimum(entry, stop - 1)).to(tl.int32).to(tl.int64)
        k_ptrs, v_ptrs, seen = k_ptr + slot * K_STRIDE, v_ptr + slot * V_STRIDE, (entry < stop)[None, :]
        weighted, peak, total = attend(
            q, q_tail, k_ptrs, v_ptrs, seen, scale, weighted, peak, total,
            KEY, TAIL, VALUE, LATENT, LOGIT_CAP, ROUND_WEIGHTS=GROUP > 1,
        )  # fmt: skip

    # The scratch may hold another request's partials, so an empty or refused split writes too: 0, at a
    # weight that any real score outweighs entirely.
    total = tl.maximum(total, 1.0)
    partial = (request * HEADS + kv_head * GROUP + member) * MAX_SPLITS + split
    column = tl.arange(0, BLOCK_VALUE)[None, :]
    real = member < GROUP
    tl.store(
        values_ptr + partial[:, None] * VALUE + column,
        weighted / total[:, None],
        mask=real[:, None] & (column < VALUE),
    )
    tl.store(weights_ptr + partial, peak + tl.log2(total), mask=real)
    if DEPENDENT_LAUNCH:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _decode_merge_kernel(
    counts_ptr: tl.tensor,
    values_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    v_scale: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ALL_SPLITS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    if DEPENDENT_LAUNCH:
        tl.extra.cuda.gdc_wait()
    request = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    column = tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    count = _count_splits(counts_ptr, request, MAX_SPLITS)
    first = (request * HEADS + head) * MAX_SPLITS

    every = tl.arange(0, ALL_SPLITS)
    logs = tl.load(weights_ptr + first + every, mask=every < count, other=float("-inf"))
    peak = tl.max(logs, 0)
    total = tl.sum(tl.exp2(logs - peak), 0)

    weighted = tl.zeros([BLOCK_SPLITS, BLOCK_VALUE], tl.float32)
    for block in range(0, count, BLOCK_SPLITS):
        split = (block + tl.arange(0, BLOCK_SPLITS))[:, None]
        weight = tl.exp2(tl.load(weights_ptr + first + split, mask=split < count, other=float("-inf")) - peak)
        written = (split < count) & (column < VALUE)[None, :]
        weighted += weight * tl.load(values_ptr + (first + split) * VALUE + column, mask=written, other=0.0)
    out_ptrs = out_ptr + request * out_stride + head * out_head_stride + column
    tl.store(out_ptrs, tl.sum(weighted, 0) * (v_scale / total), mask=column < VALUE)
