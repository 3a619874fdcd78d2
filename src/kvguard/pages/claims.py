"""Which request holds each row, what it may touch, and which holders have failed."""

from kvguard.errors import UnguardedError
from kvguard.pages.byte_check import ByteCheck
from kvguard.pages.engine import Prefix, Request
from kvguard.pages.incidents import Incidents
from kvguard.pages.ledger import Claim, Ledger


class Claims:
    """Every rank makes the same calls in the same order, so serials and failures are the same on all."""

    def __init__(self, ledger: Ledger, incidents: Incidents, byte_check: ByteCheck | None) -> None:
        self.holders: dict[int, Request] = {}
        """The request in each row."""
        self.failing: set[Request] = set()
        """The holders that have an incident, and must end."""
        self.spared: set[Request] = set()
        """Those whose incident is only reported. They go on, uncached, and are freed by their tags."""
        self.stale: set[int] = set()
        """The nodes whose KV cannot be trusted. Whoever holds one fails."""
        self.unwritten: dict[int, Claim] = {}
        """The claims that the device does not have yet."""
        self._ledger = ledger
        self._incidents = incidents
        self._nodes: dict[Request, int | None] = {}
        self._byte_check = byte_check

    def admit(self, request: Request, row: int, prefix: Prefix) -> None:
        """Give a request a claim with a new serial.

        A retracted request is admitted again, so the pages of its earlier admission no longer pass as its
        own.
        """
        self.holders[row], request.row = request, row
        request.claim = Claim(request.namespace.owner, self._ledger.next_serial())
        self.adopt(request, prefix)
        if self._byte_check is not None:
            self._byte_check.expect(request, 0, prefix.length)
        if request.incident is not None:
            self.failing.add(request)
        elif prefix.node in self.stale:
            self.fail(request, "stale_entry")

    def adopt(self, request: Request, prefix: Prefix) -> None:
        """Update a request's claim to the prefix that it now holds in the tree."""
        owner, serial, *_ = claim_of(request)
        public_len = min(prefix.public_len, prefix.length)
        request.claim = Claim(owner, serial, public_len, prefix.length, prefix.seal)
        self.unwritten[request.row] = request.claim
        self._nodes[request] = prefix.node

    def drop(self, row: int) -> None:
        request = self.holders.pop(row)
        del self._nodes[request]
        self.failing.discard(request)
        if request in self.spared:  # if it was retracted, it starts afresh
            self.spared.remove(request)
            request.incident = None
        if self._byte_check is not None:
            self._byte_check.forget(request)

    def node_of(self, request: Request) -> int | None:
        return self._nodes[request]

    def write(self) -> None:
        self._ledger.write_claims(self.unwritten)
        self.unwritten.clear()

    def fail(self, request: Request, kind: str) -> None:
        """End a request with a new incident, unless it has one."""
        if request.incident is None:
            self.set_incident(request, self._incidents.report(kind, request.namespace.tenant))

    def fail_stale_holders(self) -> None:
        for request in self.holders.values():
            if self._nodes[request] in self.stale:
                self.fail(request, "stale_entry")

    def set_incident(self, request: Request, incident: str) -> None:
        if self._incidents.enforced:
            request.incident = incident
            if request in self._nodes:
                self.failing.add(request)
        elif request in self._nodes:
            request.incident = incident
            self.spared.add(request)


def claim_of(request: Request) -> Claim:
    if request.claim is None:
        raise UnguardedError("a request has pages that did not pass the gate")
    return request.claim
