"""Why a request was turned away, and how each API words that."""

import json
import re
from http import HTTPStatus
from typing import Literal

from kvguard.errors import IdentityError
from kvguard.policy import Tenant

Dialect = Literal["native", "openai", "responses", "anthropic", "ollama", "cohere"]

STATUSES = {
    "no_key": 401,
    "unknown_key": 401,
    "identity_hook": 401,
    "token_invalid": 401,
    "token_expired": 401,
    "provider_down": 503,
    "bad_header": 400,
    "bad_identity": 400,
    "tenant_refused": 403,
    "unknown_plan": 403,
    "route_closed": 403,
    "field_refused": 400,
    "adapter_refused": 403,
    "not_found": 404,
    "too_large": 413,
    "too_many_requests": 429,
    "too_many_sessions": 429,
    "purged": 409,
    "bad_request": 400,
    "violation": 500,
    "aborted": 500,
}
"""Every reason, with its usual status. These are the values of the `reason` label."""

# SGLang allows every origin, and without the header a browser would hide the reply from its page.
JSON_HEADERS = [(b"content-type", b"application/json"), (b"access-control-allow-origin", b"*")]

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(IdentityError, ValueError):
    """The message goes to the client. It is a ValueError because SGLang's routes clean up after those."""

    def __init__(
        self, reason: str, message: str, status: int | None = None, tenant: Tenant | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.status_code = int(status or STATUSES[reason])
        self.tenant = tenant
        """For the event log, where the tenant was known before it was refused."""

    def copy(self) -> "Refusal":
        """For keeping or raising again. A traceback would keep every frame of the request alive."""
        return Refusal(self.reason, str(self), self.status_code)

    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = list(JSON_HEADERS)
        if self.status_code == HTTPStatus.UNAUTHORIZED:
            of_token = self.reason in ("token_invalid", "token_expired")
            headers.append((b"www-authenticate", b'Bearer error="invalid_token"' if of_token else b"Bearer"))
        if self.status_code == HTTPStatus.TOO_MANY_REQUESTS or self.reason == "provider_down":
            headers.append((b"retry-after", b"1"))
        # For a proxy that replaces the body of every 500, as a fleet's does.
        if self.reason == "violation" and (incident := re.search("incident ([0-9a-f]+)", str(self))):
            headers.append((b"x-kvguard-incident", incident[1].encode()))
        return headers

    def body(self, dialect: Dialect) -> bytes:
        error = self._error()
        shapes: dict[Dialect, object] = {
            "openai": {"object": "error", **error},
            "anthropic": {"type": "error", "error": {"type": error["type"], "message": str(self)}},
            "ollama": {"error": str(self)},
            "cohere": {"message": str(self)},
        }
        return json.dumps(shapes.get(dialect, {"error": error})).encode()

    def event(self, dialect: Dialect) -> bytes:
        """The last event of a stream whose status has already been sent."""
        if dialect == "ollama":
            return self.body(dialect) + b"\n"
        if dialect == "anthropic":
            return b"event: error\ndata: %b\n\n" % self.body(dialect)
        if dialect == "responses":
            # The API's event is flat, but OpenAI's client raises only for one that has an "error" member.
            event = {"type": "error", "code": self.reason, "message": str(self), "error": self._error()}
            return b"event: error\ndata: %b\n\n" % json.dumps(event).encode()
        return b"data: %b\n\ndata: [DONE]\n\n" % self.body("native")

    def _error(self) -> dict[str, object]:
        kind = _TYPES.get(
            self.status_code, "api_error" if self.status_code >= 500 else "invalid_request_error"
        )
        return {"message": str(self), "type": kind, "param": None, "code": self.status_code}


def no_key() -> Refusal:
    return Refusal("no_key", "send an API key, as Authorization: Bearer or as x-api-key")


def unknown_key() -> Refusal:
    return Refusal("unknown_key", "the API key is not valid")


def route_closed() -> Refusal:
    return Refusal("route_closed", "this key may not use this route")


def tenant_refused(tenant: Tenant | None = None) -> Refusal:
    """The same for a suspended tenant and for one that does not exist."""
    return Refusal("tenant_refused", "this tenant may not use this server", tenant=tenant)
