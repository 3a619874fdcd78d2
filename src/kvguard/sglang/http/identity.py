"""Whom the running code acts for. Imports no SGLang, since `kvguard.as_tenant` lives here."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kvguard.policy import Tenant
    from kvguard.serving.bounds.prompts import PromptLimit
    from kvguard.sglang.http.refusals import Refusal
    from kvguard.sglang.http.routes import Route


class Named(NamedTuple):
    """A tenant and user as they were given, not yet looked up in the policy."""

    tenant: str
    user: str | None = None


@dataclass(eq=False, repr=False)
class Visit:
    """One HTTP request or Engine call, for a tenant or, without one, for SGLang's own checks."""

    tenant: "Tenant | None" = None
    user: str | None = None
    holder: str = ""
    """Whom its request, session and response ids belong to."""
    key: str | None = None
    """Kept so that a reload can tell whether it was revoked."""
    route: "Route | None" = None
    """None in an Engine."""
    cache_salt: str | None = None
    """From the request's body, for the routes that do not pass it on."""
    document: Any = None
    """The parsed body, until the route takes it."""
    prompt_limit: "PromptLimit | None" = None
    is_large: bool = False
    bytes_left: int = 0
    """What compressed parts of the body may still expand to."""
    dispatched: bool = False
    """Some of it has reached the scheduler. Until then, only the request itself can cause a failure."""
    refusal: "Refusal | None" = None
    """Once set, nothing more is sent to the scheduler or to the client."""
    purged: bool = False
    rids: set[str] = field(default_factory=set)
    """The server's ids of its unfinished requests."""
    hang_up: Callable[[], None] | None = None


ACTING_FOR: ContextVar[Named | Visit | None] = ContextVar("kvguard_acting_for", default=None)


@contextlib.contextmanager
def as_tenant(tenant: str, user: str | None = None) -> Iterator[None]:
    """Send this block's `sglang.Engine` requests as `tenant`. A stream stays with the tenant that began it.

    It follows the rules of `contextvars`: tasks started in the block inherit it, and threads do not.
    """
    with acting_for(Named(tenant, user)):
        yield


@contextlib.contextmanager
def acting_for(who: Named | Visit | None) -> Iterator[None]:
    token = ACTING_FOR.set(who)
    try:
        yield
    finally:
        ACTING_FOR.reset(token)


def tenant_visit() -> Visit | None:
    """The HTTP request being served, if it is a tenant's."""
    who = ACTING_FOR.get()
    return who if isinstance(who, Visit) and who.tenant is not None else None
