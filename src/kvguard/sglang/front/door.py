"""The outermost layer of SGLang's HTTP app: no request reaches a route without passing it."""

import contextlib
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvguard.sglang.front import warmup
from kvguard.sglang.front.admin import Admin
from kvguard.sglang.front.callers import ask_identity_hook, name_tenant, unauthenticated
from kvguard.sglang.front.headers import read_credentials
from kvguard.sglang.front.identity import ACTING_FOR, Visit
from kvguard.sglang.front.refusals import Refusal
from kvguard.sglang.front.reply import Reply, respond
from kvguard.sglang.front.responses import guard_responses
from kvguard.sglang.front.routes import UNLISTED, Route, find_route
from kvguard.sglang.front.state import Front

_OPERATOR_ACCESS = {"admin": ("admin", "metrics"), "metrics": ("metrics",)}


class Door:
    front: Front
    _admin: Admin

    def __init__(self, inner: ASGIApp, http_server: Any) -> None:
        self._inner = inner
        self._http_server = http_server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._live(scope, receive, send)
        else:
            self._record(Refusal("route_closed", "WebSockets are closed"), None, UNLISTED, scope)
            await send({"type": "websocket.close", "code": 1008})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = find_route(scope["method"], scope["path"], scope.get("root_path", ""))
        visit = None
        try:
            visit = await self.identify(scope, route)
            if visit is not None and visit.tenant is not None:
                if route.access != "tenant":
                    raise _closed()
                if route.runs_model:
                    self.front.limits.check(visit.tenant)
        except Refusal as refusal:
            self._record(refusal, visit, route, scope)
            await respond(send, refusal.status_code, refusal.headers(), refusal.body(route.dialect))
            return
        # Always set: a server may hand a request the context of the one before it on the connection.
        token = ACTING_FOR.set(visit)
        try:
            if visit is None:
                await self._admin.serve(route, scope, receive, send)
            else:
                await self._visit(visit, route, scope, receive, send)
        finally:
            ACTING_FOR.reset(token)

    async def identify(self, scope: Scope, route: Route) -> Visit | None:
        """None for a request that may use its route but not the model. Raises Refusal."""
        if route.access == "anyone":
            return Visit()
        if scope["method"] == "OPTIONS" and route.access == "tenant" and _is_preflight(scope):
            return None
        front = self.front
        credentials = read_credentials(scope["headers"])
        key = credentials.key
        caller = None if key is None else front.policy.authenticate(key)
        if caller is None:
            if key is not None and warmup.is_current_key(key, front.peers):
                if route.runs_model or route.path in warmup.ROUTES:
                    return Visit()
                raise _closed()
            named = front.identity_hook and await ask_identity_hook(front.identity_hook, scope["headers"])
            if not named:
                raise unauthenticated(credentials)
            return front.admit(named)
        if caller.role in _OPERATOR_ACCESS:
            if route.access in _OPERATOR_ACCESS[caller.role] or (route.admin_too and caller.role == "admin"):
                return None
            raise _closed()
        return front.admit(name_tenant(caller, credentials), key)

    async def _visit(self, visit: Visit, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, visit, route.dialect, lambda refusal: self._record(refusal, visit, route, scope))
        visit.route, visit.hang_up = route, reply.hang_up
        try:
            await self._inner(scope, receive, reply.send)
        except Exception:
            # Routes that do not expect an error let the refusal, or what it caused, come up to here.
            if visit.refusal is None:
                raise
        finally:
            reply.hang_up()
            visit.hang_up = None
            if reply.ending is not None:
                with contextlib.suppress(OSError):
                    await reply.ending

    def _record(self, refusal: Refusal, visit: Visit | None, route: Route, scope: Scope) -> None:
        tenant = refusal.tenant if visit is None else visit.tenant
        self.front.usage.refused(refusal, tenant, route.path, (scope.get("client") or [None])[0])

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            warmup.prepare(self._http_server)
        except Exception as error:
            # If raised, it would be taken to mean that the app needs no start-up, and serving would begin.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"kvguard: {error}"})
            return

        async def open_first(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._open()
            await send(message)

        await self._inner(scope, receive, open_first)

    def _open(self) -> None:
        manager = self._http_server.get_global_state().tokenizer_manager
        self.front = manager.kvguard_front
        self._admin = Admin(self._inner, self.front, manager.kvguard_reloader)
        if (serving := getattr(self._http_server.app.state, "openai_serving_responses", None)) is not None:
            guard_responses(self.front, serving)
        manager.kvguard_reloader.start()


def _closed() -> Refusal:
    return Refusal("route_closed", "this key may not use this route")


def _is_preflight(scope: Scope) -> bool:
    """A browser sends no key with one. SGLang's CORS layer answers it, and no route runs."""
    return {b"origin", b"access-control-request-method"} <= {name for name, _ in scope["headers"]}
