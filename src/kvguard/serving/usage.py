"""What the HTTP process counts and logs. Labels come from the policy, never from a client."""

import time
from collections import Counter

from kvguard.events import EventLog
from kvguard.policy import Tenant
from kvguard.serving.peers import Peers
from kvguard.serving.refusals import Refusal
from kvguard.serving.tally import Tally
from kvguard.serving.usage_log import UsageLog

UNLISTED = "(unlisted)"
EVENTS_PER_SECOND = 20
"""For each reason of a refusal."""

Counts = Counter[tuple[str, str]]
"""By what is counted, then by its label."""


def label(tenant: Tenant) -> str:
    """A gateway or a token can name any number of unlisted tenants, so they have one label."""
    return tenant.name if tenant.listed else UNLISTED


class Usage:
    def __init__(self, events: EventLog, peers: Peers | None, log: UsageLog) -> None:
        self.events = events
        self.log = log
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

    def tally(self, tenant: Tenant | None, route: str) -> Tally | None:
        """Begin a request's line of the usage log, if there is one."""
        return Tally(self.log.write, tenant, route) if tenant is not None and self.log.enabled else None

    def log_unserved(self, tenant: Tenant | None, route: str, status: int) -> None:
        if (tally := self.tally(tenant, route)) is not None:
            tally.release(status)

    def publish(self) -> None:
        """Called at intervals. It also has the usage log try again."""
        waiting = self.log.waiting
        if waiting and not self.counts["usage_waiting", ""]:
            self.events.write("usage_log_failed", error=self.log.error or "writing has fallen behind")
        self.counts["usage_waiting", ""], self.counts["usage_lost", ""] = waiting, self.log.lost
        self.log.flush()
        if self._peers is not None and dict(self.counts) != dict(self._published):
            self._published = self.counts.copy()
            self._peers.publish_counts(self.counts)

    def total(self) -> Counts:
        """Add up all workers' counts.

        This worker's are published first. Otherwise the next scrape, if another worker answered it, could
        show a counter falling.
        """
        self.publish()
        if self._peers is None:
            return self.counts
        total: Counts = Counter()
        for name, value, count in self._peers.counts():
            total[name, value] += count
        return total
