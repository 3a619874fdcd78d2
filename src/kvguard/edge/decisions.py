"""Whether a request may go on to the router, and as whom. It never sees a body."""

from typing import NamedTuple
from urllib.parse import unquote

from kvguard.policy import Policy, Tenant
from kvguard.serving.identity.callers import NoTenant, identify, look_up
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.headers import RawHeaders
from kvguard.serving.identity.hook import IdentityHook
from kvguard.serving.identity.routing import read_hints, routing_key
from kvguard.serving.identity.signed import sign
from kvguard.serving.refusals import Refusal, route_closed
from kvguard.serving.routes import UNLISTED, Route, find_route


class Admission(NamedTuple):
    authorization: bytes
    routing_key: bytes


def route_of(method: str, target: str) -> Route:
    """`target` is the path and query as the client sent them, which is how the router gets them too."""
    path = unquote(target.partition("?")[0])
    # Whoever resolves these would end at another route than the one that was checked.
    if ".." in path.replace("\\", "/").split("/"):
        return UNLISTED
    return find_route(method, path)


async def admit(policy: Policy, hook: IdentityHook | None, route: Route, headers: RawHeaders) -> Admission:
    """Raises Refusal unless a tenant calls a tenant's route. The server checks all of it again."""
    who = await identify(policy, route, headers, hook)
    if isinstance(who, NoTenant):
        raise route_closed()
    tenant = _tenant_of(policy, who)
    if route is UNLISTED:
        raise Refusal("not_found", "there is no such route", tenant=tenant)
    if route.access != "tenant":
        raise route_closed()
    hints = read_hints(headers)
    key = routing_key(policy.keyring, tenant, who.user, hints.conversation)
    return Admission(sign(policy.keyring, who, hints), key.encode())


def _tenant_of(policy: Policy, who: Principal) -> Tenant:
    try:
        tenant = look_up(policy, who).tenant
    except Refusal as refusal:
        # Under user scope the body may still name the user, and only the server reads that.
        if refusal.reason != "bad_identity" or who.user is not None:
            raise
        tenant = refusal.tenant
    if tenant is None:
        raise route_closed()
    return tenant
