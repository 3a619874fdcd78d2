"""The scheduler's half of G1: a request enters only with a ticket, and gets the ticket's namespace."""

from kvguard.policy import Keyring, Namespace
from kvguard.sglang.names import TICKET
from kvguard.sglang.protocols import Req, Sampled
from kvguard.sglang.request_state import RequestState
from kvguard.sglang.versions import set_salt


def open_ticket(keyring: Keyring, request: Sampled) -> Namespace:
    """Raise TicketError unless the request, tokenized or queued, carries a ticket of ours."""
    params = request.sampling_params.custom_params
    return keyring.open_ticket(params.get(TICKET) if isinstance(params, dict) else None)


def enter_namespace(req: Req, namespace: Namespace) -> None:
    """Put a request in its namespace, and take the ticket out of reach of logs and logit processors."""
    req.kvguard = RequestState(namespace)
    set_salt(req, namespace.salt)
    if namespace.scope == "request":
        req.skip_radix_cache_insert = True
    params = {k: v for k, v in (req.sampling_params.custom_params or {}).items() if k != TICKET}
    # SGLang stores the request itself in this dict, as `__req__`. That reference cycle would keep the request
    # alive, so the dict is dropped if it holds nothing else.
    req.sampling_params.custom_params = params if params.keys() - {"__req__"} else None
