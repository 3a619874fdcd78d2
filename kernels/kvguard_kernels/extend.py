"""Extend: causal prefill of new tokens over a cached prefix whose slots are checked before they load."""

import torch
import triton
import triton.language as tl

from kvguard_kernels.decode import capability
from kvguard_kernels.paged import PagedKV, prepare_output, require, require_heads
from kvguard_kernels.prologue import UNSPECIALIZED, check_span, locate
from kvguard_kernels.softmax import LOG2_E, NO_SCORE, attend, head_constants, load_heads


def extend_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_indptr: torch.Tensor,
    max_new_tokens: int,
    prefix: PagedKV | None,
    *,
    scale: float,
    logit_cap: float = 0.0,
    window: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend from each new token to its request's prefix, to the new tokens before it, and to itself.

    `q`, `k` and `v` are [new tokens, heads, size], and request `i` has `q_indptr[i]:q_indptr[i + 1]` of
    them, at most `max_new_tokens`. With a `window`, a token sees only that many tokens before it.
    A request with a slot that fails its check is flagged, and its result is finite but meaningless.
    """
    require_heads("k", k, (len(q), None, None), (q.dtype,), q.device)
    require_heads("v", v, (*k.shape[:2], None), (q.dtype,), q.device)
    out = prepare_output(q, k, v, out, logit_cap)
    entries = None if prefix is None else len(prefix.indptr)
    require("q_indptr", q_indptr, (entries,), (torch.int32, torch.int64), q.device)
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; it must be at least 1, or None")
    if prefix is None:
        cached: tuple[object, ...] = (None,) * 12
        pool_strides, k_scale, v_scale = (0, 0, 0, 0), 1.0, 1.0
    else:
        require_heads("prefix.k", prefix.k, (None, *k.shape[1:]), (prefix.k.dtype,), q.device)
        prepare_output(q, prefix.k, prefix.v, out, logit_cap)
        cached = (prefix.k, prefix.v, *prefix.check_arguments())
        pool_strides = (prefix.k.stride(0), prefix.k.stride(1), prefix.v.stride(0), prefix.v.stride(1))
        k_scale, v_scale = prefix.k_scale, prefix.v_scale
    if len(q) == 0:
        return out
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens}; it must be the longest request's count")

    group = q.shape[1] // k.shape[1]
    tiles = _tiles(max(q.shape[2], v.shape[2]), q.device)
    _extend_kernel[triton.cdiv(max_new_tokens * group, tiles["BLOCK_M"]), k.shape[1], len(q_indptr) - 1](
        *(q, k, v, out, q_indptr, *cached, scale * LOG2_E, k_scale, v_scale),
        *(stride for tensor in (q, k, v, out) for stride in tensor.stride()[:2]),
        *pool_strides,
        GROUP=group,
        PAGE_SIZE=0 if prefix is None else prefix.guard.page_size,
        LATENT=prefix is not None and prefix.is_latent,
        WINDOW=window or 0,
        LOGIT_CAP=logit_cap * LOG2_E,
        **head_constants(q.shape[2], v.shape[2]),
        **tiles,
    )
    return out


def _tiles(head_size: int, device: torch.device) -> dict[str, int]:
    if head_size <= 128:
        keys = 64 if capability(device) >= (9, 0) else 32  # before Hopper, 64 spill under Triton 3.9
        return {"BLOCK_M": 128, "BLOCK_N": keys, "num_warps": 8, "num_stages": 2}
    if head_size <= 256:
        return {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 8, "num_stages": 2}
    return {"BLOCK_M": 32, "BLOCK_N": 32, "num_warps": 8, "num_stages": 1}


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _extend_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_indptr_ptr: tl.tensor,
    pool_k_ptr: tl.tensor,
    pool_v_ptr: tl.tensor,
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
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    POOL_K_STRIDE: tl.constexpr,
    POOL_K_HEAD_STRIDE: tl.constexpr,
    POOL_V_STRIDE: tl.constexpr,
    POOL_V_HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    LOGIT_CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    # A tile's queries are (token, head) pairs of one KV head, so a group checks and loads each slot once.
    # Late tiles have the most keys, and go first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M
    kv_head = tl.program_id(1).to(tl.int64)
    request = tl.program_id(2)
    base = tl.load(q_indptr_ptr + request).to(tl.int64)
    new = (tl.load(q_indptr_ptr + request + 1) - base).to(tl.int32)
    if first_query >= new * GROUP:
        return

    query = first_query + tl.arange(0, BLOCK_M)
    token = tl.minimum(query // GROUP, new - 1)
    head = kv_head * GROUP + query % GROUP
    q_ptrs = q_ptr + (base + token) * q_stride + head * q_head_stride
    weighted = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
    peak = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)

    if pool_k_ptr is not None:
        row, begin, length, first_position = locate(
            indptr_ptr, ends_ptr, rows_ptr, flags_ptr, request, num_indices, num_rows
        )
        list_ptr = indices_ptr + begin
        start = _first_tile(length + first_query // GROUP, WINDOW, BLOCK_N)
        stop = check_span(
            list_ptr, tags_ptr, claims_ptr, flags_ptr, row,
            first_position, start, length, num_pages, PAGE_SIZE, BLOCK=1024,
        )  # fmt: skip
        # Rounded as in SGLang, so that the two backends give the same tokens from FP8 pages.
        rounded = load_heads(q_ptrs, KEY, BLOCK_KEY).to(pool_k_ptr.dtype.element_ty)
        rounded_tail = load_heads(q_ptrs + KEY, TAIL, TAIL).to(rounded.dtype) if TAIL else rounded
        if LATENT and rounded.dtype == tl.float8e4nv:
            # The products are taken in FP16 either way, and widening inside the loop spills.
            rounded, rounded_tail = rounded.to(tl.float16), rounded_tail.to(tl.float16)
        pool_k_ptr += kv_head * POOL_K_HEAD_STRIDE
        pool_v_ptr += kv_head * POOL_V_HEAD_STRIDE
        for block in range(start, stop, BLOCK_N):
            entry = block + tl.arange(0, BLOCK_N)
            slot = tl.load(list_ptr + tl.minimum(entry, stop - 1)).to(tl.int32).to(tl.int64)
            seen = (entry < stop)[None, :]
            if WINDOW:
                seen &= entry[None, :] >= (length + token - WINDOW)[:, None]
            weighted, peak, total = attend(
                rounded, rounded_tail, pool_k_ptr + slot * POOL_K_STRIDE, pool_v_ptr + slot * POOL_V_STRIDE,
                seen, scale * k_scale, weighted, peak, total, KEY, TAIL, VALUE, LATENT, LOGIT_CAP,
                ROUND_WEIGHTS=True,
            )  # fmt: skip
        weighted *= v_scale

    q = load_heads(q_ptrs, KEY, BLOCK_KEY)
    q_tail = load_heads(q_ptrs + KEY, TAIL, TAIL) if TAIL else q
    k_ptr += base * k_stride + kv_head * k_head_stride
    v_ptr += base * v_stride + kv_head * v_head_stride
    last = tl.minimum((first_query + BLOCK_M - 1) // GROUP, new - 1)
    for block in range(_first_tile(first_query // GROUP, WINDOW, BLOCK_N), last + 1, BLOCK_N):
        key = block + tl.arange(0, BLOCK_N)
        visible = key[None, :] <= token[:, None]
        if WINDOW:
            visible &= key[None, :] >= (token - WINDOW)[:, None]
        own = tl.minimum(key, last).to(tl.int64)
        weighted, peak, total = attend(
            q, q_tail, k_ptr + own * k_stride, v_ptr + own * v_stride,
            visible, scale, weighted, peak, total, KEY, TAIL, VALUE, False, LOGIT_CAP,
        )  # fmt: skip

    column = tl.arange(0, BLOCK_VALUE)[None, :]
    tl.store(
        out_ptr + ((base + token) * out_stride + head * out_head_stride)[:, None] + column,
        weighted / total[:, None],
        mask=(query < new * GROUP)[:, None] & (column < VALUE),
    )


@triton.jit
def _first_tile(token: tl.tensor, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return where the tile begins that holds the first key in a token's window."""
    return tl.maximum(token - WINDOW, 0) // BLOCK_N * BLOCK_N if WINDOW else tl.zeros_like(token)
