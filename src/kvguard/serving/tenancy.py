"""One HTTP process's state: the policy in force, the requests that run under it, and what tenants store."""

import logging
import weakref
from collections.abc import Collection

from kvguard.events import EventLog
from kvguard.policy import Policy, key_digest
from kvguard.serving.engine import Schedulers
from kvguard.serving.fairness.limits import Limits
from kvguard.serving.identity.callers import look_up
from kvguard.serving.identity.context import Principal, RequestContext
from kvguard.serving.identity.handles import session_prefix
from kvguard.serving.identity.hook import IdentityHook, load_identity_hook
from kvguard.serving.identity.key_sets import check_key_file
from kvguard.serving.identity.tickets import Tickets
from kvguard.serving.peers import Peers
from kvguard.serving.refusals import Refusal, tenant_refused, unknown_key
from kvguard.serving.usage import Usage
from kvguard.serving.usage_log import UsageLog, check_usage_log
from kvguard.serving.warmup_keys import WarmupKeys

logger = logging.getLogger(__name__)


class Tenancy:
    """Each tokenizer worker has one, and so has an Engine. Call its methods on the event loop only."""

    def __init__(self, schedulers: Schedulers, policy: Policy) -> None:
        self.schedulers = schedulers
        self.policy = policy
        self.tickets = Tickets(policy)
        self.identity_hook = load_identity_hook(policy)
        check_key_file(policy)
        check_usage_log(policy)
        self._peers = Peers.join()
        self.warmup_keys = WarmupKeys(self._peers)
        self.limits = Limits(policy.keyring, self._peers)
        self.usage = Usage(EventLog(policy.event_log), self._peers, UsageLog(policy.usage_log))
        self.stored_responses: dict[str, dict[tuple[str, str], dict[str, object]]] = {}
        """By tenant identity, then by holder and name of the store, then by response id."""
        # Held weakly, since no one place sees every context end: a background response outlives the
        # HTTP request that began it.
        self._contexts: weakref.WeakSet[RequestContext] = weakref.WeakSet()
        self._storing: set[str] = set()
        self._warn_of_concessions()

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
        self.usage.log.move_to(policy.usage_log)
        self._warn_of_concessions()
        for context in list(self._contexts):
            try:
                self._recheck(context, old)
            except Refusal as refusal:
                self.end(context, refusal)

    def note_stored(self, identity: str) -> None:
        """Note that a tenant has opened a session or stored a response, for the receipt of a purge."""
        if identity not in self._storing:
            self._storing.add(identity)
            if self._peers is not None:
                self._peers.marker(_stored_marker(identity)).touch()

    def has_stored(self, identity: str) -> bool:
        """Whether it has done so on any worker, since it was last erased."""
        peers = self._peers
        return identity in self._storing if peers is None else peers.marker(_stored_marker(identity)).exists()

    def erase(self, identities: list[str]) -> None:
        """End these tenants' requests, and delete their sessions and stored responses, on every worker."""
        if not identities:
            return
        self._erase_here(set(identities))
        if self._peers is not None:
            for identity in identities:
                self._peers.marker(_stored_marker(identity)).unlink(missing_ok=True)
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
            self._storing.discard(identity)

    def _warn_of_concessions(self) -> None:
        for sentence in self.policy.concessions():
            logger.warning("kvguard: NOT FULLY ENFORCED: %s", sentence)
            self.usage.events.write("not_enforced", given_up=sentence)

    def _recheck(self, context: RequestContext, old: Policy) -> None:
        if context.tenant is None or (principal := context.principal) is None:
            return
        tenant = look_up(self.policy, principal).tenant
        if principal.source == "token" and not _trusts_as_before(self.policy, old):
            raise unknown_key()
        # The name may have passed to another tenant.
        if tenant is None or tenant.identity != context.tenant.identity:
            raise tenant_refused()
        # `now=0` asks whose key it was, whether or not it has expired since.
        if (key := context.key) is not None and self.policy.authenticate(key) != old.authenticate(key, now=0):
            raise unknown_key()
        context.tenant = tenant


def _trusts_as_before(new: Policy, old: Policy) -> bool:
    if new.jwt is None or old.jwt is None:
        return False
    return new.jwt.issuer == old.jwt.issuer and set(new.jwt.audience) >= set(old.jwt.audience)


def _stored_marker(identity: str) -> str:
    return f"stored-{key_digest(identity)}"
