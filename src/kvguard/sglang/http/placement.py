"""Sends a tenant's requests to the data-parallel replica that has its cache, by the routing key (G13)."""

import functools

from sglang.srt.runtime_context import get_parallel

from kvguard.serving.identity.context import RequestContext
from kvguard.serving.identity.routing import routing_key
from kvguard.serving.placement import Placement
from kvguard.sglang.http.objects import TokenizedInput, TokenizerManager


@functools.cache
def _placement(replicas: int, method: str) -> Placement | None:
    """None with one replica, or where the operator names one of SGLang's methods. Those are blind too."""
    return Placement(replicas) if replicas > 1 and method == "auto" else None


class Placements:
    """Those of one call of the model. `give_back` may be called twice."""

    def __init__(self, manager: TokenizerManager, context: RequestContext) -> None:
        self._keyring, self._context = manager.kvguard_tenancy.policy.keyring, context
        self._placement = _placement(get_parallel().num_dp_ranks, manager.server_args.load_balance_method)
        self._taken: list[tuple[str, int, int]] = []

    def place(self, tokenized: TokenizedInput, sequences: int) -> None:
        context = self._context
        if context.hints.via_edge:
            # The client's choice, or that of a router which knows the replicas and may go by the prompt.
            tokenized.routed_dp_rank = None
        if (placement := self._placement) is None or context.tenant is None:
            return
        if tokenized.routed_dp_rank is None and not _has_its_place(tokenized):
            key = routing_key(self._keyring, context.tenant, context.user, context.hints.conversation)
            tokenized.routed_dp_rank = replica = placement.take(key, sequences)
            self._taken.append((key, replica, sequences))

    def give_back(self) -> None:
        while self._taken and self._placement is not None:
            self._placement.give_back(*self._taken.pop())


def _has_its_place(tokenized: TokenizedInput) -> bool:
    """The controller places a session's turn by the session, and a disaggregated request by its room."""
    session = getattr(tokenized, "session_params", None)
    in_session = session is not None and session.id is not None
    return in_session or getattr(tokenized, "bootstrap_room", None) is not None
