"""Whether the server is closed to strangers, and operator routes to tenants. No probe changes it."""

import secrets

from kvguard.audit.client import Client, ProbeError
from kvguard.audit.findings import Finding, Verdict
from kvguard.audit.routes import Route, fresh_prompt

NO_KEY = "no key"
OPERATOR_ROUTES = "operator routes"

# /flush_cache and its like act on any call, a GET too, so they are never probed.
_READ_ONLY = (
    "/server_info",
    "/get_server_info",
    "/metrics",
    "/v1/loads",
    "/hicache/storage-backend",
    "/list_external_corpora",
    "/kvguard/status",
)


async def check_no_key(client: Client, routes: list[Route]) -> Finding:
    served = []
    for route in routes:
        reply = await client.send(None, "POST", route.path, route.body(fresh_prompt(8)))
        if reply.status >= 500:
            raise ProbeError(client.describe(reply))
        if reply.ok:
            served.append(route.path)
    if served:
        return Finding(NO_KEY, Verdict.LEAK, f"{len(served)} of {len(routes)} routes serve without a key.")
    return Finding(NO_KEY, Verdict.ISOLATED, "Every route refuses a request without a key.")


async def check_operator_routes(client: Client) -> Finding:
    b, nonce = client.settings.b, f"audit-{secrets.token_hex(16)}"
    replies = {path: await client.send(b, "GET", path) for path in _READ_ONLY}
    # Some proxies answer every path with the same page.
    nowhere = await client.send(b, "GET", f"/{nonce}")
    opened = [
        path
        for path, reply in replies.items()
        if reply.ok and not (nowhere.ok and reply.content == nowhere.content)
    ]
    if opened:
        evidence = f"B may use {', '.join(opened)}."
        if any(replies[path].find(name) for path in opened for name in ("admin_api_key", "api_key")):
            evidence += " The server's settings include a key field."
        return Finding(OPERATOR_ROUTES, Verdict.LEAK, evidence)
    for path, reply in replies.items():
        if reply.status >= 500 and reply.status != 501:
            raise ProbeError(f"{path} gave HTTP {reply.status}")
    return Finding(
        OPERATOR_ROUTES, Verdict.ISOLATED, f"B may use none of the {len(replies)} that were tried."
    )
