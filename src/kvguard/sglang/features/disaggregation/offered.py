"""A prefill server takes one decode replica's offer of pages for each room, and no later one.

Each decode replica refuses a room that it has seen, but a tenant can send the same room to another. SGLang
would take that second offer as the start of a new transfer. It would forget the writes that are still under
way, and so acknowledge an abort too early. In 0.5 the offer can also stop a transfer's thread for good.
"""

import functools
import logging
import sys
from typing import Any

from sglang.srt.runtime_context import get_disagg

from kvguard.sglang.features.disaggregation.bootstrap import Rooms
from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import IS_1_0

logger = logging.getLogger(__name__)


class Offered:
    """Only the thread that reads the decode servers' messages calls this."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._rooms = Rooms(self._in_use)
        self._awaited: dict[int, int] = {}
        """How many ranks have yet to offer. A room's first offer says how many there are."""

    def accepts(self, room: int, ranks: int) -> bool:
        awaited = ranks if self._rooms.take(room) else self._awaited.pop(room, 0)
        if awaited > 1:
            self._awaited[room] = awaited - 1
        elif not awaited:
            logger.warning("kvguard: dropped a second offer of pages for one bootstrap_room")
        return awaited > 0

    def _in_use(self) -> list[int]:
        manager = self._manager
        writing = [*manager._staging_outstanding, *manager._deferred_ack_poisoned_rooms]
        return [*manager.transfer_infos, *writing]

    def on_transfer(self, original: Hook, info: Any) -> None:
        if self.accepts(info.room, info.required_dst_info_num):
            original(info)

    def handle(self, original: Hook, frames: list[bytes]) -> bool:
        """SGLang 0.5 first asks of each message whether it is an abort, and goes no further if so."""
        if original(frames):
            return True
        if get_disagg().disaggregation_transfer_backend == "nixl":
            frames = frames[1:]
        if not frames[0].isdigit():  # no offer
            return False
        info = sys.modules[type(self._manager).__module__].TransferInfo.from_zmq(frames)
        return not self.accepts(info.room, info.required_dst_info_num)


def _init_manager(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
    """This runs before the subclass starts its threads."""
    original(manager, *args, **kwargs)
    if manager.disaggregation_mode.value != "prefill":
        return
    offered = Offered(manager)
    if IS_1_0:
        manager._on_transfer = functools.partial(offered.on_transfer, manager._on_transfer)
    else:
        handle = manager._handle_abort_notification
        manager._handle_abort_notification = functools.partial(offered.handle, handle)


HOOKS: dict[str, Hook] = {"sglang.srt.disaggregation.common.conn.CommonKVManager.__init__": _init_manager}
