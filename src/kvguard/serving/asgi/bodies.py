"""Reading a tenant's request body, within limits that are checked while it arrives."""

import asyncio
import io
from collections import deque
from collections.abc import AsyncIterator

import orjson
import zstandard
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from kvguard.serving.bounds.json_shape import JsonShape, ShapeError
from kvguard.serving.refusals import Refusal

COMPRESSED = b"x-body-compressed"

_SLICE = 2**17
"""A body is read in slices of this many bytes, and the event loop gets a turn after each."""


class Body:
    """Read once by the middleware, then played back to the route."""

    def __init__(self, scope: Scope, receive: Receive, limit: int) -> None:
        self.scope = scope
        self.size = self.parts = 0
        self._receive, self._limit = receive, limit
        self._chunks: deque[bytes] = deque()
        self._played = False

    async def read_json(self, prompt_tokens: int, *, decompress: bool) -> object:
        """None for an empty body. Raises Refusal, or ClientDisconnect."""
        shape = JsonShape(prompt_tokens)
        try:
            await self._read(shape, decompress)
        except ShapeError as error:
            raise Refusal("too_large", str(error)) from None
        self.parts = shape.parts
        content = b"".join(self._chunks)
        self._chunks = deque([content])
        try:
            return orjson.loads(content) if content else None
        except orjson.JSONDecodeError as error:
            raise Refusal("bad_request", f"the body is not valid JSON: {error}") from None

    async def read_form(self, *, decompress: bool) -> dict[str, str]:
        """Return the form's text fields. Raises as `read_json` does."""
        await self._read(None, decompress)
        chunks = self._chunks.copy()
        try:
            async with Request(self.scope, self.receive).form() as form:
                return {name: value for name, value in form.items() if isinstance(value, str)}
        except (HTTPException, MultiPartException, ValueError):
            raise Refusal("bad_request", "the body is not a valid form") from None
        finally:
            self._chunks, self._played = chunks, False

    async def receive(self) -> Message:
        """The route's ASGI `receive`: the body, and then whatever the connection reports."""
        if self._played:
            return await self._receive()
        chunk = self._chunks.popleft() if self._chunks else b""
        self._played = not self._chunks
        if not self._played:
            await asyncio.sleep(0)
        return {"type": "http.request", "body": chunk, "more_body": not self._played}

    async def _read(self, shape: JsonShape | None, decompress: bool) -> None:
        headers = dict(reversed(self.scope["headers"]))  # the first of each name, as SGLang reads them
        if int(headers.get(b"content-length", 0)) > self._limit:
            raise self._too_large()
        source = self._arriving()
        if decompress and COMPRESSED in headers:
            if headers[COMPRESSED] != b"zstd":
                raise Refusal("bad_header", f"{COMPRESSED.decode()} must be zstd")
            source = _decompressed(source)
        async for chunk in source:
            self.size += len(chunk)
            if self.size > self._limit:
                raise self._too_large()
            if shape is not None:
                shape.feed(chunk)
            self._chunks.append(chunk)
        if COMPRESSED in headers:
            self.scope = without_compression(self.scope)

    async def _arriving(self) -> AsyncIterator[bytes]:
        """Yield slices of one size. Kept as the client cut it, a body of tiny chunks would waste memory."""
        pending, received, more = bytearray(), 0, True
        while more:
            if (message := await self._receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            received += len(chunk)
            if received > self._limit:
                raise self._too_large()
            pending += chunk
            while len(pending) >= _SLICE:
                yield bytes(pending[:_SLICE])
                del pending[:_SLICE]
                await asyncio.sleep(0)
        yield bytes(pending)

    def _too_large(self) -> Refusal:
        return Refusal("too_large", f"the body is larger than the limit of {self._limit:,} bytes")


def without_compression(scope: Scope) -> Scope:
    """Drop the header on which SGLang would decompress a body of any size, on any route."""
    return {**scope, "headers": [pair for pair in scope["headers"] if pair[0] != COMPRESSED]}


async def _decompressed(source: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    compressed = io.BytesIO()
    async for chunk in source:
        compressed.write(chunk)
    compressed.seek(0)
    reader = zstandard.ZstdDecompressor().stream_reader(compressed)
    try:
        while chunk := await asyncio.to_thread(reader.read, _SLICE):
            yield chunk
    except zstandard.ZstdError:
        raise Refusal("bad_request", "the body is not valid zstd") from None
