"""How much of the scheduler's time a tenant's patterns may take."""

import time

_MAX_TENANTS = 4096


class Allowance:
    """A token bucket of seconds for each tenant. It holds `burst`, and refills by `share` each second."""

    def __init__(self, burst: float, share: float) -> None:
        self._burst, self._share = burst, share
        self._full_at: dict[str, float] = {}

    def available(self, tenant: str) -> float:
        """Half of what is left, so that one request cannot leave its tenant's next one nothing."""
        owed = max(0.0, self._full_at.get(tenant, 0.0) - time.monotonic()) * self._share
        return (self._burst - owed) / 2

    def spend(self, tenant: str, seconds: float) -> None:
        if seconds <= 0:
            return
        now = time.monotonic()
        if len(self._full_at) >= _MAX_TENANTS:
            self._full_at = {name: at for name, at in self._full_at.items() if at > now}
        full_at = max(now, self._full_at.get(tenant, now)) + seconds / self._share
        self._full_at[tenant] = min(full_at, now + self._burst / self._share)
