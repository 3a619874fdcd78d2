"""Starts the HTTP server on the sidecar's port, and the gRPC service with it."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from sglang.srt.arg_groups.overrides import declare_resolution

from kvguard.sglang.flags.features import settings_of
from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import IS_1_0


def _serve_grpc(original: Hook, server_args: Any) -> NoReturn:
    """SGLang would run the coroutine that this returns, but the HTTP server needs the thread to itself."""
    from sglang.srt.entrypoints import http_server

    from kvguard.sglang.features.grpc.server import listening

    setting = settings_of(server_args)
    port, router = setting("port"), http_server.app.router
    declare_resolution(server_args, "kvguard", port=setting("smg_http_sidecar_port") or port + 1)
    http_lifespan = router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[None]:
        async with http_lifespan(app), listening(app, setting, port):
            yield

    router.lifespan_context = lifespan
    http_server.launch_server(server_args)
    raise SystemExit


def _url(original: Hook, server_args: Any, port: int | None = None) -> Any:
    """SGLang's warm-up would call the port that was given, and not the one that HTTP has got."""
    return original(server_args, port or settings_of(server_args)("port"))


HOOKS: dict[str, Hook] = {}
if not IS_1_0:
    HOOKS["sglang.srt.entrypoints.grpc_server.serve_grpc"] = _serve_grpc
    HOOKS["sglang.srt.server_args.ServerArgs.url"] = _url
