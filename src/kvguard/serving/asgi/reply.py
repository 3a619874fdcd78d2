"""The reply to an HTTP request. Once the request is refused, the client gets the refusal and nothing else."""

import asyncio
import json
from collections.abc import Callable

from starlette.types import Message, Receive, Send

from kvguard.serving.identity.context import RequestContext
from kvguard.serving.refusals import Dialect, Refusal
from kvguard.serving.tally import CLIENT_LEFT
from kvguard.serving.text import shorten


async def respond(send: Send, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})


class Reply:
    """Stands between a route and the connection, as the route's ASGI `send`."""

    __slots__ = (
        *("_begun", "_context", "_dialect", "_head", "_over", "_record", "_send"),
        *("_status", "_tally", "ending", "failure"),
    )

    def __init__(
        self, send: Send, context: RequestContext, dialect: Dialect, record: Callable[[Refusal], None]
    ) -> None:
        self._send, self._context, self._dialect, self._record = send, context, dialect, record
        self._head: Message | None = None
        self._begun = self._over = False
        self.ending: asyncio.Future[None] | None = None
        """The sending of the refusal, once it has begun."""
        self.failure: bytes | None = None
        """The body of a 500 that came before the scheduler got the request. The client gets a 400 instead."""
        self._status = 500
        """The status that the client was sent, or that of the refusal which ended its stream."""
        self._tally = context.tally

    def watching(self, receive: Receive) -> Receive:
        """Note a client that leaves. One that has every token by then has been served."""

        async def watch() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and self._tally is not None and self._tally.unfinished:
                self._tally.status = CLIENT_LEFT
            return message

        return receive if self._tally is None else watch

    def release_tally(self) -> None:
        """Done with the reply's last bytes, since a stream's route returns only seconds after those."""
        if (tally := self._tally) is not None:
            self._tally = None
            if tally.status != CLIENT_LEFT:
                tally.status = self._status
            tally.release()

    async def send(self, message: Message) -> None:
        if self._context.refusal is not None:
            self.send_refusal()
        elif message["type"] == "http.response.start":
            # Held until there is a body: some routes send 200 before they have looked at the request.
            self._head = message
        elif self._head is not None and self._head["status"] == 500 and self._is_own_fault():
            self.failure = (self.failure or b"") + message.get("body", b"")
        else:
            head, self._head = self._head, None
            self._begun, self._over = True, not message.get("more_body", False)
            if head is not None:
                self._status = head["status"]
                await self._send(head)
            if self.ending is None:
                await self._send(message)
            if self._over:
                self.release_tally()

    def send_refusal(self) -> None:
        if not self._over and (refusal := self._context.refusal) is not None:
            self._over, self._status = True, refusal.status_code
            self.release_tally()
            self._record(refusal)
            self.ending = asyncio.ensure_future(self._refuse(refusal))

    def _is_own_fault(self) -> bool:
        return self._context.tenant is not None and not self._context.dispatched

    async def _refuse(self, refusal: Refusal) -> None:
        if self._begun:
            await self._send({"type": "http.response.body", "body": refusal.event(self._dialect)})
        else:
            await respond(self._send, refusal.status_code, refusal.headers(), refusal.body(self._dialect))


def malformed(cause: Exception | bytes) -> Refusal:
    """The refusal for a route's error, or the body of its 500, before anything reached the scheduler."""
    if isinstance(cause, Refusal):
        return cause.copy()
    if isinstance(cause, Exception):
        # An OSError's message names the server's files.
        reason = type(cause).__name__ + ("" if isinstance(cause, OSError) else f": {cause}")
    else:
        try:
            body = json.loads(cause)
            reason = body.get("message") or body["error"]["message"]
        except (AttributeError, LookupError, TypeError, ValueError):
            reason = ""
        reason = reason.partition(": ")[2] if reason.startswith("Internal server error") else reason
    return Refusal("bad_request", f"SGLang cannot read this request: {shorten(reason, 500) or 'see its log'}")
