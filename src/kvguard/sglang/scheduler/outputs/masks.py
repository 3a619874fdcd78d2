"""Sampling masks, which only some of a batch's rows have."""

from typing import Any

from sglang.srt.layers.logits_processor import SamplingMaskStatus
from sglang.srt.sampling.sampling_mask import SamplingMaskRows

from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req
from kvguard.sglang.scheduler.outputs.prefill import RESULTS


def _materialize(original: Hook, reqs: list[Req], output: Any) -> None:
    """Blank the mask of a withheld step. Its row must stay: masks are matched to requests by counting."""
    if output is None or output.sampling_mask_output is None:
        return
    original(reqs, output)
    for row, req in enumerate(reqs):
        if req.return_sampling_mask and req.discard_output_reason is not None:
            output.next_token_sampling_mask_status[row] = SamplingMaskStatus.OK
            output.next_token_sampling_mask_idx[row] = output.next_token_sampling_logprobs[row] = []


def _handle_batch_output(original: Hook, manager: object, outputs: object) -> Any:
    """Fill in an empty mask for each request that has none, or the HTTP process would stop.

    A request that asked for a mask has none if the scheduler refused it.
    """
    if masks := getattr(outputs, "output_token_sampling_mask", None):
        masks[:] = [SamplingMaskRows().take() if mask is None else mask for mask in masks]
    return original(manager, outputs)


HOOKS: dict[str, Hook] = {f"{RESULTS}.materialize_sampling_mask_output": _materialize}
if not versions.IS_1_0:
    HOOKS["sglang.srt.managers.tokenizer_manager.TokenizerManager._handle_batch_output"] = (
        _handle_batch_output
    )
