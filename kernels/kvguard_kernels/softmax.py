"""One step of online softmax over a tile of keys, shared by decode and extend. Scores are in base 2."""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
# Finite, so that a query that has seen no key yet gives 0 and not NaN.
NO_SCORE = tl.constexpr(-1e30)


def head_constants(key_size: int, value_size: int) -> dict[str, int]:
    """Return the tile widths of a head. MLA's keys are a power of two and a tail, so they need no padding."""
    tail = 64 if key_size in (192, 576) else 0
    return {
        "KEY": key_size - tail,
        "TAIL": tail,
        "VALUE": value_size,
        "BLOCK_KEY": triton.next_power_of_2(key_size - tail),
        "BLOCK_VALUE": triton.next_power_of_2(value_size),
    }


@triton.jit
def load_heads(head_ptrs: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    if SIZE == BLOCK:
        heads = tl.load(head_ptrs[:, None] + column)
    else:
        heads = tl.load(head_ptrs[:, None] + column, mask=column < SIZE, other=0.0)
    return heads


@triton.jit
def attend(
    q: tl.tensor,
    q_tail: tl.tensor,
    k_ptrs: tl.tensor,
    v_ptrs: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    KEY: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    LOGIT_CAP: tl.constexpr,
    ROUND_WEIGHTS: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold a tile into the running sum of values, the highest score and the sum of weights.

    Every pointer is followed, visible or not, and a weight of 0 does not cancel a NaN. So callers fill a
    short tile by repeating the request's own last token. Products are taken in the type of `q`. With
    `ROUND_WEIGHTS` the weights are rounded to the type of the values first, even if `q` is wider.
    """
    k = load_heads(k_ptrs, KEY, q.shape[1])
    v = k if LATENT else load_heads(v_ptrs, VALUE, weighted.shape[1])
    score = tl.dot(q, tl.trans(k.to(q.dtype)))
    if TAIL:
        score = tl.dot(q_tail, tl.trans(load_heads(k_ptrs + KEY, TAIL, TAIL).to(q_tail.dtype)), score)
    score *= scale
    if LOGIT_CAP > 0:
        # cap * tanh(score / cap), with both in base 2
        score = (1 - 2 / (1 + tl.exp(score * (2 / LOGIT_CAP)))) * LOGIT_CAP
    score = tl.where(visible, score, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(score, 1))
    weight = tl.exp2(score - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    rounded = (weight.to(v.dtype) if ROUND_WEIGHTS else weight).to(q.dtype)
    # Hopper's FP8 units accumulate in fewer bits than float32, so only one tile is summed there.
    weighted *= decay[:, None]
    weighted = tl.dot(rounded, v.to(q.dtype), weighted, max_num_imprecise_acc=v.shape[0])
    return weighted, new_peak, total * decay + tl.sum(weight, 1)
