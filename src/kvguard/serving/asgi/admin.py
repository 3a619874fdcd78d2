"""The operator's routes: status, metrics and purge. The middleware has checked the key."""

import asyncio
import contextlib
import json
from importlib.metadata import version
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvguard.errors import IdentityError
from kvguard.policy import Policy, Tenant
from kvguard.policy.values import compose, read_name
from kvguard.serving.asgi.metrics import Readings, render
from kvguard.serving.asgi.reply import respond
from kvguard.serving.engine import Replies, Server
from kvguard.serving.identity.key_sets import key_set_of
from kvguard.serving.refusals import Refusal
from kvguard.serving.reloading import Reloader
from kvguard.serving.routes import Route
from kvguard.serving.tenancy import Tenancy
from kvguard.serving.usage import UNLISTED

FORMAT = 1
STATUS_SECONDS = 3.0
PURGE_SECONDS = 120.0
MAX_IDLE_TENANTS = 1000
"""With more tenants than this, the status lists only those that have sent a request."""

_METHODS = {"/metrics": "GET", "/kvguard/status": "GET", "/kvguard/purge": "POST"}
_JSON = [(b"content-type", b"application/json")]
_PROMETHEUS = [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")]
_USAGE = ("requests", "running", "prompt_tokens", "cached_tokens")


class Admin:
    def __init__(self, inner: ASGIApp, tenancy: Tenancy, reloader: Reloader, server: Server) -> None:
        self._inner, self._tenancy, self._reloader = inner, tenancy, reloader
        self._server = server
        self._asking: asyncio.Task[Replies] | None = None
        self._replicas: Replies = []

    async def serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer kvguard's own routes, and pass the others on to the app."""
        try:
            if route.path not in _METHODS:
                await self._inner(scope, receive, send)
            elif scope["method"] != _METHODS[route.path]:
                raise Refusal("bad_request", f"this route takes {_METHODS[route.path]}", 405)
            elif route.path == "/metrics":
                stock = await self._stock_metrics(scope, receive)
                await respond(send, 200, _PROMETHEUS, stock + render(await self._read()))
            elif route.path == "/kvguard/status":
                status = _status(await self._read(), self._server)
                await respond(send, 200, _JSON, json.dumps(status).encode())
            else:
                receipt = await self._purge(await Request(scope, receive).body())
                await respond(send, 200, _JSON, json.dumps(receipt).encode())
        except Refusal as refusal:
            await respond(send, refusal.status_code, refusal.headers(), refusal.body("native"))

    async def _read(self) -> Readings:
        """Concurrent scrapes share one status command, so they do not pile up behind a stuck scheduler."""
        if self._asking is None or self._asking.done():
            self._asking = self._reloader.spawn(self._tenancy.schedulers.status())
        asking = self._asking
        await asyncio.wait([asking], timeout=STATUS_SECONDS)
        if active := asking.done() and asking.exception() is None and bool(asking.result()):
            self._replicas = asking.result()
        tenancy, reloader = self._tenancy, self._reloader
        counts, tightened = tenancy.usage.total(), reloader.watcher.tightened
        keys = key_set_of(tenancy.policy)
        return Readings(
            tenancy.policy,
            counts,
            self._replicas,
            active,
            reloader.error,
            tightened,
            keys.error if keys else None,
        )

    async def _stock_metrics(self, scope: Scope, receive: Receive) -> bytes:
        """SGLang's own metrics, which are empty without --enable-metrics.

        The client's headers are left out, so that they come as uncompressed text to which ours can be added.
        """
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self._inner({**scope, "headers": []}, receive, keep)
        return (
            b"".join(part.get("body", b"") for part in messages[1:]) if messages[0]["status"] == 200 else b""
        )

    async def _purge(self, body: bytes) -> dict[str, object]:
        tenancy = self._tenancy
        kind, name = _read_purge(body)
        shares, tenants = self._find(kind, name)
        share = shares[0]
        identities = list(dict.fromkeys(tenant.identity for tenant in tenants))
        had_stored = any(map(tenancy.has_stored, identities))
        tenancy.erase(identities)
        purging = self._reloader.spawn(tenancy.schedulers.purge(shares))
        await asyncio.wait([purging], timeout=PURGE_SECONDS)
        confirmed = purging.done() and purging.exception() is None
        tenancy.usage.events.write("purge", **{kind: name}, share=share, confirmed=confirmed)
        if not purging.done():
            raise Refusal("aborted", "the schedulers have not confirmed the purge; repeat it", 504)
        held = had_stored or any(map(_found_something, purging.result()))
        return {
            "version": FORMAT,
            kind: name,
            "held": held,
            **({} if held else {"note": _nothing_held(tenancy.policy, compose(name), purging.result())}),
            "share": share,
            "cache_shared_by": tenancy.policy.members(share),
            "front": {
                "tenants": list(dict.fromkeys(tenant.name for tenant in tenants)),
                "ended": ["running requests"],
                "deleted": ["sessions", "stored responses", "compiled grammars"],
                "not_covered": [
                    "freed process memory, which is not zeroed",
                    "SGLang's request logs and dumps",
                ],
                "survives_restart": True,
            },
            "replicas": purging.result(),
        }

    def _find(self, kind: str, name: str) -> tuple[list[str], list[Tenant]]:
        """The shares and tenants of this name: those in the policy, then removed ones not yet erased."""
        policy, name = self._tenancy.policy, compose(name)
        shares, tenants = self._reloader.watcher.departures.kept_for(kind, name)
        if kind == "group" and name in policy.groups:
            shares.insert(0, policy.groups[name])
            tenants += [policy.tenant(member) for member in policy.members(shares[0])]
        elif kind == "tenant":
            with contextlib.suppress(IdentityError):
                tenants.append(policy.tenant(name))
                shares.insert(0, tenants[-1].share)
        if not shares:
            raise Refusal("bad_request", f"the policy in force has no such {kind}", 404)
        if kind == "tenant" and (policy.jwt or policy.gateway.keys or policy.identity_hook):
            # It may have been served before it was listed, or while it was not.
            tenants.append(policy.roster.as_unlisted(read_name(name)))
            shares.append(tenants[-1].share)
        return list(dict.fromkeys(shares)), tenants


def _found_something(receipt: dict[str, Any]) -> bool:
    tiers = [receipt["tiers"][tier] for tier in ("device", "host") if tier in receipt["tiers"]]
    return bool(
        receipt["requests_ended"] or any(t["zeroed_tokens"] or t["unreachable_tokens"] for t in tiers)
    )


def _nothing_held(policy: Policy, name: str, receipts: Replies) -> str:
    note = "nothing was held under this name"
    if any("storage" in receipt["tiers"] for receipt in receipts):
        note += " in memory; what the storage held is not counted"
    if name not in policy.tenants and name not in policy.groups:
        note += ", and the policy does not list it: check its spelling"
    return note


def _read_purge(body: bytes) -> tuple[str, str]:
    try:
        [(kind, name)] = json.loads(body).items()
    except (AttributeError, RecursionError, ValueError):
        kind = name = None
    if kind not in ("tenant", "group") or not isinstance(name, str):
        raise Refusal("bad_request", 'the body must be {"tenant": name} or {"group": name}')
    return kind, name


def _status(readings: Readings, server: Server) -> dict[str, object]:
    policy, counts, cached = readings.policy, readings.counts, readings.merged("cached_tokens")
    few = len(policy.tenants) <= MAX_IDLE_TENANTS
    tenants: dict[str, dict[str, object]] = {
        name: {
            "suspended": tenant.suspended,
            "group": tenant.group,
            "scope": tenant.settings.scope,
            "plan": tenant.plan,
            "cache_tokens": cached[tenant.share],
            **{what: counts[what, name] for what in _USAGE},
        }
        for name, tenant in policy.tenants.items()
        if tenant.listed and (few or counts["requests", name])
    }
    if counts["requests", UNLISTED]:
        tenants[UNLISTED] = {what: counts[what, UNLISTED] for what in _USAGE}
    return {
        "version": FORMAT,
        "kvguard": version("kvguard"),
        "sglang": server.version,
        "active": readings.active,
        "policy": {
            "fingerprint": policy.fingerprint,
            "tenants": len(policy.tenants),
            "error": readings.reload_error,
        },
        "policy_tightened": readings.tightened,
        "guarded": sorted({name for replica in readings.replicas for name in replica["features"]}),
        "given_up": sorted({*policy.concessions(), *(s for r in readings.replicas for s in r["given_up"])}),
        "on_violation": policy.guard.on_violation,
        "anonymous_tenant": policy.anonymous_tenant,
        "jwt": policy.jwt and {"issuer": policy.jwt.issuer, "error": readings.key_error},
        "usage_log": policy.usage_log and {what: counts[f"usage_{what}", ""] for what in ("waiting", "lost")},
        "public_prefixes": _public_prefixes(readings.replicas),
        "tenants": tenants,
        "refusals": readings.counted("refusals"),
        "replicas": readings.replicas,
    }


def _public_prefixes(replicas: Replies) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for replica in replicas:
        for name, one in replica["public_prefixes"].items():
            total = merged.setdefault(name, {"tokens": one["tokens"], "ready": True, "hits": 0})
            total["ready"] &= one["ready"]
            total["hits"] += one["hits"]
    return merged
