"""The audit's only way out: one base URL, no redirects, no proxies, bounded waits and bounded replies."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from kvguard.audit.settings import Caller, Settings
from kvguard.errors import KvguardError

MAX_ATTEMPTS = 7
_FIRST_WAIT = 1.0
_LONGEST_WAIT = 60.0
_MAX_BYTES = 16 * 2**20
_QUOTE_LENGTH = 200
_KEY_FRAGMENT = 8


class ProbeError(KvguardError):
    """A probe got no usable answer, so its check is inconclusive."""


@dataclass(frozen=True)
class Reply:
    status: int
    seconds: float
    content: bytes = field(repr=False)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def find(self, *path: str | int) -> Any:
        return find(self.content, *path)


def find(document: bytes | str, *path: str | int) -> Any:
    """Return the value at `path` in a JSON document, or None if the server sent something else."""
    try:
        value = json.loads(document)
        for step in path:
            value = value[step]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return value


class Client:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.requests = 0
        self._http = httpx.AsyncClient(
            base_url=settings.url,
            timeout=settings.timeout,
            follow_redirects=False,
            # A transport of our own ignores proxy variables, but still honours SSL_CERT_FILE.
            transport=httpx.AsyncHTTPTransport(),
            trust_env=False,
            headers={"Accept-Encoding": "identity", "User-Agent": "kvguard-audit"},
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def send(self, caller: Caller | None, method: str, path: str, body: object = None) -> Reply:
        async with self._open(caller, method, path, body) as (response, started):
            content = bytearray()
            async with asyncio.timeout(self.settings.timeout):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > _MAX_BYTES:
                        raise ProbeError(f"the reply is longer than {_MAX_BYTES // 2**20} MiB")
            return Reply(response.status_code, time.perf_counter() - started, bytes(content))

    async def post(self, caller: Caller, path: str, body: object) -> Reply:
        """Send a request that has to succeed."""
        reply = await self.send(caller, "POST", path, body)
        if not reply.ok:
            raise ProbeError(self.describe(reply))
        return reply

    @contextlib.asynccontextmanager
    async def stream(self, caller: Caller, path: str, body: object) -> AsyncIterator[httpx.Response]:
        """Open a streamed reply. Leaving the block hangs up."""
        async with self._open(caller, "POST", path, body) as (response, _):
            yield response

    @contextlib.asynccontextmanager
    async def _open(
        self, caller: Caller | None, method: str, path: str, body: object
    ) -> AsyncIterator[tuple[httpx.Response, float]]:
        # Escaped to ASCII: a body can repeat a name from the server that UTF-8 cannot encode.
        content = None if body is None else json.dumps(body)
        headers = (caller.headers() if caller else {}) | {"Content-Type": "application/json"}
        try:
            for attempt in range(1, MAX_ATTEMPTS + 1):
                # A cookie that one caller was given must not identify the other.
                self._http.cookies.clear()
                request = self._http.build_request(method, path, content=content, headers=headers)
                self.requests += 1
                started = time.perf_counter()
                async with contextlib.aclosing(await self._http.send(request, stream=True)) as response:
                    if response.status_code != 429:
                        yield response, started
                        return
                if attempt < MAX_ATTEMPTS:
                    await asyncio.sleep(_wait_after(attempt, response.headers.get("Retry-After", "")))
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            raise ProbeError(self.quote(f"{type(error).__name__} {error}")) from None
        raise ProbeError(f"HTTP 429 {MAX_ATTEMPTS} times in a row")

    def describe(self, reply: Reply) -> str:
        """Say why a request failed. Only errors are quoted: other replies can hold the server's own keys."""
        if reply.status < 400:
            return f"HTTP {reply.status}"
        found = (reply.find(*path) for path in (("error", "message"), ("message",), ("detail",), ("error",)))
        text = next((text for text in found if isinstance(text, str)), reply.content.decode(errors="replace"))
        return f"HTTP {reply.status} {self.quote(text)}".strip()

    def quote(self, text: str) -> str:
        """Make the server's text fit for a report: one short printable line with no part of a key in it."""
        text = "".join(c for c in " ".join(text[: 10 * _QUOTE_LENGTH].split()) if c.isprintable())
        hidden: set[int] = set()
        callers = (self.settings.a, self.settings.b, self.settings.operator)
        for key in (caller.key for caller in callers if caller is not None):
            # Fragments, since servers echo keys cut short or escaped.
            width = min(len(key), _KEY_FRAGMENT)
            for start in range(len(text) - width + 1):
                if text[start : start + width] in key:
                    hidden.update(range(start, start + width))
        text = "".join(c if i not in hidden else "" if i - 1 in hidden else "***" for i, c in enumerate(text))
        return text if len(text) <= _QUOTE_LENGTH else text[:_QUOTE_LENGTH] + "..."


def _wait_after(attempt: int, retry_after: str) -> float:
    try:
        asked = float(retry_after)
    except ValueError:
        asked = -1
    return min(asked if asked >= 0 else _FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_WAIT)
