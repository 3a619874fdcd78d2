"""The headers that say who is calling. Whatever could be read in two ways is refused."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from kvguard.policy.schema import GatewayTable
from kvguard.serving.refusals import Refusal

MAX_HEADER_BYTES = 16384

RawHeaders = Sequence[tuple[bytes, bytes]]
"""As ASGI gives them, with the names in lower case."""

_USUAL = GatewayTable()


@dataclass(slots=True, repr=False)
class Credentials:
    """`tenant`, `user` and `plan` are from the headers that [gateway] names."""

    key: str | None
    tenant: str | None
    user: str | None
    other_key: str | None = None
    """The `x-api-key`, where it differs from the bearer token."""
    plan: str | None = None
    own_user: str | None = None
    """The user that a client names itself. A gateway with another `user_header` may not have removed it."""
    tenant_header: str | None = None
    """The name of a header in which the request names a tenant, the usual one included."""


def read_credentials(headers: RawHeaders, gateway: GatewayTable = _USUAL) -> Credentials:
    """Raises Refusal, whose message never repeats a header's value."""
    names, tenant, user, plan = _names(gateway.tenant_header, gateway.user_header, gateway.plan_header)
    found: dict[str, str] = {}
    for raw_name, value in headers:
        if (name := names.get(raw_name)) is None:
            continue
        # If a proxy appends its own header, the one that the client sent must not win.
        if name in found:
            raise Refusal("bad_header", f"{name} was sent more than once")
        if len(value) > MAX_HEADER_BYTES:
            raise Refusal("bad_header", f"{name} is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        try:
            found[name] = value.strip(b" \t").decode()
        except UnicodeDecodeError:
            raise Refusal("bad_header", f"{name} is not UTF-8") from None
    scheme, _, token = found.get("Authorization", "").partition(" ")
    bearer = token.lstrip(" ") if scheme.lower() == "bearer" else ""
    api_key = found.get("x-api-key")
    other_key = api_key if bearer and api_key and api_key != bearer else None
    return Credentials(
        key=bearer or api_key or None,
        tenant=found.get(tenant),
        user=found.get(user),
        other_key=other_key,
        plan=found.get(plan) or None,
        own_user=found.get("X-User-Id", found.get(user)),
        tenant_header=next((name for name in (tenant, "X-Tenant-Id") if name in found), None),
    )


@functools.lru_cache(8)
def _names(tenant: str, user: str, plan: str | None) -> tuple[dict[bytes, str], str, str, str]:
    """Each header's one spelling by its raw name, and that spelling of these three."""
    spelt = (tenant, user, plan, "Authorization", "x-api-key", "X-Tenant-Id", "X-User-Id")
    names = {name.lower().encode(): name for name in spelt if name}
    tenant, user, plan = (names.get((name or "").lower().encode(), "") for name in spelt[:3])
    return names, tenant, user, plan
