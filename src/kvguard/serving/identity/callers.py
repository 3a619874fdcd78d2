"""From a request's headers to the tenant that it acts for (G1)."""

import enum
from collections.abc import Container

from kvguard.errors import IdentityError
from kvguard.policy import Caller, Policy
from kvguard.serving.identity.context import Principal, RequestContext
from kvguard.serving.identity.headers import Credentials, RawHeaders, read_credentials
from kvguard.serving.identity.hook import IdentityHook, ask_identity_hook
from kvguard.serving.refusals import Refusal, route_closed, tenant_refused, unknown_key
from kvguard.serving.routes import WARMUP_PATHS, Route

_OPERATOR_ACCESS = {"admin": ("admin", "metrics"), "metrics": ("metrics",), "router": ()}


class NoTenant(enum.Enum):
    SERVER = enum.auto()
    """A health check or the warm-up. It may run the model, in a namespace that keeps nothing."""
    OPERATOR = enum.auto()
    """An admin or metrics key. It may use its route, but not the model."""


async def identify(
    policy: Policy,
    route: Route,
    headers: RawHeaders,
    hook: IdentityHook | None = None,
    warmup_keys: Container[str] = (),
) -> Principal | NoTenant:
    """Say who is calling, or raise Refusal. Whether a tenant may use the route is the caller's to check."""
    if route.access == "anyone":
        return NoTenant.SERVER
    credentials = read_credentials(headers)
    if (known := _authenticate(policy, credentials)) is not None:
        key, caller = known
        if caller.role not in _OPERATOR_ACCESS:
            return Principal(_tenant_name(caller, credentials), credentials.user, key)
        if route.access in _OPERATOR_ACCESS[caller.role] or (route.admin_too and caller.role == "admin"):
            return NoTenant.OPERATOR
        raise route_closed()
    if credentials.key is not None and credentials.key in warmup_keys:
        if route.runs_model or route.path in WARMUP_PATHS:
            return NoTenant.SERVER
        raise route_closed()
    if hook is not None and (principal := await ask_identity_hook(hook, headers)) is not None:
        return principal
    if credentials.key is None:
        raise Refusal("no_key", "send an API key, as Authorization: Bearer or as x-api-key")
    raise unknown_key()


def look_up(policy: Policy, principal: Principal) -> RequestContext:
    """Raise Refusal unless the policy serves this tenant and user."""
    try:
        tenant = policy.tenant(principal.tenant)
    except IdentityError:
        raise tenant_refused() from None
    if tenant.suspended:
        raise tenant_refused(tenant)
    try:
        holder = policy.handle_holder(principal.tenant, principal.user)
    except IdentityError as error:
        raise Refusal("bad_identity", str(error), tenant=tenant) from None
    return RequestContext(tenant, principal.user, holder, principal.key)


def _authenticate(policy: Policy, credentials: Credentials) -> tuple[str, Caller] | None:
    """Return the key that the policy knows, with its caller. Some clients also send a placeholder key."""
    keys = filter(None, (credentials.key, credentials.other_key))
    known = [(key, caller) for key in keys if (caller := policy.authenticate(key)) is not None]
    if len({caller for _, caller in known}) > 1:
        raise Refusal("bad_header", "Authorization and x-api-key hold different keys")
    return known[0] if known else None


def _tenant_name(caller: Caller, credentials: Credentials) -> str:
    """A tenant's key names its own tenant. Only a gateway's key lets a header name one."""
    if caller.tenant is not None:
        if credentials.tenant is not None:
            raise Refusal("bad_header", "X-Tenant-Id is for a gateway; this key already names its tenant")
        return caller.tenant
    if not credentials.tenant:
        raise Refusal("bad_header", "a gateway's request needs X-Tenant-Id")
    return credentials.tenant
