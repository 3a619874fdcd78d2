"""One HTTP process's state: the policy in force, the requests that run under it, and what tenants store."""

import weakref
from collections.abc import Collection

from kvguard.events import EventLog
from kvguard.policy import Policy
from kvguard.serving.engine import Schedulers
from kvguard.serving.fairness.limits import Limits
from kvguard.serving.identity.callers import look_up
from kvguard.serving.identity.context import Principal, RequestContext
from kvguard.serving.identity.handles import session_prefix
from kvguard.serving.identity.hook import IdentityHook, load_identity_hook
from kvguard.serving.identity.tickets import Tickets
from kvguard.serving.peers import Peers
from kvguard.serving.refusals import Refusal, tenant_refused, unknown_key
from kvguard.serving.usage import Usage
from kvguard.serving.warmup_keys import WarmupKeys


class Tenancy:
    """Each tokenizer worker has one, and so has an Engine. Call its methods on the event loop only."""

    def __init__(self, schedulers: Schedulers, policy: Policy) -> None:
        self.schedulers = schedulers
        self.policy = policy
        self.tickets = Tickets(policy)
        self.identity_hook = load_identity_hook(policy)
        self._peers = Peers.join()
        self.warmup_keys = WarmupKeys(self._peers)
        self.limits = Limits(policy.keyring, self._peers)
        self.usage = Usage(EventLog(policy.event_log), self._peers)
        self.stored_responses: dict[str, dict[tuple[str, str], dict[str, object]]] = {}
        """By tenant identity, then by holder and name of the store, then by response id."""
        # Held weakly, since no one place sees every context end: a background response outlives the
        # HTTP request that began it.
        self._contexts: weakref.WeakSet[RequestContext] = weakref.WeakSet()

    def open(self, principal: Principal) -> RequestContext:
        """Make a context that a reload or a purge can end. Raises Refusal."""
        self.follow_purges()
        context = look_up(self.policy, principal)
        self._contexts.add(context)
        return context

    def end(self, context: RequestContext, refusal: Refusal) -> None:
        """Refuse a request that is under way. The client is told at once, before the scheduler aborts it."""
        if context.refusal is not None:
            return
        context.refusal = refusal.copy()
        for rid in context.rids:
            self.schedulers.abort(rid)
        if context.send_refusal is not None:
            context.send_refusal()

    def adopt(self, policy: Policy, identity_hook: IdentityHook | None) -> None:
        """Put a policy in force, and end the requests that it would have refused. Erases nothing."""
        old, self.policy, self.identity_hook = self.policy, policy, identity_hook
        self.tickets = Tickets(policy)
        for context in list(self._contexts):
            try:
                self._recheck(context, old)
            except Refusal as refusal:
                self.end(context, refusal)

    def erase(self, identities: list[str]) -> None:
        """End these tenants' requests, and delete their sessions and stored responses, on every worker."""
        if not identities:
            return
        self._erase_here(set(identities))
        if self._peers is not None:
            self._peers.announce_purge(identities)
        for identity in identities:
            self.schedulers.erase_sessions(session_prefix(self.policy.keyring, identity))

    def follow_purges(self) -> None:
        """Carry out here the purges that other workers have announced."""
        if self._peers is not None and (identities := self._peers.purged()):
            self._erase_here(identities)

    def _erase_here(self, identities: Collection[str]) -> None:
        for context in list(self._contexts):
            if context.tenant is not None and context.tenant.identity in identities:
                context.purged = True
                self.end(context, Refusal("purged", "the operator purged this tenant while the request ran"))
        for identity in identities:
            self.stored_responses.pop(identity, None)

    def _recheck(self, context: RequestContext, old: Policy) -> None:
        if context.tenant is None:
            return
        tenant = look_up(self.policy, Principal(context.tenant.name, context.user)).tenant
        # The name may have passed to another tenant.
        if tenant is None or tenant.identity != context.tenant.identity:
            raise tenant_refused()
        # `now=0` asks whose key it was, whether or not it has expired since.
        if (key := context.key) is not None and self.policy.authenticate(key) != old.authenticate(key, now=0):
            raise unknown_key()
        context.tenant = tenant
