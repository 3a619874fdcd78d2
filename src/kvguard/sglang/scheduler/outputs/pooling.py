"""Embeddings and scores, which are read off the hidden states of a whole batch."""

import pkgutil
from typing import Any

import torch

from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req

_MANAGERS = "sglang.srt.managers"
_ADMISSION = (
    f"{_MANAGERS}.{'scheduler_components.prefill_admission' if versions.IS_1_0 else 'schedule_policy'}"
)


def readout_positions(req: Req) -> list[int]:
    """Return the positions that a multi-item or setwise score is read at. Other requests have none."""
    return (req.is_prefill_only and (req.token_indices_to_pool or req.multi_item_delimiter_indices)) or []


def _layout(req: Req) -> tuple[bool, bool]:
    return req.multi_item_delimiter_indices is None, req.token_type_ids is None


def _add_one_req(original: Hook, adder: Any, req: Req, *args: Any, **kwargs: Any) -> Any:
    """Batch a request only with others that also have, or also lack, delimiters and token types.

    SGLang applies both to a batch as if every request in it had them.
    """
    if adder.can_run_list and _layout(req) != _layout(adder.can_run_list[0]):
        return pkgutil.resolve_name(f"{_ADMISSION}:AddReqResult").OTHER
    return original(adder, req, *args, **kwargs)


def _pool_hidden_states(
    original: Hook, pooling_type: Any, hidden_states: torch.Tensor, forward_batch: Any
) -> Any:
    """Compute each request's mean from its own tokens alone.

    SGLang takes differences of a running sum over the batch, which carries earlier requests' rounding errors
    and overflows into later ones.
    """
    if pooling_type.name != "MEAN":
        return original(pooling_type, hidden_states, forward_batch)
    # `unsafe` allows padding after the last row, and spares a wait for the device.
    lengths = forward_batch.extend_seq_lens
    means = torch.segment_reduce(hidden_states.float(), "mean", lengths=lengths, unsafe=True)
    return means.to(hidden_states.dtype)


HOOKS: dict[str, Hook] = {
    f"{_ADMISSION}.PrefillAdder.add_one_req": _add_one_req,
    "sglang.srt.layers.pooler.pool_hidden_states": _pool_hidden_states,
}
