"""Sessions: how many a tenant has, and what their histories may hold. Only the scheduler knows them all.

kvguard records which turn continues which. SGLang 0.5 has a tree of turns for that, but kvguard unlinks its
nodes, because SGLang walks the tree by recursion and fails on a repeated id.
"""

from collections import defaultdict
from http import HTTPStatus
from typing import Any, Protocol, cast

from sglang.srt.managers.io_struct import OpenSessionReqOutput
from sglang.srt.managers.schedule_batch import FINISH_ABORT

from kvguard.pages.ranks import Ranks
from kvguard.serving.bounds.histories import Histories
from kvguard.serving.identity.handles import SESSION_PREFIX_LENGTH
from kvguard.sglang.hooks import Hook
from kvguard.sglang.names import ALL_SESSIONS
from kvguard.sglang.protocols import Req
from kvguard.sglang.versions import IS_1_0

_REAP_SECONDS = 1.0
_BYTES_PER_TOKEN = 16


class _Session(Protocol):
    kvguard_sessions: "Sessions"
    session_id: str
    timeout: float | None
    turns: dict[str, Any]
    """In SGLang 1.0. A turn is its request."""
    req_nodes: dict[str, Any]
    """In SGLang 0.5. A turn is a node that holds its request."""

    def is_timed_out(self) -> bool: ...


class _Controller(Protocol):
    def get(self, session_id: str) -> _Session: ...


class _SessionParams(Protocol):
    offset: int | None
    drop_previous_output: bool | None


class _MediaItem(Protocol):
    feature: object
    offsets: list[tuple[int, int]] | None


class _Media(Protocol):
    mm_items: list[_MediaItem]


class _TurnRequest(Req, Protocol):
    inflight_steps: int
    """In SGLang 1.0 only."""


class Sessions:
    """kvguard's record of the sessions in one scheduler's `SessionController`."""

    def __init__(self, controller: _Controller, ranks: Ranks) -> None:
        self.controller, self.ranks = controller, ranks
        self.tenants: defaultdict[str, Histories] = defaultdict(Histories)
        self.timed: dict[str, _Session] = {}
        self.reaped = 0.0

    def of(self, session_id: str) -> Histories:
        return self.tenants[session_id[:SESSION_PREFIX_LENGTH]]

    def count(self, session_id: str) -> int:
        histories = self.tenants.get(session_id[:SESSION_PREFIX_LENGTH])
        return 0 if histories is None else len(histories.sessions)

    def add(self, session: _Session) -> None:
        session.kvguard_sessions = self
        self.of(session.session_id).open(session.session_id)
        if session.timeout is not None:
            self.timed[session.session_id] = session

    def remove(self, session_id: str) -> None:
        self.timed.pop(session_id, None)
        self.of(session_id).close(session_id)
        if not self.count(session_id):
            del self.tenants[session_id[:SESSION_PREFIX_LENGTH]]


def _begin_sessions(original: Hook, scheduler: Any, recv_req: Any) -> Any:
    if not hasattr(controller := scheduler.session_controller, "kvguard_sessions"):
        controller.kvguard_sessions = Sessions(controller, Ranks(scheduler.attn_tp_cpu_group))
    return original(scheduler, recv_req)


def open_session(original: Hook, controller: Any, recv_req: Any) -> Any:
    """Open a session, unless the tenant has reached its limit.

    The HTTP process sends that limit in the message's `rid`, which is otherwise unused. A refusal returns the
    limit in its own `rid`.
    """
    sessions, session_id = controller.kvguard_sessions, recv_req.session_id
    if session_id not in controller and sessions.count(session_id) >= int(recv_req.rid or 0):
        return OpenSessionReqOutput(session_id=session_id, success=False, rid=recv_req.rid or "0")
    output = original(controller, recv_req)
    if output.success:
        sessions.add(controller.get(session_id))
    return output


def close_sessions(original: Hook, scheduler: Any, recv_req: Any) -> Any:
    """A purge closes all of a tenant's sessions with one message, whichever worker opened them."""
    if not recv_req.session_id.endswith(ALL_SESSIONS):
        return original(scheduler, recv_req)
    prefix = recv_req.session_id.removesuffix(ALL_SESSIONS)
    for session_id in [known for known in scheduler.session_controller.sessions if known.startswith(prefix)]:
        original(scheduler, type(recv_req)(session_id=session_id))
    # Compiled grammars hold a tenant's text too, and cannot be found by tenant.
    scheduler.grammar_manager.clear()
    return None


def _close(original: Hook, controller: Any, session_id: str) -> None:
    session = controller.get(session_id)
    # Closing frees the turns' media, which a running turn may still read. If the session has no turns by
    # then, the media are freed when that turn ends.
    if any(_is_live(_request(turn)) for turn in _turns(session).values()):
        _turns(session).clear()
    original(controller, session_id)
    _turns(session).clear()
    controller.kvguard_sessions.remove(session_id)


def _reap(original: Hook, controller: Any, now: float, *args: Any, **kwargs: Any) -> None:
    """Close expired sessions. Each rank has its own clock, so they first agree on which those are."""
    sessions = getattr(controller, "kvguard_sessions", None)
    if sessions is None or not sessions.timed:
        return
    ranks = sessions.ranks
    if ranks.highest([now - sessions.reaped > _REAP_SECONDS])[0]:
        sessions.reaped = now
        expired = ranks.highest([session.is_timed_out() for session in sessions.timed.values()])
        for session_id, is_expired in zip(list(sessions.timed), expired, strict=True):
            if is_expired:
                controller._close(session_id)


def create_turn(original: Hook, session: _Session, recv_req: Any, *args: Any, **kwargs: Any) -> Any:
    sessions, params, turns = session.kvguard_sessions, recv_req.session_params, _turns(session)
    histories = sessions.of(session.session_id)
    parent = _request(turns[params.rid]) if params.rid in turns else None
    if fault := parent and _why_not_continue(parent, params):
        params.rid, params.replace = "", False  # no turn has this id, so SGLang refuses it
    replaces = bool(params.replace)
    if replaces and (parent is None or parent.finished()):
        params.replace = False
    req = original(session, recv_req, *args, **kwargs)
    if req.to_finish is not None:
        recv_req.mm_inputs = None
        if fault:
            req.to_finish = FINISH_ABORT(fault, HTTPStatus.BAD_REQUEST)
        return req
    turn = turns.pop(req.rid)
    if not IS_1_0 and turn.parent is not None:
        turn.parent.children, turn.parent = [], None
    for rid in histories.forget_after(session.session_id, params.rid) if replaces else ():
        if rid in turns and not (replaced := _request(turns.pop(rid))).finished():
            replaced.to_finish = FINISH_ABORT()
    tokens = len(req.origin_input_ids) + _media_bytes(recv_req.mm_inputs) // _BYTES_PER_TOKEN
    for session_id, rid in histories.add(session.session_id, req.rid, params.rid, tokens):
        _turns(sessions.controller.get(session_id)).pop(rid, None)
    turns[req.rid] = turn
    return req


def _why_not_continue(parent: Req, params: _SessionParams) -> str | None:
    # When SGLang refuses a request, it replaces the prompt by the single token 0.
    is_stub = len(parent.origin_input_ids) == 1 and parent.origin_input_ids[0] == 0
    if is_stub and isinstance(parent.finished_reason or parent.to_finish, FINISH_ABORT):
        return "session_params.rid names a turn that was refused, so it has no history"
    if not IS_1_0 and params.offset and parent.multimodal_inputs is not None:
        output = 0 if params.drop_previous_output else len(parent.output_ids)
        kept = len(range(len(parent.origin_input_ids) + output)[: params.offset])
        items = cast(_Media, parent.multimodal_inputs).mm_items
        if any(end >= kept for item in items for _, end in item.offsets or ()):
            return "session_params.offset cannot cut off an earlier turn's media"
    return None


def _turns(session: _Session) -> dict[str, Any]:
    return session.turns if IS_1_0 else session.req_nodes


def _request(turn: Any) -> _TurnRequest:
    req: _TurnRequest = turn if IS_1_0 else turn.req
    return req


def _is_live(req: _TurnRequest) -> bool:
    return not req.finished() or (IS_1_0 and req.inflight_steps > 0)


def _media_bytes(media: _Media | None) -> int:
    return sum(getattr(item.feature, "nbytes", 0) for item in getattr(media, "mm_items", None) or ())


_SESSIONS = "sglang.srt.session.session_controller"

HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler.open_session": _begin_sessions,
    "sglang.srt.managers.scheduler.Scheduler.close_session": close_sessions,
    f"{_SESSIONS}.SessionController.open": open_session,
    f"{_SESSIONS}.SessionController._close": _close,
    f"{_SESSIONS}.SessionController.maybe_reap": _reap,
    f"{_SESSIONS}.Session.create_req": create_turn,
}
