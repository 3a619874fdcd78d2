"""Sending running requests back to the queue, so that they later go on where they stopped."""

from collections.abc import Collection
from typing import Any

import torch
from sglang.srt.environ import envs

from kvguard.sglang import versions
from kvguard.sglang.hooks import Hook

MOST_RESERVED: int = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
"""SGLang keeps room for at most this many of a request's new tokens."""


def can_resume(req: Any) -> bool:
    """SGLang ends a retracted beam search, and would repeat these other outputs."""
    return not (req.beam_group or req.input_embeds is not None or req.return_hidden_states or req.to_finish)


def retract(scheduler: Any, batch: Any, victims: Collection[Any]) -> None:
    """Their prompts stay in the cache until something else needs the room."""
    for req in victims:
        if versions.IS_1_0:
            scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
        else:
            batch.release_req(batch.reqs.index(req), 0)
    batch.filter_batch(reqs_to_exclude=list(victims))
    for req in victims:
        scheduler._add_request_to_queue(req, is_retracted=True)


def _replay_penalties(original: Hook, orchestrator: Any, vocab_size: int, batch: Any, **kwargs: Any) -> None:
    """In 0.5 a retracted request's penalties and `min_new_tokens` forget its output so far."""
    original(orchestrator, vocab_size, batch, **kwargs)
    if not orchestrator.is_required or batch.forward_mode.is_prebuilt():
        return
    for row, req in enumerate(batch.reqs):
        if not req.output_ids:
            continue
        # Under overlap SGLang counts each token a step late, and begins with the prompt's last.
        seen = [req.origin_input_ids[-1], *req.output_ids[:-1]] if batch.enable_overlap else [*req.output_ids]
        tokens, params = torch.tensor(seen, device=batch.device), req.sampling_params
        for state in map(vars, orchestrator.penalizers.values()):
            if (table := state.get("cumulated_frequency_penalties")) is not None:
                table[row].index_add_(0, tokens, table.new_full(tokens.shape, params.frequency_penalty))
            elif (table := state.get("cumulated_presence_penalties")) is not None:
                table[row, tokens] = params.presence_penalty
            elif (table := state.get("cumulated_repetition_penalties")) is not None:
                table[row, tokens] = params.repetition_penalty
            elif (table := state.get("len_output_tokens")) is not None:
                table[row] = len(seen)


HOOKS: dict[str, Hook] = (
    {}
    if versions.IS_1_0
    else {
        "sglang.srt.sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator.__init__": _replay_penalties
    }
)
