"""The request context: whom the running code acts for, and what is known of that request."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from kvguard.policy import Tenant
from kvguard.serving.bounds.prompts import PromptLimit
from kvguard.serving.identity.routing import NO_HINTS, Hints
from kvguard.serving.refusals import Refusal
from kvguard.serving.routes import Route
from kvguard.serving.tally import Tally

Source = Literal["gateway", "hook", "token", "anonymous"]


@dataclass(slots=True, repr=False)
class Principal:
    """A tenant and a user by name, not yet looked up in the policy."""

    tenant: str
    user: str | None = None
    key: str | None = None
    """The API key that vouches for the names. None if they come from a token, the hook or `as_tenant`."""
    plan: str | None = None
    source: Source | None = None
    """Who named the tenant. None for a tenant's own key, and for `as_tenant`."""


@dataclass(eq=False, repr=False)
class RequestContext:
    """One HTTP request or Engine call. Without a tenant, it is one of the server's own checks."""

    tenant: Tenant | None = None
    user: str | None = None
    holder: str = ""
    """Whom its request, session and response ids belong to: the tenant, or under user scope the user."""
    key: str | None = None
    """Kept so that a reload can tell whether it was revoked."""
    route: Route | None = None
    """None for an Engine call."""
    principal: Principal | None = None
    """Kept so that a reload can look it up again."""
    tally: Tally | None = None
    """None without a usage log."""

    cache_salt: str | None = None
    """The client's own, from the body. Some routes would not pass it on."""
    hints: Hints = NO_HINTS
    document: object = None
    """The parsed body, until the route takes it."""
    prompt_limit: PromptLimit | None = None
    is_large: bool = False
    """If so, it is rendered and tokenized in a thread."""
    bytes_left: int = 0
    """What compressed parts of the body may still expand to."""

    rids: set[str] = field(default_factory=set)
    """The server's ids of its unfinished sequences."""
    dispatched: bool = False
    """Some of it has reached the scheduler. Until then, only the request itself can cause a failure."""
    refusal: Refusal | None = None
    """Once set, nothing more is sent to the scheduler, and the client gets only this."""
    purged: bool = False
    """Its tenant was purged while it ran, so it may store nothing."""
    send_refusal: Callable[[], None] | None = None
    """Sends `refusal` to the HTTP client at once, while there is one."""


ACTING_FOR: ContextVar[Principal | RequestContext | None] = ContextVar("kvguard_acting_for", default=None)
"""Carries the caller through the engine's own code, whose functions have no argument for it."""


@contextlib.contextmanager
def as_tenant(tenant: str, user: str | None = None, plan: str | None = None) -> Iterator[None]:
    """Send this block's `sglang.Engine` requests as `tenant`. A stream stays with the tenant that began it.

    It follows the rules of `contextvars`: tasks started in the block inherit it, and threads do not.
    """
    with acting_for(Principal(tenant, user, plan=plan)):
        yield


@contextlib.contextmanager
def acting_for(who: Principal | RequestContext | None) -> Iterator[None]:
    token = ACTING_FOR.set(who)
    try:
        yield
    finally:
        ACTING_FOR.reset(token)


def tenant_context() -> RequestContext | None:
    """The HTTP request being served, if it is a tenant's."""
    who = ACTING_FOR.get()
    return who if isinstance(who, RequestContext) and who.tenant is not None else None
