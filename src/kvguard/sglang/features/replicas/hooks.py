"""Which replica a message goes to, and in what order it arrives."""

import zlib
from typing import Any

from sglang.srt.managers.io_struct import AbortReq, DumperControlReqInput

from kvguard.sglang import control
from kvguard.sglang.hooks import Hook


def _follows_requests(message: object) -> bool:
    """Whether a message acts on the requests that were sent before it, and so must not overtake them.

    Under attention data parallelism SGLang sends a request to its replica, and other messages through rank 0.
    A request that a purge had overtaken would be cached after the receipt.
    """
    is_command = isinstance(message, DumperControlReqInput) and message.method == control.METHOD
    return is_command or isinstance(message, AbortReq)


def _send_control_message(original: Hook, controller: Any, message: object) -> None:
    if _follows_requests(message):
        controller.send_to_all_workers(message)
    else:
        original(controller, message)


def _split_work_and_control(original: Hook, receiver: object, messages: list[object]) -> Any:
    """Work goes to the ranks of the replica that received it. Of the rest, only rank 0's is passed on."""
    _, rest = original(receiver, [message for message in messages if not _follows_requests(message)])
    not_work = set(map(id, rest))
    return [message for message in messages if id(message) not in not_work], rest


def _route(original: Hook, controller: Any, request: Any) -> Any:
    """Send all turns of a session to one replica. No other has the earlier turns."""
    session = getattr(request, "session_params", None)
    if session and session.id and request.routed_dp_rank is None and request.bootstrap_room is None:
        request.routed_dp_rank = zlib.crc32(session.id.encode()) % len(controller.workers)
    return original(controller, request)


def _follow_room(original: Hook, controller: Any, request: Any) -> None:
    """A request without a room would stop the controller. A prefill scheduler refuses it."""
    if request.bootstrap_room is None:
        controller.round_robin_scheduler(request)
    else:
        original(controller, request)


_CONTROLLER = "sglang.srt.managers.data_parallel_controller.DataParallelController"
_RECEIVER = "sglang.srt.managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
HOOKS: dict[str, Hook] = {
    f"{_CONTROLLER}.send_control_message": _send_control_message,
    f"{_CONTROLLER}.maybe_external_dp_rank_routing": _route,
    f"{_CONTROLLER}.follow_bootstrap_room_scheduler": _follow_room,
    f"{_RECEIVER}._split_work_and_control_reqs": _split_work_and_control,
}
