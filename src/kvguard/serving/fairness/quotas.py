"""Each tenant's weight and limit, in the form that the schedulers keep."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from kvguard.policy import Policy
from kvguard.policy.namespace import PUBLIC, SYSTEM
from kvguard.policy.tenants import DEFAULT_WEIGHT


class Quota(NamedTuple):
    weight: float = DEFAULT_WEIGHT
    max_running_tokens: int | None = None


# With this weight, health checks and warm-ups always count as the least served, and so go first.
_SERVER = dict.fromkeys((SYSTEM, PUBLIC), Quota(weight=1e12))


class Quotas:
    """Lists only the tenants that differ from the defaults, since a policy may have 100,000."""

    def __init__(self, default: Sequence[Any], listed: Mapping[str, Sequence[Any]]) -> None:
        self._default = Quota(*default)
        self._listed = {name: Quota(*quota) for name, quota in listed.items()}

    @classmethod
    def of(cls, policy: Policy) -> Self:
        default = policy.defaults.weight or DEFAULT_WEIGHT, policy.defaults.max_running_tokens
        quotas = ((name, (t.weight, t.max_running_tokens)) for name, t in policy.tenants.items())
        return cls(default, {name: quota for name, quota in quotas if quota != default})

    def __getitem__(self, tenant: str) -> Quota:
        return _SERVER.get(tenant) or self._listed.get(tenant, self._default)

    def plain(self) -> dict[str, Any]:
        """Return the constructor's arguments, as lists and dicts."""
        return {"default": [*self._default], "listed": {name: [*q] for name, q in self._listed.items()}}
