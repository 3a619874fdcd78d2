"""Each tenant's weight and limit, in the form that the schedulers keep."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from kvguard.policy import Policy
from kvguard.policy.namespace import PUBLIC, SYSTEM
from kvguard.policy.tenants import DEFAULT_WEIGHT, Tenant


class Quota(NamedTuple):
    weight: float = DEFAULT_WEIGHT
    max_running_tokens: int | None = None


# With this weight, health checks and warm-ups always count as the least served, and so go first.
_SERVER = dict.fromkeys((SYSTEM, PUBLIC), Quota(weight=1e12))


class Quotas:
    """Lists only the tenants that differ from the defaults, since a policy may have 100,000."""

    def __init__(
        self,
        default: Sequence[Any],
        listed: Mapping[str, Sequence[Any]],
        on_plans: Iterable[Sequence[Any]] = (),
    ) -> None:
        """Each of `on_plans` is a tenant, a plan and a quota. The empty name stands for all other tenants."""
        self._default = Quota(*default)
        self._listed = {name: Quota(*quota) for name, quota in listed.items()}
        self._on_plans = {(name, plan): Quota(*quota) for name, plan, quota in on_plans}

    @classmethod
    def of(cls, policy: Policy) -> Self:
        default = _quota(policy.roster.stranger)
        listed = {name: quota for name, t in policy.tenants.items() if (quota := _quota(t)) != default}
        return cls(default, listed, [(t.name, t.plan, _quota(t)) for t in policy.roster.on_plans()])

    def __getitem__(self, tenant: str) -> Quota:
        return _SERVER.get(tenant) or self._listed.get(tenant, self._default)

    def on_plan(self, tenant: str, plan: str | None) -> Quota:
        return self._on_plans.get((tenant, plan)) or self._on_plans.get(("", plan)) or self[tenant]

    def plain(self) -> dict[str, Any]:
        """Return the constructor's arguments, as lists and dicts."""
        plain = {"default": [*self._default], "listed": {name: [*q] for name, q in self._listed.items()}}
        on_plans = [[*key, [*quota]] for key, quota in self._on_plans.items()]
        return {**plain, "on_plans": on_plans} if on_plans else plain


def _quota(tenant: Tenant) -> tuple[float, int | None]:
    return tenant.weight, tenant.max_running_tokens
