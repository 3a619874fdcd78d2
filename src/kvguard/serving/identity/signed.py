"""The signed identity (G1, G13): how the edge tells a server who is calling, through a router.

It travels as the bearer token, the one credential that routers forward. It is sealed with AES-SIV, under a
key derived from the master secret: a router can neither forge it nor read the names and the API key inside.
No client ever holds one, and the edge accepts none, so an identity cannot be renewed.
"""

import base64
import dataclasses
import functools
import json
import time
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from kvguard.policy import Caller, Keyring, Policy
from kvguard.policy.keyring import utf8
from kvguard.serving.identity.context import Principal
from kvguard.serving.identity.headers import MAX_HEADER_BYTES, RawHeaders
from kvguard.serving.identity.routing import Hints
from kvguard.serving.refusals import Refusal, unknown_key

LIFETIME_SECONDS = 60
"""It has to last while the body is uploaded and the request waits in the router, but not while it runs."""
SALT_MARK = b"~salted"
"""The proxy appends this if the body has a `cache_salt`. It needs no signature: it can only refuse."""

_START = b"Bearer kvi1_"
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_FIELDS = tuple(field.name for field in dataclasses.fields(Principal))


class Identity(NamedTuple):
    principal: Principal
    hints: Hints


def sign(keyring: Keyring, principal: Principal, hints: Hints, seconds: float = LIFETIME_SECONDS) -> bytes:
    """Return the value of the Authorization header."""
    # A field that is unset is left out, so that an older server refuses only what it could not honour.
    fields = {name: value for name in _FIELDS if (value := getattr(principal, name)) is not None}
    text = _to_json([int(time.time()) + seconds, fields, hints.conversation, hints.cache_salt])
    return _START + base64.urlsafe_b64encode(_cipher(keyring).encrypt(utf8(text), None))


def read_identity(policy: Policy, headers: RawHeaders) -> Identity | None:
    """None if the request carries no signed identity. Raises Refusal for one that does not hold."""
    values = [value for name, value in headers if name == b"authorization"]
    if not values or not values[-1].startswith(_START):
        return None
    *others, value = values
    # sglang-router puts its own key before the header that it forwards.
    if others and (len(others) > 1 or not is_router(policy, others[0])):
        raise Refusal("bad_header", "Authorization was sent more than once")
    if len(value) > MAX_HEADER_BYTES or not is_for_a_fleet(policy):
        raise unknown_key()
    try:
        sealed = base64.b64decode(value[len(_START) :].removesuffix(SALT_MARK), b"-_", validate=True)
        expires, fields, conversation, salt = json.loads(_cipher(policy.keyring).decrypt(sealed, None))
        principal = Principal(**fields)
    except (InvalidTag, TypeError, ValueError):
        raise unknown_key() from None
    if time.time() >= expires:
        raise Refusal("unknown_key", "the request took too long from the edge to the server; send it again")
    _check_still_vouched_for(policy, principal)
    return Identity(principal, Hints(conversation, salt, True, value.endswith(SALT_MARK)))


def is_for_a_fleet(policy: Policy) -> bool:
    """Only a policy with a valid router's key accepts identities. Elsewhere the secret lets nobody in."""
    return time.time() < _last_router_expiry(policy)


@functools.lru_cache(1)
def _last_router_expiry(policy: Policy) -> float:
    return max((expires for caller, expires in policy.keys.values() if caller.role == "router"), default=0)


def is_router(policy: Policy, authorization: bytes) -> bool:
    caller = policy.authenticate(authorization.removeprefix(b"Bearer ").decode(errors="replace"))
    return caller is not None and caller.role == "router"


def _check_still_vouched_for(policy: Policy, principal: Principal) -> None:
    """The server's own policy has the last word, so a revocation waits neither for expiry nor for an edge."""
    if principal.source == "hook" and policy.identity_hook is None:
        raise unknown_key()
    # `look_up` judges tokens and the anonymous tenant.
    wanted = Caller("gateway") if principal.source == "gateway" else Caller("tenant", principal.tenant)
    if principal.key is not None and policy.authenticate(principal.key) != wanted:
        raise unknown_key()


@functools.lru_cache(4)
def _cipher(keyring: Keyring) -> AESSIV:
    return AESSIV(
        keyring.mac("signed identity", b"authentication") + keyring.mac("signed identity", b"secrecy")
    )
