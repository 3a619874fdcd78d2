"""What the front counts and logs. Labels come from the policy, never from a client."""

import time
from collections import Counter

from kvguard.events import EventLog
from kvguard.policy import Tenant
from kvguard.sglang.http.peers import Peers
from kvguard.sglang.http.refusals import Refusal

UNLISTED = "(unlisted)"
EVENTS_PER_SECOND = 20

Counts = Counter[tuple[str, str]]
"""By what is counted, then by its label."""


def label(tenant: Tenant) -> str:
    """A gateway can name any number of unlisted tenants, so they have one label."""
    return UNLISTED if tenant.identity.startswith("unlisted/") else tenant.name


class Usage:
    def __init__(self, events: EventLog, peers: Peers | None) -> None:
        self.events = events
        self.counts: Counts = Counter()
        self._peers = peers
        self._published: Counts = Counter()
        self._second = 0
        self._logged: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()

    def refused(self, refusal: Refusal, tenant: Tenant | None, route: str, client: str | None) -> None:
        """Count every refusal, but log only so many a second: anybody can cause one, without a key."""
        reason = refusal.reason
        self.counts["refusals", reason] += 1
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, Counter()
        self._logged[reason] += 1
        if self._logged[reason] > EVENTS_PER_SECOND:
            self._left_out[reason] += 1
            return
        self.events.write(
            "refusal",
            reason=reason,
            status=refusal.status_code,
            tenant=tenant and tenant.name,
            route=route,
            client=client,
            left_out=self._left_out.pop(reason, 0),
        )

    def publish(self) -> None:
        if self._peers is not None and dict(self.counts) != dict(self._published):
            self._published = self.counts.copy()
            self._peers.publish_counts([[*key, count] for key, count in self.counts.items()])

    def total(self) -> Counts:
        """Over all workers. Our own part is published first, or a later scrape of another could show less."""
        if self._peers is None:
            return self.counts
        self.publish()
        total: Counts = Counter()
        for counts in self._peers.counts():
            for name, value, count in counts:
                total[name, value] += count
        return total
