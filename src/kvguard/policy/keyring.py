"""Everything that is derived from the master secret.

Salts seed the names of stored pages, so any change to these derivations strands what users have stored.
The known-answer tests pin them.
"""

import secrets
from collections.abc import Iterable
from typing import cast

from cryptography.hazmat.primitives.constant_time import bytes_eq
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvguard.errors import PolicyError, TicketError
from kvguard.policy.namespace import FREE_OWNER, PUBLIC, PUBLIC_OWNER, SYSTEM, Namespace, Scope

MIN_SECRET_BYTES = 32

_VERSION = b"kvguard/v1"
_TICKET_VERSION = "kvt1"
_MAX_TICKET_LENGTH = 4096


def utf8(text: str) -> bytes:
    """JSON can carry lone surrogates. They are kept, not replaced, so distinct texts stay distinct."""
    return text.encode("utf-8", "surrogatepass")


def _frame(fields: Iterable[bytes]) -> bytes:
    return b"".join([len(field).to_bytes(8, "big") + field for field in fields])


def _expand(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), length=32, salt=_VERSION, info=purpose).derive(secret)


def _keyed(secret: bytes, purpose: bytes) -> HMAC:
    keyed = HMAC(_expand(secret, purpose), SHA256())
    keyed.update(_frame([_VERSION]))
    return keyed


def _digest(keyed: HMAC, message: bytes) -> bytes:
    running = keyed.copy()
    running.update(message)
    return running.finalize()


class Keyring:
    """One key per purpose, so that a value exposed in one role says nothing about another."""

    __slots__ = ("_ids", "_owner", "_salt", "_storage", "_ticket")

    def __init__(self, secret: bytes) -> None:
        if len(secret) < MIN_SECRET_BYTES:
            raise PolicyError(f"the secret has {len(secret)} bytes and needs {MIN_SECRET_BYTES} or more")
        self._salt = _keyed(secret, b"salt")
        self._owner = _keyed(secret, b"owner")
        self._ticket = _keyed(secret, b"ticket")
        self._ids = _keyed(secret, b"ids")
        self._storage = _expand(secret, b"storage")

    def derive(
        self,
        tenant: str,
        share: str,
        scope: Scope,
        user: bytes = b"",
        client_salt: bytes = b"",
        plan: str | None = None,
    ) -> Namespace:
        """The tenant and its plan are carried along but not hashed: the members of a group get one salt."""
        nonce = secrets.token_bytes(32) if scope == "request" else b""
        message = _frame((b"share", utf8(share), b"user", user, b"cache_salt", client_salt, b"nonce", nonce))
        owner = int.from_bytes(_digest(self._owner, message)[:8], "big", signed=True)
        if owner in (FREE_OWNER, PUBLIC_OWNER):
            owner += 2
        return Namespace(tenant, share, scope, _digest(self._salt, message).hex(), owner, plan)

    def system_namespace(self) -> Namespace:
        """For SGLang's own warm-up and health checks. Each call gives a new one, and nothing is kept."""
        return self.derive(SYSTEM, SYSTEM, "request")

    def public_namespace(self) -> Namespace:
        """For the warm-up that computes public prefixes."""
        return Namespace(PUBLIC, PUBLIC, "tenant", self.derive(PUBLIC, PUBLIC, "tenant").salt, PUBLIC_OWNER)

    def issue_ticket(self, namespace: Namespace) -> str:
        """A ticket carries a namespace to the scheduler. It holds the salt, so it is just as secret."""
        tenant, share = utf8(namespace.tenant).hex(), utf8(namespace.share).hex()
        body = f"{_TICKET_VERSION}.{tenant}.{share}.{namespace.scope}.{namespace.salt}.{namespace.owner}"
        if namespace.plan is not None:
            body += f".{utf8(namespace.plan).hex()}"
        return f"{body}.{self._ticket_mac(body)}"

    def open_ticket(self, ticket: object) -> Namespace:
        """Nothing is parsed before the MAC holds, and every failure looks the same."""
        if isinstance(ticket, str) and len(ticket) <= _MAX_TICKET_LENGTH and ticket.isascii():
            body, _, mac = ticket.rpartition(".")
            if bytes_eq(mac.encode(), self._ticket_mac(body).encode()):
                version, *fields = body.split(".")
                if version == _TICKET_VERSION:
                    tenant, share, scope, salt, owner, *more = fields
                    plan = _unhex(more[0]) if more else None
                    return Namespace(
                        _unhex(tenant), _unhex(share), cast(Scope, scope), salt, int(owner), plan
                    )
        raise TicketError("the request has no valid kvguard ticket")

    def handle(self, holder: str, kind: str, client_id: str) -> str:
        """The server's own id for a request, session or response that a client calls `client_id`."""
        return self.mac("handle", utf8(holder), utf8(kind), utf8(client_id))[:16].hex()

    def mac(self, label: str, *fields: bytes) -> bytes:
        """A keyed hash of 32 bytes. Each use takes a label of its own."""
        return _digest(self._ids, _frame((utf8(label), *fields)))

    def storage_key(self) -> bytes:
        return self._storage

    def same_secret(self, other: "Keyring") -> bool:
        return bytes_eq(self._storage, other._storage)

    def _ticket_mac(self, body: str) -> str:
        return _digest(self._ticket, body.encode()).hex()


def _unhex(field: str) -> str:
    return bytes.fromhex(field).decode("utf-8", "surrogatepass")
