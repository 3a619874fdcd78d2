"""SGLang warms up by calling its own HTTP routes. It gets a random key that ends with the warm-up.

The key is in no argument, file or log, and whoever held it would get a namespace that keeps nothing.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry

from kvguard.policy import generate_key, key_digest
from kvguard.sglang.hooks import Hook, attach, verify
from kvguard.sglang.http import tokenizing, validation
from kvguard.sglang.http.identity import Visit, acting_for
from kvguard.sglang.http.peers import Peers

ROUTES = ("/model_info", "/freeze_gc")
"""What it calls beside the routes that run the model."""

_thread = threading.local()
_digests: set[str] = set()


def is_current_key(key: str, peers: Peers | None) -> bool:
    digest = key_digest(key)
    # One worker's warm-up may be answered by another.
    return digest in _digests or (peers is not None and peers.marker(digest).exists())


def prepare(http_server: Any) -> None:
    """Hook the HTTP module. Only here, since the other processes would import it for nothing."""
    get_serving = http_server.get_serving
    http_server.get_serving = lambda: _WithKey(get_serving()) if hasattr(_thread, "key") else get_serving()
    hooks = HOOKS | tokenizing.HTTP_HOOKS | validation.HOOKS
    attach(hooks)
    HookRegistry.apply_hooks()
    verify(hooks)
    validation.stop_at_first_errors(http_server.app)


class _WithKey:
    """SGLang's serving settings, as the warm-up thread sees them."""

    def __init__(self, serving: Any) -> None:
        self._serving = serving
        self.api_key = self.admin_api_key = _thread.key

    def __getattr__(self, name: str) -> Any:
        return getattr(self._serving, name)


def _wait_and_warmup(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.entrypoints.http_server import get_global_state

    peers = get_global_state().tokenizer_manager.kvguard_front.peers
    _thread.key = generate_key()
    digest = key_digest(_thread.key)
    with contextlib.ExitStack() as undo:
        _digests.add(digest)
        undo.callback(_digests.remove, digest)
        if peers is not None:
            peers.marker(digest).touch()
            undo.callback(peers.marker(digest).unlink)
        return original(*args, **kwargs)


async def _execute_warmups(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with acting_for(Visit()):
        return await original(*args, **kwargs)


HOOKS: dict[str, Hook] = {
    "sglang.srt.entrypoints.http_server._wait_and_warmup": _wait_and_warmup,
    "sglang.srt.entrypoints.http_server.execute_warmups": _execute_warmups,
}
