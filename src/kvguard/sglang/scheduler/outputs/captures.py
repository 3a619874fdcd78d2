"""Routed experts and indexer choices. SGLang keeps them by KV slot, and writes them only in a forward.

So a slot whose KV was copied in still holds those of the last request that computed there.
"""

from http import HTTPStatus

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_disagg, get_exec

from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req
from kvguard.sglang.scheduler.outputs.prefill import RESULTS


def asked_for(req: Req) -> bool:
    features = get_exec().features
    return bool(
        (req.return_routed_experts and features.enable_return_routed_experts)
        or (req.return_indexer_topk and features.enable_return_indexer_topk)
    )


def keep_computed(req: Req, rows: torch.Tensor) -> torch.Tensor | None:
    """On a decode server, zero the rows of the prompt's tokens, which only the prefill server computed."""
    if req.retraction_count:  # its KV was copied out, and back into other slots
        message = "The request was moved in memory, and its routed experts and indexer choices were lost."
        req.finished_reason = FINISH_ABORT(message, HTTPStatus.SERVICE_UNAVAILABLE)
        return None
    decoded = max(len(req.output_ids_through_stop) - 1, 0)
    rows[: max(len(rows) - decoded, 0)] = 0
    return rows


def _collect_routed_experts(original: Hook, processor: object, req: Req) -> None:
    original(processor, req)
    if req.routed_experts is not None and get_disagg().disaggregation_mode == "decode":
        req.routed_experts = keep_computed(req, req.routed_experts)


def _collect_indexer_topk(original: Hook, processor: object, req: Req) -> None:
    original(processor, req)
    if (
        req.return_indexer_topk
        and req.indexer_topk is not None
        and get_disagg().disaggregation_mode == "decode"
    ):
        req.indexer_topk = keep_computed(req, req.indexer_topk)


HOOKS: dict[str, Hook] = {
    f"{RESULTS}._maybe_collect_routed_experts": _collect_routed_experts,
    f"{RESULTS}._maybe_collect_indexer_topk": _collect_indexer_topk,
}
