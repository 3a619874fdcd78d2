"""The operator's identity hook: a function that names the tenant where the policy does not know the key."""

import inspect
import logging
import pkgutil
from collections.abc import Callable

from starlette.datastructures import Headers

from kvguard.errors import PolicyError
from kvguard.policy import Policy
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.headers import RawHeaders
from kvguard.serving.refusals import Refusal, unknown_key

logger = logging.getLogger(__name__)

IdentityHook = Callable[[Headers], object]
"""Returns a tenant, (tenant, user), (tenant, user, plan), or None for a stranger. It may be async."""


def load_identity_hook(policy: Policy) -> IdentityHook | None:
    if policy.identity_hook is None:
        return None
    where = f"{policy.path}: gateway.identity_hook"
    try:
        hook: IdentityHook = pkgutil.resolve_name(policy.identity_hook)
    except Exception as error:
        raise PolicyError(f"{where}: cannot import {policy.identity_hook} ({type(error).__name__})") from None
    if not callable(hook):
        raise PolicyError(f"{where}: {policy.identity_hook} is not a function")
    return hook


async def ask_identity_hook(hook: IdentityHook, headers: RawHeaders) -> Principal | None:
    """If the hook fails, the client is told only that its key is not valid."""
    try:
        answer = hook(Headers(raw=list(headers)))
        if inspect.isawaitable(answer):
            answer = await answer
    except Exception as error:
        # Only the type is logged, since the message may quote the credential.
        logger.warning("kvguard: the identity hook raised %s", type(error).__name__)
        raise Refusal("identity_hook", str(unknown_key())) from None
    match answer:
        case None:
            return None
        case str():
            return Principal(answer, source="hook")
        case (str() as tenant, str() | None as user):
            return Principal(tenant, user, source="hook")
        case (str() as tenant, str() | None as user, str() | None as plan):
            return Principal(tenant, user, plan=plan or None, source="hook")
    logger.warning("kvguard: the identity hook returned a %s", type(answer).__name__)
    raise Refusal("identity_hook", str(unknown_key()))
