"""One gRPC call as one request to the ASGI app."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import grpc
import orjson
from google.protobuf.message import DecodeError
from starlette.types import ASGIApp, Message

from kvguard.serving.refusals import Refusal

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_NOT_PASSED_ON = ("content-", "accept", "x-body-compressed")
"""Metadata that would describe the body or the reply, and neither is the client's."""
_MAX_DETAILS = 1000
"""They are sent as metadata, and clients drop a call whose metadata is long."""

_running: set[asyncio.Future[None]] = set()
"""The app may go on after its call has ended, and the event loop holds tasks only weakly."""


class Exchange:
    """Leaving the block is to the app what a closed connection is. An error from the app ends the call."""

    request: Any
    """The call's message, once the app has asked for its body."""

    def __init__(self, app: ASGIApp, context: Any) -> None:
        self._app, self._context = app, context
        self._sent: asyncio.Queue[Message | None] = asyncio.Queue()
        self._taken, self._closed = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed.set()
        self._taken.set()

    def post(self, path: str, kind: Any, body_of: Callable[[Any], object]) -> AsyncIterator[Any]:
        async def body() -> bytes:
            try:
                self.request = kind.FromString(await self._context.read())
            except (DecodeError, TypeError):
                raise Refusal("bad_request", f"the call holds no valid {kind.__name__}") from None
            return orjson.dumps(body_of(self.request))

        self._start("POST", path, body)
        return self._documents()

    def get(self, path: str) -> AsyncIterator[Any]:
        self._start("GET", path, None)
        return self._documents()

    async def succeeds(self, path: str) -> bool:
        self._start("GET", path, None)
        return bool((await self._next())["status"] == HTTPStatus.OK)

    def _start(self, method: str, path: str, body: Callable[[], Any] | None) -> None:
        bodies = [body]

        async def receive() -> Message:
            if not bodies:
                await self._closed.wait()
                return {"type": "http.disconnect"}
            read = bodies.pop()
            return {"type": "http.request", "body": await read() if read else b""}

        async def send(message: Message) -> None:
            """Wait until the message is taken, so that a client that does not read fills no memory."""
            if not self._closed.is_set():
                self._taken.clear()
                self._sent.put_nowait(message)
                await self._taken.wait()

        metadata = self._context.invocation_metadata()
        headers = [
            (name.encode(), value.encode())
            for name, value in metadata
            if isinstance(value, str) and not name.startswith(_NOT_PASSED_ON)
        ]
        peer = urlsplit("//" + unquote(self._context.peer()).partition(":")[2])
        scope = {
            "type": "http",
            "http_version": "2",
            "scheme": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "client": (peer.hostname, peer.port),
            "headers": [*headers, (b"content-type", b"application/json")],
        }
        task = asyncio.ensure_future(self._app(scope, receive, send))
        _running.add(task)
        task.add_done_callback(_running.discard)
        task.add_done_callback(lambda _: self._sent.put_nowait(None))

    async def _next(self) -> Message:
        message = await self._sent.get()
        self._taken.set()
        if message is None:
            await self._context.abort(
                grpc.StatusCode.INTERNAL, "the server failed before its reply was whole"
            )
        return message or {}

    async def _documents(self) -> AsyncIterator[Any]:
        """Yield the reply's JSON: its body, or each event of a stream."""
        start, pending, more = await self._next(), b"", True
        streams = dict(start["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
        while more:
            message = await self._next()
            pending, more = pending + message.get("body", b""), message.get("more_body", False)
            if streams:
                *events, pending = pending.split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        yield await self._checked(orjson.loads(event.removeprefix(b"data: ")), HTTPStatus.OK)
        if not streams:
            document = None
            with contextlib.suppress(orjson.JSONDecodeError):  # an abort's reply is empty, a crash's is text
                document = orjson.loads(pending)
            yield await self._checked(document, start["status"])

    async def _checked(self, document: Any, status: int) -> Any:
        error = document.get("error") if isinstance(document, dict) else None
        if error is None and status == HTTPStatus.OK:
            return document
        error = error if isinstance(error, dict) else document if isinstance(document, dict) else {}
        code = _CODES.get(error.get("code") or status, grpc.StatusCode.INTERNAL)
        await self._context.abort(code, str(error.get("message") or HTTPStatus(status).phrase)[:_MAX_DETAILS])
