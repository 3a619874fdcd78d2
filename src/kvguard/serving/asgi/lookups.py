"""What the middleware itself answers a tenant: unknown paths, and the model's information."""

import json

from starlette.datastructures import URL
from starlette.types import Scope, Send

from kvguard.serving.asgi.reply import respond
from kvguard.serving.engine import Server
from kvguard.serving.refusals import JSON_HEADERS, Refusal, route_closed
from kvguard.serving.routes import UNLISTED, find_route

MODEL_INFO = ("/model_info", "/get_model_info")


async def redirect_or_refuse(scope: Scope, send: Send) -> None:
    """Answer an unknown path as SGLang would. It must not see one, since it would become a metric's label."""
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


async def send_model_info(server: Server, send: Send) -> None:
    await respond(send, 200, JSON_HEADERS, json.dumps(server.model_info()).encode())
