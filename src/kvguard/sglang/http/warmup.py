"""Gives SGLang's warm-up, which calls the server's own routes, a key for as long as it runs."""

import threading
from types import ModuleType
from typing import Any

from kvguard.serving.identity.context import RequestContext, acting_for
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http.objects import TokenizerManager

_thread = threading.local()
"""Has a `key` only in the warm-up's thread."""


def show_key_to_warmup(http_server: ModuleType) -> None:
    """The warm-up sends the `api_key` of SGLang's serving settings."""
    get_serving = http_server.get_serving

    def get_serving_with_key() -> object:
        return _WithKey(get_serving()) if hasattr(_thread, "key") else get_serving()

    http_server.get_serving = get_serving_with_key  # type: ignore[attr-defined]


class _WithKey:
    """SGLang's serving settings, as the warm-up's thread sees them."""

    def __init__(self, serving: object) -> None:
        self._serving = serving
        self.api_key = self.admin_api_key = _thread.key

    def __getattr__(self, name: str) -> object:
        return getattr(self._serving, name)


def _wait_and_warmup(original: Hook, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.entrypoints.http_server import get_global_state

    manager: TokenizerManager = get_global_state().tokenizer_manager
    with manager.kvguard_tenancy.warmup_keys.issue() as key:
        _thread.key = key
        return original(*args, **kwargs)


async def _execute_warmups(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """Those of `--warmups` call the tokenizer manager directly, so they need a context and no key."""
    with acting_for(RequestContext()):
        return await original(*args, **kwargs)


HOOKS: dict[str, Hook] = {
    "sglang.srt.entrypoints.http_server._wait_and_warmup": _wait_and_warmup,
    "sglang.srt.entrypoints.http_server.execute_warmups": _execute_warmups,
}
