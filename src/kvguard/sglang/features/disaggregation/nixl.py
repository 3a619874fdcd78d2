"""What SGLang 0.5's NIXL transfers lack for kvguard. In 1.0 they need no help.

As with Mooncake, a sender acknowledges an abort only once it has no write under way, so `holds` applies.
"""

import functools
from types import SimpleNamespace
from typing import Any

from sglang.srt.runtime_context import get_disagg

from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import IS_1_0


class Events:
    """Has a chunk's event, and with it the writing of the manifest, waited for. SGLang drops the event."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._waiting: dict[tuple[int, int, bool], Any] = {}

    def add(self, original: Hook, room: int, pages: Any, part: slice, last: bool, **kwargs: Any) -> None:
        if kwargs.get("wait_event") is not None and room in self._manager.transfer_infos:
            self._waiting[room, part.start, last] = kwargs["wait_event"]
        original(room, pages, part, last, **kwargs)

    def work(self, original: Hook, queue: Any, *args: Any) -> None:
        """An abort that comes during the wait is seen after it, before anything is written."""

        def get() -> Any:
            chunk = queue.get()
            if event := self._waiting.pop((chunk.room, chunk.index_slice.start, chunk.is_last_chunk), None):
                event.synchronize()
            return chunk

        original(SimpleNamespace(get=get), *args)


def await_handles(manager: Any, original: Hook, handles: list[Any], **kwargs: Any) -> tuple[bool, bool]:
    """Count a write that has failed as one that may still land, so that its abort is never acknowledged.

    NIXL reports an error when it gives up, and data that it had sent by then can arrive later.
    """
    settled, failed = original(handles, **kwargs)
    if settled and failed:
        settled = all(manager.agent.check_xfer_state(handle) == "DONE" for handle in handles)
    return settled, failed


def _init_manager(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
    """This runs before the subclass starts its threads."""
    original(manager, *args, **kwargs)
    if get_disagg().disaggregation_transfer_backend == "nixl":
        events = Events(manager)
        manager.add_transfer_request = functools.partial(events.add, manager.add_transfer_request)
        manager.transfer_worker = functools.partial(events.work, manager.transfer_worker)
        manager._await_handles = functools.partial(await_handles, manager, manager._await_handles)


HOOKS: dict[str, Hook] = (
    {} if IS_1_0 else {"sglang.srt.disaggregation.common.conn.CommonKVManager.__init__": _init_manager}
)
