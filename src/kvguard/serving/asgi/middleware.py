"""The outermost layer of the HTTP app: no request reaches a route without passing it (G1)."""

import contextlib
import logging
import traceback

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvguard.serving.asgi import documents, lookups, probes
from kvguard.serving.asgi.admin import Admin
from kvguard.serving.asgi.bodies import Body, without_compression
from kvguard.serving.asgi.reply import Reply, malformed, respond
from kvguard.serving.engine import Server
from kvguard.serving.identity.callers import NoTenant, identify, may_name_user
from kvguard.serving.identity.context import ACTING_FOR, Principal, RequestContext
from kvguard.serving.identity.routing import read_hints
from kvguard.serving.identity.signed import read_identity
from kvguard.serving.refusals import Refusal, route_closed
from kvguard.serving.reloading import Reloader
from kvguard.serving.routes import UNLISTED, Route, find_route
from kvguard.serving.tally import CLIENT_LEFT
from kvguard.serving.tenancy import Tenancy

logger = logging.getLogger(__name__)
_SIGNED_HINTS = "kvguard.hints"


class Middleware:
    def __init__(self, inner: ASGIApp, tenancy: Tenancy, reloader: Reloader, server: Server) -> None:
        self._inner, self._tenancy, self._server = inner, tenancy, server
        self._admin = Admin(inner, tenancy, reloader, server)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            self._record(Refusal("route_closed", "WebSockets are closed"), None, UNLISTED, scope)
            return await send({"type": "websocket.close", "code": 1008})
        route = find_route(scope["method"], scope["path"], scope.get("root_path", ""))
        if probes.is_probe(self._tenancy.policy, route, scope):
            return await probes.answer(self._inner, self._server, route, scope, receive, send)
        context = None
        try:
            context = await self.open_context(scope, route)
            if context is not None and context.tenant is not None:
                if route is UNLISTED:
                    return await lookups.redirect_or_refuse(scope, send)
                if route.access != "tenant":
                    raise route_closed()
                if route.path in lookups.MODEL_INFO:
                    return await lookups.send_model_info(self._server, send)
                if route.runs_model:
                    # Early, so that a tenant at its limit is refused before its body is read.
                    self._tenancy.limits.check(context.tenant)
                body = Body(scope, receive, self._tenancy.policy.limits.max_body_bytes)
                context = await self._read_body(context, route, body)
                scope, receive = body.scope, body.receive
            elif route.access == "anyone" or scope["method"] == "OPTIONS":
                scope = without_compression(scope)
        except ClientDisconnect:
            if route.runs_model and context is not None:
                self._tenancy.usage.log_unserved(context.tenant, route.path, CLIENT_LEFT)
            return
        except Refusal as refusal:
            if route.runs_model:
                tenant = refusal.tenant if context is None else context.tenant
                self._tenancy.usage.log_unserved(tenant, route.path, refusal.status_code)
            self._record(refusal, context, route, scope)
            await respond(send, refusal.status_code, refusal.headers(), refusal.body(route.dialect))
            return
        # Set even to None, because a request may inherit the variable from the last one on its connection.
        token = ACTING_FOR.set(context)
        try:
            if context is None:
                await self._admin.serve(route, scope, receive, send)
            else:
                await self._run_route(context, route, scope, receive, send)
        finally:
            ACTING_FOR.reset(token)

    async def open_context(
        self, scope: Scope, route: Route, body_user: str | None = None
    ) -> RequestContext | None:
        """Return None for a request that may use its route but not the model. Raises Refusal.

        Under user scope, a request with no user in its headers gets a provisional context with no
        `holder`. That serves a route that needs no user. For the others, `_read_body` replaces it.
        """
        if route.access == "tenant" and _is_preflight(scope):
            return None
        tenancy = self._tenancy
        who: Principal | NoTenant
        if route.access != "anyone" and (signed := read_identity(tenancy.policy, scope["headers"])):
            who, scope[_SIGNED_HINTS] = signed
        else:
            who = await identify(
                tenancy.policy, route, scope["headers"], tenancy.identity_hook, tenancy.warmup_keys
            )
        if isinstance(who, NoTenant):
            return RequestContext() if who is NoTenant.SERVER else None
        body_may_name_user = may_name_user(tenancy.policy, who)
        if body_may_name_user and body_user is not None:
            who.user = body_user
        try:
            return tenancy.open(who)
        except Refusal as refusal:
            lacks_user = refusal.reason == "bad_identity" and who.user is None
            if lacks_user and (body_may_name_user or not route.needs_user):
                return RequestContext(refusal.tenant, key=who.key)
            raise

    async def _read_body(self, context: RequestContext, route: Route, body: Body) -> RequestContext:
        """Return the context that goes on to the route. It is a new one if the body named the user."""
        document = await documents.read(body, route, self._server)
        if route.needs_user and not context.holder:
            # The key is checked again, since the policy may have changed while the body arrived.
            named = await self.open_context(body.scope, route, documents.named_user(document, route) or "")
            if named is None or not named.holder:
                raise route_closed()
            context = named
        if context.refusal is not None:
            raise context.refusal
        context.hints = body.scope.get(_SIGNED_HINTS) or read_hints(body.scope["headers"])
        documents.check(context, route, body, document, self._server)
        return context

    async def _run_route(
        self, context: RequestContext, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if route.runs_model:
            context.tally = self._tenancy.usage.tally(context.tenant, route.path)
        reply = Reply(
            send, context, route.dialect, lambda refusal: self._record(refusal, context, route, scope)
        )
        context.route, context.send_refusal = route, reply.send_refusal
        try:
            await self._inner(scope, reply.watching(receive), reply.send)
        except Exception as error:
            # If the request has been refused, this is that refusal, or an error that it caused in the route.
            if context.refusal is None:
                if context.tenant is None or context.dispatched:
                    raise
                # The error's message is not logged, since it may quote the prompt.
                where = traceback.format_tb(error.__traceback__, limit=-1)[0].strip()
                logger.info("kvguard: %s raised %s: %s", route.path, type(error).__name__, where)
                context.refusal = malformed(error)
        finally:
            if reply.failure is not None and context.refusal is None:
                context.refusal = malformed(reply.failure)
            reply.send_refusal()
            context.send_refusal = context.document = None
            reply.release_tally()
            if reply.ending is not None:
                with contextlib.suppress(OSError):
                    await reply.ending

    def _record(self, refusal: Refusal, context: RequestContext | None, route: Route, scope: Scope) -> None:
        tenant = refusal.tenant if context is None else context.tenant
        self._tenancy.usage.refused(refusal, tenant, route.path, (scope.get("client") or [None])[0])


def _is_preflight(scope: Scope) -> bool:
    """A browser sends no key with a CORS preflight. The app's CORS layer answers it, and no route runs."""
    if scope["method"] != "OPTIONS":
        return False
    return {b"origin", b"access-control-request-method"} <= {name for name, _ in scope["headers"]}
