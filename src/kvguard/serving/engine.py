"""All that `serving` asks of the inference engine. `kvguard.sglang.http.engine` answers for SGLang."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from kvguard.policy import Policy

T = TypeVar("T")

Replies = list[dict[str, Any]]
"""One JSON object from each data-parallel replica."""


class Schedulers(Protocol):
    """The processes that run the model, as the HTTP process reaches them."""

    def abort(self, rid: str) -> None:
        """Abort the request with this server id, if it has been sent. Does not wait."""

    def erase_sessions(self, prefix: str) -> None:
        """Close the sessions whose server ids begin so, and drop all compiled grammars. Does not wait."""

    async def status(self) -> Replies: ...

    async def reload(self, policy: Policy) -> None:
        """Hand over all that they enforce. Raises PolicyError if a replica cannot, as for want of room."""

    async def try_out(self, policy: Policy) -> None:
        """Raise PolicyError if `reload` would. Changes nothing."""

    async def purge(self, shares: Sequence[str]) -> Replies:
        """Erase these shares' cache entries, and return the receipts."""

    def keep(self, task: asyncio.Task[T]) -> None:
        """Hold a background task until it ends, or until the engine shuts down and cancels it."""


class Server(Protocol):
    """The engine's model and settings, as far as the middleware needs them."""

    @property
    def version(self) -> str: ...

    @property
    def context_len(self) -> int: ...

    @property
    def truncates_prompts(self) -> bool:
        """Whether a prompt that is too long is cut, and not refused."""

    @property
    def decompresses_bodies(self) -> bool: ...

    def model_info(self) -> dict[str, object]:
        """What a tenant may know of the model."""
