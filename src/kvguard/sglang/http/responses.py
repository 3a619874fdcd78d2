"""Replaces the dictionaries of SGLang's Responses API with ones in which each holder sees only its own."""

from collections.abc import Awaitable, Mapping
from typing import Any, Protocol

from kvguard.errors import UnguardedError
from kvguard.serving.identity.context import tenant_context
from kvguard.serving.responses import StoredResponses
from kvguard.serving.tenancy import Tenancy
from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import RESPONSE_STORES


class _Response(Protocol):
    error: dict[str, str] | None


class _ResponsesApi(Protocol):
    """`OpenAIServingResponses`."""

    response_store: Mapping[str, _Response]
    _run_background_request: Hook


def guard_responses(tenancy: Tenancy, serving: _ResponsesApi) -> None:
    for name in RESPONSE_STORES:
        if getattr(serving, name, None) != {}:
            raise UnguardedError(f"SGLang's {name} is not the empty dictionary that kvguard replaces")
        setattr(serving, name, StoredResponses(tenancy, name))
    original = serving._run_background_request

    def begin_in_background(*args: Any, **kwargs: Any) -> Awaitable[None]:
        """No coroutine itself: the tally must be held before the HTTP request that began this has ended."""
        if (context := tenant_context()) is not None and context.tally is not None:
            context.tally.hold()
        return run_in_background(*args, **kwargs)

    async def run_in_background(request: Any, *args: Any, **kwargs: Any) -> None:
        """SGLang marks a background response as failed without saying why. This adds the refusal."""
        context = tenant_context()
        try:
            await original(request, *args, **kwargs)
        except AssertionError:
            # SGLang asserts that the response is still stored, and after a purge it is not.
            if context is None or context.refusal is None:
                raise
        finally:
            if context is not None and context.tally is not None:
                context.tally.release(context.refusal.status_code if context.refusal else None)
        if context and context.refusal and (stored := serving.response_store.get(request.request_id)):
            stored.error = {"code": "server_error", "message": str(context.refusal)}

    serving._run_background_request = begin_in_background
