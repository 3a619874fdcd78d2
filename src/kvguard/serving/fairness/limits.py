"""`max_running_requests`, counted over all tokenizer workers."""

from collections import Counter
from dataclasses import dataclass, field

from kvguard.policy import Keyring, Tenant
from kvguard.policy.keyring import utf8
from kvguard.serving.peers import Peers
from kvguard.serving.refusals import Refusal

# In the workers' lock file, each tenant has a range of bytes with one for each running sequence, and each
# request id has a byte above all ranges. The offsets are keyed hashes, so no tenant can aim at another's.
_SLOT_BITS = 20
_RID_OFFSETS = 1 << 62


@dataclass(slots=True)
class Lease:
    """The places that one call of the model holds under its tenant's limit."""

    identity: str
    count: int
    locks: list[int] = field(default_factory=list)


class Limits:
    def __init__(self, keyring: Keyring, peers: Peers | None) -> None:
        self._keyring = keyring
        self._peers = peers
        self._running: Counter[str] = Counter()

    def check(self, tenant: Tenant, count: int = 1) -> None:
        """Raise if this worker alone leaves no room for `count` more sequences."""
        limit = tenant.max_running_requests
        if limit is None:
            return
        if count > limit:
            raise Refusal(
                "bad_request", f"this request has {count} sequences; at most {limit} may run at once"
            )
        if self._running[tenant.identity] + count > limit:
            raise _too_many(limit)

    def take(self, tenant: Tenant, count: int, rids: list[str]) -> Lease:
        """Take `count` places, or raise Refusal.

        The request ids are locked too. SGLang refuses an id that is in use within one worker, but does not
        notice one that is in use in another.
        """
        self.check(tenant, count)
        lease = Lease(tenant.identity, count)
        self._running[tenant.identity] += count
        if self._peers is not None:
            try:
                self._lock_slots(self._peers, tenant, lease)
                self._lock_rids(self._peers, rids, lease)
            except BaseException:
                self.give_back(lease)
                raise
        return lease

    def give_back(self, lease: Lease) -> None:
        self._running[lease.identity] -= lease.count
        if not self._running[lease.identity]:
            del self._running[lease.identity]
        if self._peers is not None:
            for offset in lease.locks:
                self._peers.unlock(offset)

    def _lock_slots(self, peers: Peers, tenant: Tenant, lease: Lease) -> None:
        limit = tenant.max_running_requests
        if limit is None:
            return
        first = int.from_bytes(self._keyring.mac("slots", utf8(tenant.identity))[:5]) << _SLOT_BITS
        for offset in range(first, first + min(limit, 1 << _SLOT_BITS)):
            if len(lease.locks) == lease.count:
                break
            if peers.lock(offset):
                lease.locks.append(offset)
        if len(lease.locks) < lease.count:
            raise _too_many(limit)

    def _lock_rids(self, peers: Peers, rids: list[str], lease: Lease) -> None:
        for rid in rids:
            offset = _RID_OFFSETS + int(rid[:15], 16)
            if not peers.lock(offset):
                raise ValueError(f"Duplicate request ID detected: {rid}")
            lease.locks.append(offset)


def _too_many(limit: int) -> Refusal:
    return Refusal("too_many_requests", f"this tenant may run at most {limit} requests at once")
