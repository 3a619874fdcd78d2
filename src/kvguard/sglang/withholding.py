"""How a request with an incident ends: with an error, and without the step's output."""

from http import HTTPStatus

from sglang.srt.managers.schedule_batch import FINISH_ABORT

from kvguard.sglang.names import VIOLATION
from kvguard.sglang.protocols import Req
from kvguard.sglang.request_state import FinishReason, RequestState


def violation(state: RequestState) -> FinishReason:
    """Return the error that ends a failed request. It tells the client the incident's id and nothing else.

    The status is an HTTPStatus because, with a plain int, SGLang's OpenAI streams would end silently.
    """
    message = f"{VIOLATION}: incident {state.incident}"
    reason: FinishReason = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR, VIOLATION)
    return reason


def withhold_output(req: Req, decoding: bool) -> None:
    """End a request with the step whose result SGLang is about to process, and send nothing of that step."""
    req.discard_output_reason = violation(req.kvguard)
    # These outputs cannot be cut off before the failed step: SGLang sends them whole, or gathers them through
    # the row, which may be wrong. For the sampling mask, see `outputs.masks`.
    req.return_hidden_states = req.return_routed_experts = req.return_indexer_topk = False
    if decoding:
        # A decode step ignores `discard_output_reason` and appends its token anyway. But SGLang sends tokens
        # only up to `finished_len`.
        req.to_finish = req.discard_output_reason
        req.finished_len = len(req.output_ids)
        req.require_reasoning = False  # otherwise the count of reasoning tokens would depend on that token
