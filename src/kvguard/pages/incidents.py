"""Counting failed page checks, and telling the operator of them."""

from collections import Counter
from collections.abc import Callable

from kvguard.events import EventLog
from kvguard_kernels.tags import Kind

KINDS = (
    *(kind.name.lower() for kind in Kind),
    "stale_entry",
    "lost_pages",
    "foreign_transfer",
    "damaged_transfer",
)


class Incidents:
    def __init__(
        self, mac: Callable[[bytes], bytes], events: EventLog, rank: int, boot: int, replica: int = 0
    ) -> None:
        """`boot` is a random number that all ranks share. `mac` hides the count of incidents in their ids."""
        self.counts: Counter[str] = Counter(dict.fromkeys(KINDS, 0))
        self.enforced = True
        """False while failed checks are only reported."""
        self._mac = mac
        self._events = events
        self._rank = rank
        self._boot = boot
        self._replica = replica

    def open(self, kind: str) -> str:
        """Count an incident and return its id. All ranks call this at the same point, and get the same id."""
        self.counts[kind] += 1
        return self._mac(f"{self._boot}/{self.counts.total()}".encode())[:8].hex()

    def report(self, kind: str, tenant: str | None = None, page: int | None = None) -> str:
        """Open and log an incident whose details are the same on every rank. Only rank 0 writes the line."""
        incident = self.open(kind)
        if self._rank == 0:
            self.log(incident, kind, tenant, page=page)
        return incident

    def log(
        self,
        incident: str,
        kind: str,
        tenant: str | None = None,
        page_owner: str | None = None,
        page: int | None = None,
        position: int | None = None,
    ) -> None:
        fields = {"tenant": tenant, "page_owner": page_owner, "page": page, "position": position}
        if not self.enforced:
            fields["on_violation"] = "log"
        self._events.write(
            "incident", id=incident, kind=kind, **fields, rank=self._rank, replica=self._replica
        )
