"""Before a request is queued, set or refuse the options whose effect would depend on its neighbours."""

from typing import Any

from sglang.srt.runtime_context import get_exec, get_parallel

from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req, Scheduler
from kvguard.sglang.scheduler.outputs import captures, pooling, sampler


def _objection(scheduler: Scheduler, req: Req) -> str | None:
    params = req.sampling_params
    if not scheduler.is_generation and params.max_new_tokens > 1:
        return "This server runs an embedding model, which generates no tokens."
    if req.return_sampling_mask and req.is_prefill_only:
        return "return_sampling_mask needs max_new_tokens of at least 1."
    if scheduler.enable_hierarchical_cache and captures.asked_for(req):
        return (
            "return_routed_experts and return_indexer_topk are not allowed on this server: "
            "a page that HiCache loads comes without them."
        )
    if pooling.readout_positions(req) and get_parallel().attn_dp_enabled:
        # SGLang would tell the other replicas one number of rows of logits, and then compute another.
        return "Multi-item and setwise scores are not allowed on a server with attention data parallelism."
    if params.min_p > 0 and not versions.IS_1_0 and get_exec().deterministic.enable_deterministic_inference:
        return "min_p cannot be used on a server with --enable-deterministic-inference."
    return None


def _reads_outside_its_row(req: Req) -> bool:
    """Whether a position to be scored lies beyond the prompt, and so in a neighbour's tokens.

    That can happen because the positions are computed before SGLang truncates a prompt, or replaces a refused
    one by a single token.
    """
    positions = (*(req.token_indices_to_pool or ()), *(req.multi_item_delimiter_indices or ()))
    return not all(0 <= position < len(req.origin_input_ids) for position in positions)


def _refuse(req: Req, objection: str) -> None:
    """Refuse a request.

    SGLang still runs it, as one token, so turn off each option that could affect a batch.
    """
    if req.to_finish is None and not req.finished():
        req.set_finish_with_abort(objection)
    params = req.sampling_params
    params.max_new_tokens = params.min_new_tokens = 0
    params.min_p = 0.0
    req.return_sampling_mask = req.return_routed_experts = req.return_indexer_topk = False
    req.token_indices_to_pool = req.multi_item_delimiter_indices = None


def _settle(scheduler: Scheduler, req: Req) -> None:
    if not scheduler.is_generation:  # otherwise SGLang ignores the `dimensions` of the whole batch
        req.sampling_params.max_new_tokens = req.sampling_params.min_new_tokens = 0
    # If one request has `min_new_tokens`, SGLang reads the tokenizer of every request in its batch.
    if req.tokenizer is None:
        req.tokenizer = scheduler.tokenizer
    sampler.settle_temperature(req)


def _add_request_to_queue(original: Hook, scheduler: Scheduler, req: Req, *args: Any, **kwargs: Any) -> None:
    if not req.retracted_stain:
        if objection := _objection(scheduler, req):
            _refuse(req, objection)
        _settle(scheduler, req)
    original(scheduler, req, *args, **kwargs)
    # Only now is the prompt final: other hooks may have refused the request.
    if _reads_outside_its_row(req):
        _refuse(req, "The prompt is too long to be scored whole.")
    if req.token_type_ids is not None:
        req.token_type_ids = req.token_type_ids[: len(req.origin_input_ids)]


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler._add_request_to_queue": _add_request_to_queue
}
