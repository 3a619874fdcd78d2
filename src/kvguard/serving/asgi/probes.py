"""What a router's key gets: enough to discover a server and watch its load, and nothing about a tenant.

A router repeats these answers on routes of its own that ask for no key.
"""

import json
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvguard.policy import Policy
from kvguard.serving.asgi import lookups
from kvguard.serving.asgi.reply import respond
from kvguard.serving.engine import Server
from kvguard.serving.identity.signed import is_router
from kvguard.serving.refusals import JSON_HEADERS
from kvguard.serving.routes import Route

_SERVER_INFO = ("/server_info", "/get_server_info")
_PATHS = frozenset({*_SERVER_INFO, *lookups.MODEL_INFO, "/v1/models", "/v1/loads", "/metrics"})
_SETTINGS = (
    *("version", "tp_size", "dp_size", "pp_size", "load_balance_method", "disaggregation_mode"),
    *("context_length", "page_size", "max_total_num_tokens", "max_running_requests", "is_embedding"),
)
"""The rest of SGLang's settings holds keys, paths and addresses."""


def is_probe(policy: Policy, route: Route, scope: Scope) -> bool:
    if route.path not in _PATHS or scope["method"] != "GET":
        return False
    keys = [value for name, value in scope["headers"] if name == b"authorization"]
    return len(keys) == 1 and is_router(policy, keys[0])


async def answer(
    inner: ASGIApp, server: Server, route: Route, scope: Scope, receive: Receive, send: Send
) -> None:
    # Without the client's headers the answer is not compressed.
    scope = {**scope, "headers": []}
    if route.path in lookups.MODEL_INFO:
        await lookups.send_model_info(server, send)
    elif route.path in _SERVER_INFO:
        settings = await _fetch(inner, scope, receive)
        shown = {name: settings[name] for name in _SETTINGS if name in settings} | server.model_info()
        await respond(send, 200, JSON_HEADERS, json.dumps(shown).encode())
    elif route.path == "/v1/models":
        # The base model comes first. The others are tenants' LoRA adapters.
        models = await _fetch(inner, scope, receive)
        await respond(send, 200, JSON_HEADERS, json.dumps(models | {"data": models["data"][:1]}).encode())
    else:
        # SGLang's own loads and metrics. kvguard's, which name tenants, are not added.
        await inner(scope, receive, send)


async def _fetch(inner: ASGIApp, scope: Scope, receive: Receive) -> dict[str, Any]:
    parts: list[bytes] = []

    async def keep(message: Message) -> None:
        parts.append(message.get("body", b""))

    await inner(scope, receive, keep)
    return dict(json.loads(b"".join(parts)))
