"""One tokenizer manager's part of kvguard: the policy in force, and the visits that it admitted."""

import os
import weakref
from collections.abc import Callable, Collection
from typing import Any

from sglang.srt.managers.io_struct import CloseSessionReqInput

from kvguard.errors import IdentityError, UnguardedError
from kvguard.events import EventLog
from kvguard.policy import Policy
from kvguard.policy.keyring import utf8
from kvguard.sglang.http.callers import load_identity_hook
from kvguard.sglang.http.identity import Named, Visit, acting_for
from kvguard.sglang.http.limits import Limits
from kvguard.sglang.http.peers import Peers
from kvguard.sglang.http.refusals import Refusal, tenant_refused, unknown_key
from kvguard.sglang.http.tickets import Tickets
from kvguard.sglang.http.usage import Usage

ALL_SESSIONS = "*"
"""Ends a session id that stands for all of a tenant's sessions. Clients' ids reach the scheduler as hex."""


def load_policy() -> Policy:
    if not (path := os.environ.get("KVGUARD_POLICY")):
        raise UnguardedError("KVGUARD_POLICY does not name a policy file")
    return Policy.load(path)


class Front:
    """Everything here runs on the tokenizer manager's event loop."""

    def __init__(self, manager: Any, policy: Policy) -> None:
        self.manager = manager
        self.policy = policy
        self.tickets = Tickets(policy)
        self.identity_hook = load_identity_hook(policy)
        self.peers = Peers.join()
        self.limits = Limits(policy.keyring, self.peers)
        self.usage = Usage(EventLog(policy.event_log), self.peers)
        self.shelves: dict[str, dict[tuple[str, str], dict[str, Any]]] = {}
        """Stored responses, by tenant identity."""
        # Weak, since a background response outlives the HTTP request that began it.
        self._visits: weakref.WeakSet[Visit] = weakref.WeakSet()

    def admit(self, named: Named, key: str | None = None) -> Visit:
        """Raise Refusal unless the policy lets this tenant and user in."""
        self.follow_purges()
        visit = Visit(user=named.user, key=key)
        try:
            self._look_up(visit, named.tenant)
        except Refusal as refusal:
            refusal.tenant = visit.tenant
            raise
        self._visits.add(visit)
        return visit

    def adopt(self, policy: Policy, identity_hook: Callable[..., object] | None, events: EventLog) -> None:
        """Put a policy in force, and end the visits that it would not have admitted. Erases nothing."""
        old, self.policy, self.identity_hook = self.policy, policy, identity_hook
        self.tickets, self.usage.events = Tickets(policy), events
        for visit in list(self._visits):
            try:
                self._recheck(visit, old)
            except Refusal as refusal:
                self.end(visit, refusal)

    def end(self, visit: Visit, refusal: Refusal) -> None:
        """The client hears at once, whenever the scheduler gets round to the abort."""
        if visit.refusal is not None:
            return
        # Its traceback would keep every frame of the request alive.
        visit.refusal = Refusal(refusal.reason, str(refusal), refusal.status_code)
        for rid in visit.rids:
            if (state := self.manager.rid_to_state.get(rid)) is not None and state.dispatched:
                _abort_request(self.manager, rid)
        if visit.hang_up is not None:
            visit.hang_up()

    def erase(self, identities: list[str]) -> None:
        """End these tenants' requests, and delete their sessions and stored responses, on every worker."""
        if not identities:
            return
        self._erase_here(set(identities))
        if self.peers is not None:
            self.peers.announce_purge(identities)
        for identity in identities:
            everything = CloseSessionReqInput(session_id=self.session_prefix(identity) + ALL_SESSIONS)
            self.manager._dispatch_to_scheduler(everything)

    def follow_purges(self) -> None:
        if self.peers is not None and (identities := self.peers.purged()):
            self._erase_here(identities)

    def session_prefix(self, identity: str) -> str:
        return self.policy.keyring.mac("sessions", utf8(identity))[:16].hex()

    def _erase_here(self, identities: Collection[str]) -> None:
        for visit in list(self._visits):
            if visit.tenant is not None and visit.tenant.identity in identities:
                visit.purged = True
                self.end(visit, Refusal("purged", "the operator purged this tenant while the request ran"))
        for identity in identities:
            self.shelves.pop(identity, None)

    def _look_up(self, visit: Visit, name: str) -> None:
        try:
            tenant = self.policy.tenant(name)
        except IdentityError:
            raise tenant_refused() from None
        visit.tenant = tenant
        if tenant.suspended:
            raise tenant_refused()
        try:
            visit.holder = self.policy.handle_holder(name, visit.user)
        except IdentityError as error:
            raise Refusal("bad_identity", str(error)) from None

    def _recheck(self, visit: Visit, old: Policy) -> None:
        if visit.tenant is None:
            return
        identity = visit.tenant.identity
        probe = Visit(user=visit.user)
        self._look_up(probe, visit.tenant.name)
        if probe.tenant is None or probe.tenant.identity != identity:
            raise tenant_refused()
        if visit.key is not None and self.policy.authenticate(visit.key) != old.authenticate(
            visit.key, now=0
        ):
            raise unknown_key()
        visit.tenant = probe.tenant


def _abort_request(manager: Any, rid: str) -> None:
    with acting_for(None):
        manager.abort_request(rid)
