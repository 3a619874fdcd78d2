"""The headers that say who is calling. Whatever could be read in two ways is refused."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvguard.serving.refusals import Refusal

MAX_HEADER_BYTES = 16384

RawHeaders = Sequence[tuple[bytes, bytes]]
"""As ASGI gives them, with the names in lower case."""

_NAMES = {
    b"authorization": "Authorization",
    b"x-api-key": "x-api-key",
    b"x-tenant-id": "X-Tenant-Id",
    b"x-user-id": "X-User-Id",
}


@dataclass(slots=True, repr=False)
class Credentials:
    key: str | None
    tenant: str | None
    user: str | None
    other_key: str | None = None
    """The `x-api-key`, where it differs from the bearer token."""


def read_credentials(headers: RawHeaders) -> Credentials:
    """Raises Refusal, whose message never repeats a header's value."""
    found: dict[str, str] = {}
    for raw_name, value in headers:
        if (name := _NAMES.get(raw_name)) is None:
            continue
        # If a proxy appends its own header, the one that the client sent must not win.
        if name in found:
            raise Refusal("bad_header", f"{name} was sent more than once")
        if len(value) > MAX_HEADER_BYTES:
            raise Refusal("bad_header", f"{name} is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        try:
            found[name] = value.strip(b" \t").decode()
        except UnicodeDecodeError:
            raise Refusal("bad_header", f"{name} is not UTF-8") from None
    scheme, _, token = found.get("Authorization", "").partition(" ")
    bearer = token.lstrip(" ") if scheme.lower() == "bearer" else ""
    api_key = found.get("x-api-key")
    other_key = api_key if bearer and api_key and api_key != bearer else None
    return Credentials(bearer or api_key or None, found.get("X-Tenant-Id"), found.get("X-User-Id"), other_key)
