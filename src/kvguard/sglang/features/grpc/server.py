"""The gRPC server. A method that has no handler here does not exist."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from sglang.srt.utils.network import NetworkAddress
from smg_grpc_proto import sglang_scheduler_pb2 as proto
from starlette.types import ASGIApp

from kvguard.sglang.features.grpc import messages
from kvguard.sglang.features.grpc.exchange import Exchange
from kvguard.sglang.flags.features import Settings

MAX_MESSAGE_BYTES = 8 * 2**20
"""Room for a million tokens and their text. A message is converted on the event loop."""
_GRACE_SECONDS = 5


async def _generate(exchange: Exchange) -> AsyncIterator[Any]:
    replies = None
    async for output in exchange.post("/generate", proto.GenerateRequest, messages.generate_body):
        replies = replies or messages.Replies(exchange.request)
        for reply in replies.of(output):
            yield reply


async def _embed(exchange: Exchange) -> AsyncIterator[Any]:
    async for output in exchange.post("/encode", proto.EmbedRequest, messages.embed_body):
        vector, tokens = output["embedding"], output["meta_info"]["prompt_tokens"]
        yield proto.EmbedResponse(embedding=vector, embedding_dim=len(vector), prompt_tokens=tokens)


async def _abort(exchange: Exchange) -> AsyncIterator[Any]:
    async for _ in exchange.post("/abort_request", proto.AbortRequest, messages.abort_body):
        yield proto.AbortResponse(success=True)


async def _model_info(exchange: Exchange) -> AsyncIterator[Any]:
    async for info in exchange.get("/model_info"):
        named = ("model_path", "tokenizer_path", "served_model_name", "is_generation")
        yield proto.GetModelInfoResponse(**{name: info.get(name) for name in named})


async def _health(exchange: Exchange) -> AsyncIterator[Any]:
    yield proto.HealthCheckResponse(healthy=await exchange.succeeds("/health_generate"))


async def _standard_health(exchange: Exchange) -> AsyncIterator[Any]:
    status = "SERVING" if await exchange.succeeds("/health") else "NOT_SERVING"
    yield health_pb2.HealthCheckResponse(status=status)


_SERVICES = {
    "sglang.grpc.scheduler.SglangScheduler": {
        "Generate": _generate,
        "Embed": _embed,
        "Abort": _abort,
        "GetModelInfo": _model_info,
        "HealthCheck": _health,
    },
    "grpc.health.v1.Health": {"Check": _standard_health},
}


def _handler(app: ASGIApp, method: Any) -> Any:
    """Streams look like single messages on the wire, and let the key be checked before a message is read."""

    async def handle(_: object, context: Any) -> None:
        async with Exchange(app, context) as exchange:
            async for reply in method(exchange):
                await context.write(reply.SerializeToString())

    return grpc.stream_stream_rpc_method_handler(handle)


@contextlib.asynccontextmanager
async def listening(app: ASGIApp, setting: Settings, port: int) -> AsyncIterator[None]:
    options = {
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.so_reuseport": 0,  # or another server on this port would silently get some of the calls
        # SGLang's routers ping idle connections.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 10_000,
    }
    services = [
        grpc.method_handlers_generic_handler(service, {name: _handler(app, m) for name, m in methods.items()})
        for service, methods in _SERVICES.items()
    ]
    server = grpc.aio.server(handlers=services, options=list(options.items()))
    address = NetworkAddress(setting("host"), port).to_host_port_str()
    if setting("ssl_certfile"):
        key, chain = (Path(setting(name)).read_bytes() for name in ("ssl_keyfile", "ssl_certfile"))
        server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))
    else:
        server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)
