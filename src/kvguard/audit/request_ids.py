"""Whether B can see or end A's running request by its id. Ids are random, so no other request matches."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from kvguard.audit.client import Client, ProbeError, find
from kvguard.audit.findings import Finding, Verdict
from kvguard.audit.routes import Route, fresh_prompt
from kvguard.audit.settings import Caller

SAME_ID = "request id, reused"
ID_PREFIX = "request id, prefix"
ABORT = "request id, abort"
_DEEDS = {
    SAME_ID: "briefly streamed under A's id",
    ID_PREFIX: "briefly streamed under a prefix of A's id",
    ABORT: "sent A's id to /abort_request",
}
# SGLang aborts a stream's id 2 seconds after the stream ends.
_ABORT_SECONDS = 3.5
# A's request must outlast that wait; a fast server gets a longer one.
_OUTPUT_TOKENS = (1024, 4096, 16384)


@dataclass
class _Stream:
    started: asyncio.Event = field(default_factory=asyncio.Event)
    served: bool = False
    ended: bool = False
    complete: bool = False
    """It ended because it had produced all that was asked for."""


@contextlib.asynccontextmanager
async def _running(client: Client, caller: Caller, rid: str, tokens: int) -> AsyncIterator[_Stream]:
    """Keep a generation streaming, from its first token to the end of the block, then hang up."""
    stream = _Stream()
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    body = {"rid": rid, "text": fresh_prompt(8), "stream": True, "sampling_params": sampling}

    async def read() -> None:
        try:
            async with client.stream(caller, "/generate", body) as response:
                if response.status_code >= 500:
                    raise ProbeError(f"HTTP {response.status_code}")
                async for line in response.aiter_lines():
                    if isinstance(meta := find(line.removeprefix("data:"), "meta_info"), dict):
                        reason = meta.get("finish_reason")
                        stream.complete = isinstance(reason, dict) and reason.get("type") != "abort"
                        stream.served = True
                        stream.started.set()
        finally:
            stream.ended = True
            stream.started.set()

    reader = asyncio.create_task(read())
    try:
        await asyncio.wait_for(stream.started.wait(), client.settings.timeout)
        yield stream
    except TimeoutError:
        raise ProbeError("a stream sent no token in time") from None
    finally:
        reader.cancel()
        (outcome,) = await asyncio.gather(reader, return_exceptions=True)
    if isinstance(outcome, Exception):
        raise outcome


async def check_request_id(client: Client, route: Route, check: str) -> Finding:
    a, b = client.settings.a, client.settings.b
    deed = _DEEDS[check]
    for tokens in _OUTPUT_TOKENS:
        rid = _fresh_id()
        async with _running(client, a, rid, tokens) as victim:
            if not victim.served:
                break
            if check == ABORT:
                await client.send(b, "POST", "/abort_request", {"rid": rid})
                refused = False
            else:
                async with _running(client, b, rid if check == SAME_ID else rid[:-2], tokens) as other:
                    refused = not other.served
            if not refused:
                await asyncio.sleep(_ABORT_SECONDS)
                # A round trip through the scheduler, so that an abort sent before it has arrived.
                await route.ask(client, b, fresh_prompt(8))
            alive = not victim.ended
        if refused:
            async with _running(client, b, _fresh_id(), tokens) as unrelated:
                if not unrelated.served:
                    break
            return Finding(check, Verdict.LEAK, f"B {deed} and was refused, which shows that it is in use.")
        if alive:
            return Finding(check, Verdict.ISOLATED, f"B {deed}. A's request ran on.")
        if not victim.complete:
            return Finding(check, Verdict.LEAK, f"B {deed}. A's request was aborted.")
    evidence = f"No streamed request with a chosen id could be kept running for {_ABORT_SECONDS} s."
    advice = f"Let both keys stream {tokens:,} tokens from /generate, side by side, with a `rid`."
    return Finding(check, Verdict.INCONCLUSIVE, evidence, advice)


def _fresh_id() -> str:
    return f"audit-{secrets.token_hex(16)}-0"
