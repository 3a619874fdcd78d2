"""The routing key (G13): all that a choice of replica may know of a request. It holds nothing of a prompt."""

import functools
from dataclasses import dataclass

from kvguard.policy import Keyring, Tenant
from kvguard.policy.keyring import utf8
from kvguard.policy.policy import MAX_FIELD_BYTES
from kvguard.serving.identity.headers import RawHeaders
from kvguard.serving.refusals import Refusal

KEYS_PER_SHARE = 4096
"""A router remembers every key that it sees, so no tenant may have more than this."""

_NAMES = {b"x-conversation-id": "X-Conversation-Id", b"x-cache-salt": "X-Cache-Salt"}


@dataclass(frozen=True, slots=True, repr=False)
class Hints:
    """What a client says in headers about its own cache. None of it can widen a namespace."""

    conversation: str | None = None
    cache_salt: str | None = None
    via_edge: bool = False
    """If so, the client may not choose its data-parallel replica."""
    body_had_salt: bool = False
    """The proxy saw a `cache_salt` in the body, before the router rewrote that."""

    def salt(self, in_body: object) -> str | None:
        """The salt from the header, if any. Raises Refusal where a salt of the client's would be ignored."""
        if self.body_had_salt and not in_body:
            raise Refusal(
                "field_refused",
                "the router drops cache_salt on this route; send it as the header X-Cache-Salt instead",
            )
        if self.cache_salt is not None and in_body:
            raise Refusal("bad_identity", "send X-Cache-Salt or the body's cache_salt, not both")
        return self.cache_salt


NO_HINTS = Hints()


def read_hints(headers: RawHeaders) -> Hints:
    """Raises Refusal, whose message never repeats a header's value."""
    found: dict[str, str] = {}
    for raw_name, value in headers:
        if (name := _NAMES.get(raw_name)) is None:
            continue
        if name in found:
            raise Refusal("bad_header", f"{name} was sent more than once")
        if len(value) > MAX_FIELD_BYTES:
            raise Refusal("bad_header", f"{name} is longer than the limit of {MAX_FIELD_BYTES:,} bytes")
        try:
            found[name] = value.strip(b" \t").decode()
        except UnicodeDecodeError:
            raise Refusal("bad_header", f"{name} is not UTF-8") from None
    if not found:
        return NO_HINTS
    return Hints(found.get("X-Conversation-Id") or None, found.get("X-Cache-Salt") or None)


def routing_key(keyring: Keyring, tenant: Tenant, user: str | None, conversation: str | None) -> str:
    """Requests with one key belong on one replica. A tenant spreads by conversation, or else by user.

    Both hashes are keyed and cover the share, so equal names in two shares give unrelated keys.
    """
    return _derive(keyring, tenant.share, user, conversation)


@functools.lru_cache(4096)
def _derive(keyring: Keyring, share_name: str, user: str | None, conversation: str | None) -> str:
    share, part = utf8(share_name), b""
    if conversation or user:
        named = (b"conversation", utf8(conversation)) if conversation else (b"user", utf8(user or ""))
        part = b"%d" % (int.from_bytes(keyring.mac("spread", share, *named)[:8]) % KEYS_PER_SHARE)
    return keyring.mac("routing key", share, part)[:16].hex()
