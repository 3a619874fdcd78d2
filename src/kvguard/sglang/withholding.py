"""How a request with an incident ends: with an error, and without the step's output."""

from http import HTTPStatus

from sglang.srt.managers.schedule_batch import FINISH_ABORT

from kvguard.sglang.names import VIOLATION
from kvguard.sglang.protocols import Req
from kvguard.sglang.request_state import FinishReason, RequestState


def violation(state: RequestState) -> FinishReason:
    """The client learns the incident's id and nothing else.

    The status is an HTTPStatus because, with a plain int, SGLang's OpenAI streams would end silently.
    """
    message = f"{VIOLATION}: incident {state.incident}"
    reason: FinishReason = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR, VIOLATION)
    return reason


def withhold_output(req: Req, decoding: bool) -> None:
    """End a request with the step whose result SGLang is about to process, and send nothing of that step."""
    req.discard_output_reason = violation(req.kvguard)
    # These are sent whole, or gathered through the row. For the sampling mask, see `outputs.masks`.
    req.return_hidden_states = req.return_routed_experts = req.return_indexer_topk = False
    if decoding:
        # Decode ignores the discard and appends its token, but sends only up to `finished_len`.
        req.to_finish = req.discard_output_reason
        req.finished_len = len(req.output_ids)
        req.require_reasoning = False  # or the usage count would tell something of that token
