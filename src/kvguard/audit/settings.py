"""What an audit is asked to do. Everything is checked here, before the first request."""

import re
from dataclasses import dataclass, field

import httpx

from kvguard.errors import KvguardError

MIN_TRIALS = 25
_HEADER_VALUE = re.compile(r"[!-~]([ -~]{0,8190}[!-~])?")


class AuditError(KvguardError):
    """The audit cannot start: a setting is wrong, or the server serves neither caller."""


@dataclass(frozen=True)
class Caller:
    key: str = field(repr=False)
    user: str | None = None
    """Sent as `X-User-Id`, for a server that isolates users of one key."""
    tenant: str | None = None
    """Sent as `X-Tenant-Id`, for a gateway's key."""

    def __post_init__(self) -> None:
        for name, value in (("key", self.key), ("user", self.user), ("tenant", self.tenant)):
            if value is not None and not _HEADER_VALUE.fullmatch(value):
                raise AuditError(f"a {name} must be 1 to 8,192 printable ASCII characters on one line")

    def headers(self) -> dict[str, str]:
        named = {"Authorization": f"Bearer {self.key}", "X-User-Id": self.user, "X-Tenant-Id": self.tenant}
        return {name: value for name, value in named.items() if value is not None}


@dataclass(frozen=True)
class Settings:
    url: str
    a: Caller
    """The caller whose prompts, requests and sessions should stay private."""
    b: Caller
    """The caller who looks for them."""
    model: str | None = None
    prompt_tokens: int = 600
    max_trials: int = 400
    effect: float = 0.7
    """The AUC that a measurement's interval must stay below to count as isolated."""
    alpha: float = 0.001
    """The most that the chance of any false statistical alarm may be, over a whole audit."""
    timeout: float = 120
    batch_outputs: bool = False
    """Also look for outputs that cross a batch. That can stop a server which kvguard does not guard."""
    operator: Caller | None = None
    """A metrics key. With it, the report records each server's versions, policy and guards."""
    status_urls: tuple[str, ...] = ()
    """The servers to ask for that, where `url` is a proxy's."""
    routes: tuple[str, ...] = ()
    """The only routes to send prompts to. By default, all that the server has."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", _server_root(self.url))
        object.__setattr__(self, "status_urls", tuple(map(_server_root, self.status_urls)))
        for name, low, high in (
            ("prompt_tokens", 64, 100_000),
            ("max_trials", MIN_TRIALS, 10_000),
            ("effect", 0.51, 0.9),
            ("alpha", 1e-12, 0.1),
            ("timeout", 0.1, 3600),
        ):
            if not low <= getattr(self, name) <= high:
                raise AuditError(f"{name.replace('_', '-')} must be between {low:,} and {high:,}")


def _server_root(url: str) -> str:
    """Accept a server's root or, as OpenAI clients take it, its `/v1`. Errors never quote the URL."""
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        raise AuditError("the URL cannot be parsed; write it like http://127.0.0.1:30000") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) < 2**16:
        raise AuditError("the URL needs http:// or https://, a host and a valid port")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise AuditError("the URL must hold no user, password, query or fragment")
    return str(parsed).rstrip("?#").rstrip("/").removesuffix("/v1")
