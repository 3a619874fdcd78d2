"""The edge as an ASGI app. It keeps nothing between requests but the policy and its counts."""

import asyncio
import contextlib
import json
import logging
from collections import Counter
from importlib.metadata import version

from starlette.types import Receive, Scope, Send

from kvguard.edge.decisions import Admission, admit, route_of
from kvguard.errors import PolicyError
from kvguard.policy import Policy, PolicyWatcher
from kvguard.serving.asgi.reply import respond
from kvguard.serving.background import in_background
from kvguard.serving.identity.callers import NoTenant, identify
from kvguard.serving.identity.hook import IdentityHook, load_identity_hook
from kvguard.serving.identity.key_sets import check_key_file, key_set_of
from kvguard.serving.identity.signed import is_for_a_fleet
from kvguard.serving.refusals import JSON_HEADERS, Refusal, route_closed
from kvguard.serving.routes import ROUTES, Route

POLL_SECONDS = 0.5
STATUS_FORMAT = 1
_ENVOY = b"/envoy"

logger = logging.getLogger(__name__)


class Edge:
    def __init__(self, policy: Policy, settle: float = 1.0) -> None:
        if not is_for_a_fleet(policy):
            raise PolicyError(
                f"{policy.path}: router_keys: a fleet needs one; run `kvguard key add --router`"
            )
        self.policy, self._hook = policy, _vet(policy)
        self._watcher = PolicyWatcher(policy, settle, _vet)
        self._error: str | None = None
        self._admitted = 0
        self._refusals: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._watch_while_running(receive, send)
        elif scope["path"] == "/nginx":
            await self._answer_nginx(scope, send)
        elif scope["raw_path"].startswith(_ENVOY + b"/"):
            await self._answer_envoy(scope, send)
        elif scope["path"] == "/health":
            await respond(send, 200, [], b"")
        else:
            await self._answer_operator(scope, send)

    async def _answer_nginx(self, scope: Scope, send: Send) -> None:
        """`auth_request` knows only 2xx, 401 and 403, and drops the body. So a refusal goes in headers."""
        named = dict(scope["headers"])
        method, target = (named.get(name, b"") for name in (b"x-original-method", b"x-original-uri"))
        route = route_of(method.decode("latin-1"), target.decode("latin-1"))
        if isinstance(decision := await self._decide(route, scope), Admission):
            return await respond(send, 200, _headers(decision), b"")
        status, body = b"%d" % decision.status_code, decision.body(route.dialect)
        await respond(send, 403, [(b"x-kvguard-status", status), (b"x-kvguard-refusal", body)], b"")

    async def _answer_envoy(self, scope: Scope, send: Send) -> None:
        """`ext_authz` repeats the client's method and path, and hands the client any answer but a 200."""
        route = route_of(scope["method"], scope["raw_path"][len(_ENVOY) :].decode("latin-1"))
        if isinstance(decision := await self._decide(route, scope), Admission):
            return await respond(send, 200, _headers(decision), b"")
        await respond(send, decision.status_code, decision.headers(), decision.body(route.dialect))

    async def _decide(self, route: Route, scope: Scope) -> Admission | Refusal:
        try:
            admission = await admit(self.policy, self._hook, route, scope["headers"])
        except Refusal as refusal:
            self._refusals[refusal.reason] += 1
            return refusal.copy()
        self._admitted += 1
        return admission

    async def _answer_operator(self, scope: Scope, send: Send) -> None:
        try:
            if (scope["method"], scope["path"]) != ("GET", "/kvguard/status"):
                raise Refusal("not_found", "this is kvguard's edge, which has no such route")
            if await identify(self.policy, ROUTES[scope["path"]], scope["headers"]) is not NoTenant.OPERATOR:
                raise route_closed()
        except Refusal as refusal:
            return await respond(send, refusal.status_code, refusal.headers(), refusal.body("native"))
        policy, keys = self.policy, key_set_of(self.policy)
        status = {
            "version": STATUS_FORMAT,
            "kvguard": version("kvguard"),
            "role": "edge",
            "active": True,
            "policy": {
                "fingerprint": policy.fingerprint,
                "tenants": len(policy.tenants),
                "error": self._error,
            },
            "policy_tightened": self._watcher.tightened,
            "jwt": keys and {"error": keys.error},
            "admitted": self._admitted,
            "refusals": self._refusals,
        }
        await respond(send, 200, JSON_HEADERS, json.dumps(status).encode())

    async def _watch_while_running(self, receive: Receive, send: Send) -> None:
        await receive()
        watching = asyncio.create_task(self._watch())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        watching.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await watching
        await send({"type": "lifespan.shutdown.complete"})

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._watcher.pause(POLL_SECONDS))
            try:
                await self.poll()
            except Exception as error:
                # If this loop died, no later revocation would take effect.
                logger.exception("kvguard: watching the policy failed")
                self._error = f"watching the policy failed: {type(error).__name__}"

    async def poll(self) -> None:
        """As on a server, what a refused file tightens takes effect all the same."""
        try:
            if (accepted := await in_background(self._watcher.poll)) is not None:
                self._hook, self._error = load_identity_hook(accepted), None
                logger.info("kvguard: policy %s is in force", accepted.fingerprint)
        except PolicyError as error:
            self._error = str(error)
            logger.error(
                "kvguard: the changed policy is not in force, apart from what it tightens: %s", error
            )
        self.policy = self._watcher.policy
        if self.policy.identity_hook is None:
            self._hook = None
        if (keys := key_set_of(self.policy)) is not None:
            keys.refresh()
        # The edge has nothing to erase, but the watcher remembers removed tenants until it is asked.
        if self._watcher.failing:
            self._watcher.departures.postpone()
        else:
            self._watcher.departures.expire()


def _vet(policy: Policy) -> IdentityHook | None:
    """Raises PolicyError if the hook or the provider's key file is unusable."""
    check_key_file(policy)
    return load_identity_hook(policy)


def _headers(admission: Admission) -> list[tuple[bytes, bytes]]:
    return [(b"authorization", admission.authorization), (b"x-smg-routing-key", admission.routing_key)]
