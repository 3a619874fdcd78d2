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
    """A request's `kvguard` attribute, and the page guard's `Request`. It outlives retraction."""

    namespace: Namespace
    arrival: int = field(default_factory=arrivals.__next__)
    public_len: int = 0
    pins_version: int = -1
    """The state of the public pins that `public_len` was found in."""
    claim: Claim | None = field(default=None, repr=False)
    incident: str | None = None
    """Once set, nothing more of this request is sent or cached."""
    abort_reason: FinishReason | None = None
    """Why kvguard asked SGLang to abort it."""
    quota: Quota = field(default_factory=Quota)
    safe_until: int = 0
    """The length of output below which it is not retracted for another tenant."""
