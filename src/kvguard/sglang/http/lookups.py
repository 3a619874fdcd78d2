"""What the door answers itself to a tenant: paths that are no route, and the model's information."""

import json
from typing import Any

from starlette.datastructures import URL
from starlette.types import Scope, Send

from kvguard.sglang.http.refusals import JSON_HEADERS, Refusal, route_closed
from kvguard.sglang.http.reply import respond
from kvguard.sglang.http.routes import UNLISTED, find_route

MODEL_INFO = ("/model_info", "/get_model_info")


async def redirect_or_refuse(scope: Scope, send: Send) -> None:
    """As SGLang would, but it never sees the path: it labels metrics with those that it does not know."""
    path, root = scope["path"].rstrip("/"), scope.get("root_path", "")
    if find_route(scope["method"], path, root).access in ("tenant", "anyone"):
        location = str(URL(scope={**scope, "path": path}))
        await respond(send, 307, [*JSON_HEADERS, (b"location", location.encode("latin-1", "replace"))], b"")
        return
    others = {find_route(method, path, root) for method in ("GET", "POST")} - {UNLISTED}
    if not others:
        raise Refusal("not_found", "there is no such route")
    if all(route.access in ("tenant", "anyone") for route in others):
        raise Refusal("not_found", "this route does not take this method", 405)
    raise route_closed()


async def send_model_info(manager: Any, send: Send) -> None:
    """The served name stands for the paths, which tell of the operator's machines."""
    config = manager.model_config
    info = {
        **dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), manager.served_model_name),
        "is_generation": manager.is_generation,
        "has_image_understanding": config.is_image_understandable_model,
        "has_audio_understanding": config.is_audio_understandable_model,
    }
    await respond(send, 200, JSON_HEADERS, json.dumps(info).encode())
