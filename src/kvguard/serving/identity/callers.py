"""From a request's headers to the tenant that it acts for (G1)."""

import enum
from collections.abc import Container

from kvguard.errors import IdentityError, PlanError
from kvguard.policy import Caller, Policy, Tenant
from kvguard.serving.identity.context import Principal, RequestContext
from kvguard.serving.identity.headers import Credentials, RawHeaders, read_credentials
from kvguard.serving.identity.hook import IdentityHook, ask_identity_hook
from kvguard.serving.identity.key_sets import key_set_of
from kvguard.serving.identity.tokens import is_token, read_token
from kvguard.serving.refusals import Refusal, no_key, route_closed, tenant_refused, unknown_key
from kvguard.serving.routes import UNLISTED, WARMUP_PATHS, Route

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
    credentials = read_credentials(headers, policy.gateway)
    if (known := _authenticate(policy, credentials)) is not None:
        key, caller = known
        if caller.role not in _OPERATOR_ACCESS:
            return _by_key(policy, caller, key, credentials)
        if route.access in _OPERATOR_ACCESS[caller.role] or (route.admin_too and caller.role == "admin"):
            return NoTenant.OPERATOR
        raise route_closed()
    if credentials.key is not None and credentials.key in warmup_keys:
        if route.runs_model or route.path in WARMUP_PATHS:
            return NoTenant.SERVER
        raise route_closed()
    if (principal := await _by_token(policy, credentials)) is not None:
        return principal
    if hook is not None and (principal := await ask_identity_hook(hook, headers)) is not None:
        return principal
    if credentials.key is not None:
        raise unknown_key()
    # A gateway that has lost its key must not merge all its customers into the anonymous tenant.
    for_tenants = route.access == "tenant" or route is UNLISTED
    if policy.anonymous_tenant is None or credentials.tenant_header is not None or not for_tenants:
        raise no_key()
    return Principal(policy.anonymous_tenant, credentials.own_user, source="anonymous")


def may_name_user(policy: Policy, principal: Principal) -> bool:
    """Whether the request's body may name the user. Not where the hook or a token's claim does that."""
    if principal.source == "token":
        return policy.jwt is not None and policy.jwt.user_claim is None
    return principal.key is not None or principal.source == "anonymous"


def look_up(policy: Policy, principal: Principal) -> RequestContext:
    """Raise Refusal unless the policy serves this tenant, user and plan, from this source."""
    if principal.source == "token" and policy.jwt is None:
        raise unknown_key()
    if principal.source == "anonymous" and principal.tenant != policy.anonymous_tenant:
        raise no_key()
    try:
        tenant = policy.tenant(principal.tenant)
    except IdentityError:
        raise tenant_refused() from None
    if not _may_enter(policy, principal, tenant):
        raise tenant_refused()
    if tenant.suspended:
        raise tenant_refused(tenant)
    try:
        if principal.plan is not None:
            tenant = policy.tenant(principal.tenant, principal.plan)
        holder = policy.handle_holder(principal.tenant, principal.user, principal.plan)
    except PlanError:
        raise Refusal("unknown_plan", "this server does not have this tenant's plan", tenant=tenant) from None
    except IdentityError as error:
        claim = (
            policy.jwt and principal.source == "token" and principal.user is None and policy.jwt.user_claim
        )
        message = f"this tenant's cache is per user, so its token needs the claim {claim}" if claim else error
        raise Refusal("bad_identity", str(message), tenant=tenant) from None
    return RequestContext(tenant, principal.user, holder, principal.key, principal=principal)


def _may_enter(policy: Policy, principal: Principal, tenant: Tenant) -> bool:
    """A customer may have chosen the name that a token or a gateway gives, and chosen a listed tenant's."""
    if principal.source == "token" and policy.jwt is not None:
        return tenant.external or policy.jwt.listed_tenants == "any"
    if principal.source in ("gateway", "hook"):
        if not tenant.listed and policy.gateway.unlisted_tenants == "refuse":
            return False
        return tenant.external or policy.gateway.listed_tenants == "any"
    return True


async def _by_token(policy: Policy, credentials: Credentials) -> Principal | None:
    token = next((key for key in (credentials.key, credentials.other_key) if key and is_token(key)), None)
    if token is None or policy.jwt is None or (keys := key_set_of(policy)) is None:
        return None
    principal = await read_token(policy.jwt, keys, token)
    _refuse_tenant_header(credentials, "token")
    if may_name_user(policy, principal):
        principal.user = credentials.own_user
    return principal


def _authenticate(policy: Policy, credentials: Credentials) -> tuple[str, Caller] | None:
    """Return the key that the policy knows, with its caller. Some clients also send a placeholder key."""
    keys = filter(None, (credentials.key, credentials.other_key))
    known = [(key, caller) for key in keys if (caller := policy.authenticate(key)) is not None]
    if len({caller for _, caller in known}) > 1:
        raise Refusal("bad_header", "Authorization and x-api-key hold different keys")
    return known[0] if known else None


def _by_key(policy: Policy, caller: Caller, key: str, credentials: Credentials) -> Principal:
    """A tenant's key names its own tenant. Only a gateway's key lets a header name one."""
    if caller.tenant is not None:
        _refuse_tenant_header(credentials, "key")
        return Principal(caller.tenant, credentials.own_user, key)
    if not credentials.tenant:
        raise Refusal("bad_header", f"a gateway's request needs {policy.gateway.tenant_header}")
    return Principal(credentials.tenant, credentials.user, key, credentials.plan, "gateway")


def _refuse_tenant_header(credentials: Credentials, kind: str) -> None:
    if (header := credentials.tenant_header) is not None:
        raise Refusal("bad_header", f"{header} is for a gateway; this {kind} already names its tenant")
