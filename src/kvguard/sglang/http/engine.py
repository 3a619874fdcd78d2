"""SGLang's tokenizer manager, in the terms of `kvguard.serving.engine`."""

import asyncio
from collections.abc import Sequence
from typing import Any, TypeVar

from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import CloseSessionReqInput
from sglang.version import __version__

from kvguard.policy import Policy
from kvguard.serving.background import in_background
from kvguard.serving.engine import Replies
from kvguard.serving.identity.context import acting_for
from kvguard.sglang import control
from kvguard.sglang.http.objects import TokenizerManager
from kvguard.sglang.names import ALL_SESSIONS

T = TypeVar("T")


class SglangSchedulers:
    def __init__(self, manager: TokenizerManager) -> None:
        self._manager = manager
        self._handed_over: dict[str, Any] | None = None
        """What every replica has taken from this process, unless that is in doubt."""

    def abort(self, rid: str) -> None:
        if (state := self._manager.rid_to_state.get(rid)) is not None and state.dispatched:
            # Within a tenant's request, the hook on `abort_request` would take `rid` for a client's id.
            with acting_for(None):
                self._manager.abort_request(rid)

    def erase_sessions(self, prefix: str) -> None:
        self._manager._dispatch_to_scheduler(CloseSessionReqInput(session_id=prefix + ALL_SESSIONS))

    async def status(self) -> Replies:
        return await control.status(self._manager)

    async def reload(self, policy: Policy) -> None:
        """A change of keys, for one, is nothing to the schedulers, and 100,000 shares would stall them."""
        settings = await in_background(control.settings_of, policy)
        if settings != self._handed_over:
            self._handed_over = None
            await control.reload(self._manager, settings)
            self._handed_over = settings

    async def try_out(self, policy: Policy) -> None:
        await control.reload(self._manager, await in_background(control.settings_of, policy), trial=True)

    async def purge(self, shares: Sequence[str]) -> Replies:
        return await control.purge(self._manager, shares)

    def keep(self, task: asyncio.Task[T]) -> None:
        tasks = self._manager.asyncio_tasks
        tasks.add(task)
        task.add_done_callback(tasks.discard)


class SglangServer:
    version: str = __version__

    def __init__(self, manager: TokenizerManager) -> None:
        self._manager = manager

    @property
    def context_len(self) -> int:
        return self._manager.model_config.context_len

    @property
    def truncates_prompts(self) -> bool:
        return self._manager.allow_auto_truncate

    @property
    def decompresses_bodies(self) -> bool:
        return bool(envs.SGLANG_ENABLE_REQUEST_DECOMPRESSION.get())

    def model_info(self) -> dict[str, object]:
        """The served name stands in for the paths, which would tell of the operator's machines."""
        manager, config = self._manager, self._manager.model_config
        return {
            **dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), manager.served_model_name),
            "is_generation": manager.is_generation,
            "has_image_understanding": config.is_image_understandable_model,
            "has_audio_understanding": config.is_audio_understandable_model,
        }
