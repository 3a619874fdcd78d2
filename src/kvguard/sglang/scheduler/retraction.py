"""Sending running requests back to the queue, so that they later go on where they stopped."""

from collections.abc import Collection
from typing import Protocol, cast

from sglang.srt.environ import envs

from kvguard.sglang import versions
from kvguard.sglang.protocols import Batch, Req, Scheduler

MOST_RESERVED: int = envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.get()
"""SGLang keeps room for at most this many of a request's new tokens."""


class _Retirer(Protocol):
    def retract(self, req: Req, *, evict_for_req_count: int, offload_kv: bool) -> object: ...


class _HasRetirer(Protocol):
    """The scheduler of SGLang 1.0."""

    request_retirer: _Retirer


class _ReleasesRequests(Protocol):
    """The batch of SGLang 0.5."""

    def release_req(self, index: int, remaining: int, /) -> object: ...


def can_resume(req: Req) -> bool:
    """Whether a request can go on unharmed after a retraction.

    SGLang ends a retracted beam search, and would repeat the output of a request with input embeddings or
    hidden states. A request with `to_finish` is ending anyway.
    """
    return not (req.beam_group or req.input_embeds is not None or req.return_hidden_states or req.to_finish)


def retract(scheduler: Scheduler, batch: Batch, victims: Collection[Req]) -> None:
    """Send running requests back to the queue. Their prompts stay cached until the room is needed."""
    for req in victims:
        if versions.IS_1_0:
            cast(_HasRetirer, scheduler).request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)
        else:
            cast(_ReleasesRequests, batch).release_req(batch.reqs.index(req), 0)
    batch.filter_batch(reqs_to_exclude=list(victims))
    for req in victims:
        scheduler._add_request_to_queue(req, is_retracted=True)
