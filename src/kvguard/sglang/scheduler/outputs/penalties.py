"""SGLang 0.5 counts a request's tokens for its penalties in a way that depends on its neighbours.

With overlap scheduling it counts the newest token that has reached the host. That token is usually one step
old, but it is current if a neighbour's prefill ran in between. And after a retraction the counts are lost.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Batch


def _on_device(tokens: Sequence[int], batch: Batch) -> torch.Tensor:
    pinned = torch.tensor(tokens, dtype=torch.int64, pin_memory=batch.device == "cuda")
    # A prompt can end in a media marker, which lies beyond the vocabulary.
    return pinned.clamp_(max=batch.model_config.vocab_size - 1).to(batch.device, non_blocking=True)


def _count_step(original: Hook, batch: Any) -> None:
    if not batch.enable_overlap or not batch.spec_algorithm.is_none():
        original(batch)
        return
    tokens = []
    for req, length in zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True):
        fed = min(length - len(req.origin_input_ids), len(req.output_ids))
        tokens.append(req.output_ids[fed - 1] if fed > 0 else req.origin_input_ids[-1])
    batch.sampling_info.penalizer_orchestrator.cumulate_output_tokens(_on_device(tokens, batch))


def _prepare_for_extend(original: Hook, batch: Any) -> None:
    original(batch)
    orchestrator = batch.sampling_info.penalizer_orchestrator
    if not orchestrator.is_required:
        return
    for row, req in enumerate(batch.reqs):
        if output := list(req.output_ids):
            counted = [req.origin_input_ids[-1], *output[:-1]] if batch.enable_overlap else output
            for penalizer in orchestrator.penalizers.values():
                if penalizer.is_prepared():
                    _recount(penalizer, row, _on_device(counted, batch))


def _recount(penalizer: Any, row: int, tokens: torch.Tensor) -> None:
    match type(penalizer).__name__:
        case "BatchedFrequencyPenalizer":
            each = penalizer.frequency_penalties[row].expand(len(tokens))
            penalizer.cumulated_frequency_penalties[row].index_add_(0, tokens, each)
        case "BatchedPresencePenalizer":
            penalizer.cumulated_presence_penalties[row, tokens] = penalizer.presence_penalties[row]
        case "BatchedRepetitionPenalizer":
            penalizer.cumulated_repetition_penalties[row, tokens] = penalizer.repetition_penalties[row]
        case "BatchedMinNewTokensPenalizer":
            penalizer.len_output_tokens[row] = len(tokens)


_BATCH = "sglang.srt.managers.schedule_batch.ScheduleBatch"
HOOKS: dict[str, Hook] = (
    {}
    if versions.IS_1_0
    else {
        f"{_BATCH}.cumulate_penalty_output_tokens": _count_step,
        f"{_BATCH}.prepare_for_extend": _prepare_for_extend,
    }
)
