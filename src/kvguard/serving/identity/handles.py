"""Request and session ids belong to their holder (G8): inside the server, each is a keyed hash.

So two tenants can use the same id, and another tenant's id is simply unknown. The hashes have one length,
so none is a prefix of another. That matters because SGLang's scheduler aborts by prefix.
"""

import math
import re

from kvguard.policy import Keyring
from kvguard.policy.keyring import utf8
from kvguard.serving.identity.context import RequestContext
from kvguard.serving.refusals import Refusal
from kvguard.serving.text import one_line

MAX_ID_LENGTH = 1024
SESSION_PREFIX_LENGTH = 32

_SERVER_ID = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}")
# A router picks a replica by the room modulo the number of replicas. A keyed room keeps its remainder
# by this modulus, and so by every usual number of replicas.
_ROOM_MODULUS = math.lcm(*range(1, 11), 256)


class Handles:
    """Turns one request's client ids into server ids, and remembers the way back."""

    __slots__ = ("_context", "_keyring", "client_ids")

    def __init__(self, keyring: Keyring, context: RequestContext) -> None:
        self._keyring, self._context = keyring, context
        self.client_ids: dict[str, str] = {}

    def request(self, client_id: object) -> str:
        return self._key("", "request", client_id)

    def session(self, client_id: object) -> str:
        identity = "" if self._context.tenant is None else self._context.tenant.identity
        return self._key(session_prefix(self._keyring, identity), "session", client_id)

    def routing_key(self, client_key: object) -> str:
        return self._keyring.handle(self._context.holder, "routing", str(client_key))

    def room(self, room: object, client_salt: str | None) -> int:
        """The number under which a prefill and a decode server meet. They agree only within one namespace.

        It hashes what the namespace is derived from. The salt would not do: under request scope, each of
        the two servers draws its own.
        """
        if type(room) is not int or self._context.tenant is None:
            raise Refusal("field_refused", "bootstrap_room must be an integer")
        fields = (self._context.tenant.share, self._context.holder, client_salt or "", str(room))
        keyed = int.from_bytes(self._keyring.mac("room", *map(utf8, fields))[:8]) % (2**63 - _ROOM_MODULUS)
        return keyed - keyed % _ROOM_MODULUS + room % _ROOM_MODULUS

    def restore(self, message: str) -> str:
        """Put the client's ids back into an error message. They are escaped, since the engine logs it."""
        return _SERVER_ID.sub(lambda found: one_line(self.client_ids.get(found[0], found[0])), message)

    def _key(self, prefix: str, kind: str, client_id: object) -> str:
        if not isinstance(client_id, str) or len(client_id) > MAX_ID_LENGTH:
            raise Refusal("field_refused", f"a {kind} id is text of at most {MAX_ID_LENGTH:,} characters")
        server_id = prefix + self._keyring.handle(self._context.holder, kind, client_id)
        self.client_ids[server_id] = client_id
        return server_id


def session_prefix(keyring: Keyring, identity: str) -> str:
    """All of a tenant's session ids begin with this, so the scheduler can count and erase them."""
    return keyring.mac("sessions", utf8(identity)).hex()[:SESSION_PREFIX_LENGTH]
