"""The second lock: a request enters the scheduler only with a ticket, and its namespace is the ticket's."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from kvguard.pages import Claim
from kvguard.policy import Keyring, Namespace
from kvguard.serving.fairness.quotas import Quota
from kvguard.sglang.names import TICKET
from kvguard.sglang.versions import set_salt

arrivals = itertools.count()


@dataclass(eq=False, slots=True)
class Admission:
    """All that kvguard keeps about one request, as its `kvguard` attribute. It outlives retraction."""

    namespace: Namespace
    arrival: int = field(default_factory=arrivals.__next__)
    public_len: int = 0
    pins_version: int = -1
    """The state of the public pins that `public_len` was found in."""
    claim: Claim | None = field(default=None, repr=False)
    incident: str | None = None
    """Once set, nothing more of this request is sent or cached."""
    abort_reason: Any = None
    """Why kvguard asked SGLang to abort it."""
    quota: Quota = field(default_factory=Quota)
    safe_until: int = 0
    """The length of output below which it is not retracted for another tenant."""


def open_ticket(keyring: Keyring, request: Any) -> Namespace:
    """Raise TicketError unless the request, tokenized or queued, carries a ticket of ours."""
    params = request.sampling_params.custom_params
    return keyring.open_ticket(params.get(TICKET) if isinstance(params, dict) else None)


def admit(req: Any, namespace: Namespace) -> None:
    """Put a request in its namespace, and take the ticket out of reach of logs and logit processors."""
    req.kvguard = Admission(namespace)
    set_salt(req, namespace.salt)
    if namespace.scope == "request":
        req.skip_radix_cache_insert = True
    params = {k: v for k, v in (req.sampling_params.custom_params or {}).items() if k != TICKET}
    # SGLang adds the request itself to any such dict, a cycle that would keep it alive.
    req.sampling_params.custom_params = params if params.keys() - {"__req__"} else None
