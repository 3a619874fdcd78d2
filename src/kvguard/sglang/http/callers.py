"""From a request's credentials to the tenant that it acts for."""

import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterable

from starlette.datastructures import Headers

from kvguard.errors import PolicyError
from kvguard.policy import Caller, Policy
from kvguard.sglang.http.headers import Credentials
from kvguard.sglang.http.identity import Named
from kvguard.sglang.http.refusals import Refusal, unknown_key

logger = logging.getLogger(__name__)


def authenticate(policy: Policy, credentials: Credentials) -> tuple[str, Caller] | None:
    """Return the key that the policy knows, with its caller. Some clients send a second, of no meaning."""
    keys = filter(None, (credentials.key, credentials.other_key))
    known = [(key, caller) for key in keys if (caller := policy.authenticate(key)) is not None]
    if len({caller for _, caller in known}) > 1:
        raise Refusal("bad_header", "Authorization and x-api-key hold different keys")
    return known[0] if known else None


def name_tenant(caller: Caller, credentials: Credentials) -> Named:
    """For a tenant's or a gateway's key."""
    if caller.tenant is not None:
        if credentials.tenant is not None:
            raise Refusal("bad_header", "X-Tenant-Id is for a gateway; this key already names its tenant")
        return Named(caller.tenant, credentials.user)
    if not credentials.tenant:
        raise Refusal("bad_header", "a gateway's request needs X-Tenant-Id")
    return Named(credentials.tenant, credentials.user)


def unauthenticated(credentials: Credentials) -> Refusal:
    if credentials.key is None:
        return Refusal("no_key", "send an API key, as Authorization: Bearer or as x-api-key")
    return unknown_key()


def load_identity_hook(policy: Policy) -> Callable[..., object] | None:
    if policy.identity_hook is None:
        return None
    where = f"{policy.path}: gateway.identity_hook"
    try:
        hook = pkgutil.resolve_name(policy.identity_hook)
    except Exception as error:
        raise PolicyError(f"{where}: cannot import {policy.identity_hook} ({type(error).__name__})") from None
    if not callable(hook):
        raise PolicyError(f"{where}: {policy.identity_hook} is not a function")
    return hook  # type: ignore[no-any-return]


async def ask_identity_hook(
    hook: Callable[..., object], headers: Iterable[tuple[bytes, bytes]]
) -> Named | None:
    """The hook gets the headers, and returns a tenant, a tenant and a user, or None for a stranger."""
    try:
        answer = hook(Headers(raw=list(headers)))
        if inspect.isawaitable(answer):
            answer = await answer
    except Exception as error:
        # Its message may quote the credential that it choked on.
        logger.warning("kvguard: the identity hook raised %s", type(error).__name__)
        raise Refusal("identity_hook", str(unknown_key())) from None
    match answer:
        case None:
            return None
        case str():
            return Named(answer)
        case (str() as tenant, str() | None as user):
            return Named(tenant, user)
    logger.warning("kvguard: the identity hook returned a %s", type(answer).__name__)
    raise Refusal("identity_hook", str(unknown_key()))
