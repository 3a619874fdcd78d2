"""The outermost layer of SGLang's HTTP app: no request reaches a route without passing it."""

import contextlib
import logging
import traceback
from typing import Any

from sglang.srt.environ import envs
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvguard.serving.bounds.json_shape import MAX_VALUES
from kvguard.sglang.http import documents, lookups, warmup
from kvguard.sglang.http.admin import Admin
from kvguard.sglang.http.bodies import Body, without_compression
from kvguard.sglang.http.callers import ask_identity_hook, authenticate, name_tenant, unauthenticated
from kvguard.sglang.http.headers import read_credentials
from kvguard.sglang.http.identity import ACTING_FOR, Named, Visit
from kvguard.sglang.http.refusals import Refusal, route_closed
from kvguard.sglang.http.reply import Reply, malformed, respond
from kvguard.sglang.http.responses import guard_responses
from kvguard.sglang.http.routes import UNLISTED, Route, find_route
from kvguard.sglang.http.state import Front

logger = logging.getLogger(__name__)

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
                if route is UNLISTED:
                    return await lookups.redirect_or_refuse(scope, send)
                if route.access != "tenant":
                    raise route_closed()
                if route.path in lookups.MODEL_INFO:
                    return await lookups.send_model_info(self.front.manager, send)
                if route.runs_model:
                    self.front.limits.check(visit.tenant)
                body = Body(scope, receive, self.front.policy.limits.max_body_bytes)
                visit = await self._read(visit, route, body)
                scope, receive = body.scope, body.receive
            elif route.access == "anyone" or scope["method"] == "OPTIONS":
                scope = without_compression(scope)
        except ClientDisconnect:
            return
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

    async def identify(self, scope: Scope, route: Route, user: str | None = None) -> Visit | None:
        """None for a request that may use its route but not the model. Raises Refusal.

        Under user scope, a tenant's visit has no holder yet if the body may still name its `user`.
        """
        if route.access == "anyone":
            return Visit()
        if scope["method"] == "OPTIONS" and route.access == "tenant" and _is_preflight(scope):
            return None
        front = self.front
        credentials = read_credentials(scope["headers"])
        if (known := authenticate(front.policy, credentials)) is None:
            if credentials.key is not None and warmup.is_current_key(credentials.key, front.peers):
                if route.runs_model or route.path in warmup.ROUTES:
                    return Visit()
                raise route_closed()
            named = front.identity_hook and await ask_identity_hook(front.identity_hook, scope["headers"])
            if not named:
                raise unauthenticated(credentials)
            # The hook knows the users, so a body cannot name one.
            return self._admit(named, None, may_lack_user=not route.needs_user)
        key, caller = known
        if caller.role in _OPERATOR_ACCESS:
            if route.access in _OPERATOR_ACCESS[caller.role] or (route.admin_too and caller.role == "admin"):
                return None
            raise route_closed()
        named = name_tenant(caller, credentials)
        return self._admit(named if user is None else Named(named.tenant, user), key, may_lack_user=True)

    def _admit(self, named: Named, key: str | None, *, may_lack_user: bool) -> Visit:
        try:
            return self.front.admit(named, key)
        except Refusal as refusal:
            if refusal.reason == "bad_identity" and named.user is None and may_lack_user:
                return Visit(tenant=refusal.tenant, key=key)
            raise

    async def _read(self, visit: Visit, route: Route, body: Body) -> Visit:
        """Return the visit that goes on to the route: another, if the body named its user."""
        manager = self.front.manager
        decompress = envs.SGLANG_ENABLE_REQUEST_DECOMPRESSION.get()
        if route.takes_form:
            document = await body.read_form(decompress=decompress)
        else:
            tokens = max(
                manager.model_config.context_len, MAX_VALUES // 2 if manager.allow_auto_truncate else 0
            )
            document = await body.read_json(tokens, decompress=decompress)
        if route.needs_user and not visit.holder:
            # Anew, since the policy may have changed while the body arrived.
            again = await self.identify(body.scope, route, documents.named_user(document, route) or "")
            if again is None or not again.holder:
                raise route_closed()
            visit = again
        if visit.refusal is not None:
            raise visit.refusal
        documents.take_in(visit, route, body, document, manager)
        return visit

    async def _visit(self, visit: Visit, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, visit, route.dialect, lambda refusal: self._record(refusal, visit, route, scope))
        visit.route, visit.hang_up = route, reply.hang_up
        try:
            await self._inner(scope, receive, reply.send)
        except Exception as error:
            # Routes that do not expect an error let the refusal, or what it caused, come up to here.
            if visit.refusal is None:
                if visit.tenant is None or visit.dispatched:
                    raise
                # Without its message, which may quote the prompt.
                where = traceback.format_tb(error.__traceback__, limit=-1)[0].strip()
                logger.info("kvguard: %s raised %s: %s", route.path, type(error).__name__, where)
                visit.refusal = malformed(error)
        finally:
            if reply.failure is not None and visit.refusal is None:
                visit.refusal = malformed(reply.failure)
            reply.hang_up()
            visit.hang_up = visit.document = None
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


def _is_preflight(scope: Scope) -> bool:
    """A browser sends no key with one. SGLang's CORS layer answers it, and no route runs."""
    return {b"origin", b"access-control-request-method"} <= {name for name, _ in scope["headers"]}
