"""What kvguard keeps about one request in the scheduler."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvguard.pages import Claim
from kvguard.policy import Namespace
from kvguard.serving.fairness.quotas import Quota

arrivals = itertools.count()


class FinishReason(Protocol):
    message: str
    status_code: int

    def to_json(self) -> dict[str, Any]: ...


@dataclass(eq=False, slots=True)
class RequestState:
    """A request's `kvguard` attribute, which is also the page guard's `Request`. It survives a retraction."""

    namespace: Namespace
    arrival: int = field(default_factory=arrivals.__next__)
    public_len: int = 0
    pins_version: int = -1
    """The `Pins.version` for which `public_len` was computed."""
    public_hit: int | None = None
    """How many of its cached tokens were public. None until its first output."""
    row: int = 0
    claim: Claim | None = field(default=None, repr=False)
    incident: str | None = None
    """Once set, nothing more of this request is sent or cached."""
    abort_reason: FinishReason | None = None
    """Why kvguard asked SGLang to abort it."""
    quota: Quota = field(default_factory=Quota)
    safe_until: int = 0
    """Until the request has this many output tokens, it is not retracted for another tenant."""
