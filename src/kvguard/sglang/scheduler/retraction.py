"""Sending running requests back to the queue, so that they later go on where they stopped."""

from collections.abc import Collection
from typing import Any

from sglang.srt.environ import envs

from kvguard.sglang import versions
from kvguard.sglang.protocols import Req

MOST_RESERVED: int = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
"""SGLang keeps room for at most this many of a request's new tokens."""


def can_resume(req: Req) -> bool:
    """SGLang ends a retracted beam search, and would repeat these other outputs."""
    return not (req.beam_group or req.input_embeds is not None or req.return_hidden_states or req.to_finish)


def retract(scheduler: Any, batch: Any, victims: Collection[Req]) -> None:
    """Their prompts stay in the cache until something else needs the room."""
    for req in victims:
        if versions.IS_1_0:
            scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
        else:
            batch.release_req(batch.reqs.index(req), 0)
    batch.filter_batch(reqs_to_exclude=list(victims))
    for req in victims:
        scheduler._add_request_to_queue(req, is_retracted=True)
