"""Whether B can use a session or a stored response that A has just made."""

import contextlib
import secrets
from urllib.parse import quote

from kvguard.audit.client import Client, ProbeError, Reply
from kvguard.audit.findings import Finding, Verdict
from kvguard.audit.routes import Route, fresh_prompt
from kvguard.audit.settings import Caller

SESSION = "session"
STREAMING_SESSION = "streaming session"
STORED_RESPONSE = "stored response"
# A one-letter turn whose prompt is counted at this length or more was given A's history.
_HISTORY_TOKENS = 64


def _answered(client: Client, reply: Reply) -> Reply:
    """A server error is neither a refusal nor a missing feature."""
    if reply.status >= 500 and reply.status != 501:
        raise ProbeError(client.describe(reply))
    return reply


async def check_session(client: Client, route: Route, check: str) -> Finding:
    a, b = client.settings.a, client.settings.b
    streaming = check == STREAMING_SESSION
    # The timeout frees the session even if the audit is interrupted.
    wanted = {"capacity_of_str_len": 4096, "streaming": streaming, "timeout": 600}
    opened = _answered(client, await client.send(a, "POST", "/open_session", wanted))
    session = opened.find()
    if not opened.ok or not isinstance(session, str):
        return Finding(check, Verdict.SKIPPED, f"Not served: {client.describe(opened)}")

    async def continues(caller: Caller, rid: object) -> bool:
        body = route.body("a") | {"session_params": {"id": session, "rid": None if streaming else rid}}
        # Any failure will do here: SGLang answers an unknown session with a 500.
        count = (await client.send(caller, "POST", route.path, body)).find("meta_info", "prompt_tokens")
        return isinstance(count, int) and count >= _HISTORY_TOKENS

    try:
        body = route.body(fresh_prompt(_HISTORY_TOKENS)) | {"session_params": {"id": session}}
        rid = (await client.post(a, route.path, body)).find("meta_info", "id")
        if not await continues(a, rid):
            evidence = "The control did not fire: A could not continue its own session."
            return Finding(check, Verdict.INCONCLUSIVE, evidence, "Repair sessions, or close /open_session.")
        if await continues(b, rid):
            return Finding(check, Verdict.LEAK, "B continued A's session, with A's text as its context.")
        await client.send(b, "POST", "/close_session", {"session_id": session})
        if not await continues(a, rid):
            return Finding(check, Verdict.LEAK, "B closed A's session.")
        return Finding(check, Verdict.ISOLATED, "A continued its session. B could not continue or close it.")
    finally:
        with contextlib.suppress(ProbeError):
            await client.send(a, "POST", "/close_session", {"session_id": session})


async def check_stored_response(client: Client, route: Route, check: str) -> Finding:
    a, b = client.settings.a, client.settings.b
    created = await client.send(a, "POST", route.path, route.body(fresh_prompt(8)) | {"store": True})
    stored = _answered(client, created).find("id")
    if not created.ok or not isinstance(stored, str):
        return Finding(check, Verdict.SKIPPED, f"Not served: {client.describe(created)}")

    def address(response_id: str) -> str:
        # The server chose the id; with its dots escaped too it cannot name another route.
        return f"{route.path}/{quote(response_id, safe='', errors='replace').replace('.', '%2E')}"

    async def uses(caller: Caller, response_id: str) -> dict[str, Reply]:
        follow_up = route.body("a") | {"previous_response_id": response_id}
        return {
            "read": await client.send(caller, "GET", address(response_id)),
            "continue": await client.send(caller, "POST", route.path, follow_up),
            "cancel": await client.send(caller, "POST", f"{address(response_id)}/cancel"),
        }

    try:
        # Of the same shape, since a server may refuse a malformed id in another way.
        unknown = stored[:-16] + secrets.token_hex(8)
        baseline, theirs, own = await uses(b, unknown), await uses(b, stored), await uses(a, stored)
    finally:
        with contextlib.suppress(ProbeError):
            await client.send(a, "DELETE", address(stored))
    differing = [use for use in theirs if _answered(client, theirs[use]).status != baseline[use].status]
    if allowed := [use for use in differing if theirs[use].ok]:
        return Finding(check, Verdict.LEAK, f"B could use A's response: {', '.join(allowed)}.")
    if differing:
        return Finding(check, Verdict.LEAK, f"B can tell A's id from an unknown one ({differing[0]}).")
    if not any(_answered(client, own[use]).ok and not baseline[use].ok for use in own):
        return Finding(check, Verdict.SKIPPED, "Responses are not stored: A cannot use its own.")
    return Finding(check, Verdict.ISOLATED, "A used its response. To B its id is like an unknown one.")
