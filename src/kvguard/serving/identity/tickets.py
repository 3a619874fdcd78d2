"""From a tenant and a user to a namespace (G2): its salt, and the ticket that takes it to the scheduler."""

import functools

from kvguard.errors import IdentityError
from kvguard.policy import Namespace, Policy, Tenant
from kvguard.serving.refusals import Refusal

REMEMBERED = 4096


class Tickets:
    """For one version of the policy. It remembers the latest tickets, since each costs three HMACs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # Not bound methods: in a cycle, a replaced policy would wait for the collector, which it would slow.
        self._derive = functools.partial(_derive, policy)
        self._remembered = functools.lru_cache(REMEMBERED)(self._derive)

    def issue(self, tenant: Tenant | None, user: str | None, client_salt: str | None) -> tuple[str, str]:
        """Return the salt and the ticket. Without a tenant, they are for the server's own checks."""
        if tenant is None:
            return _pair(self._policy, self._policy.keyring.system_namespace())
        # Under request scope each namespace is new, so none may be remembered.
        derive = self._derive if tenant.settings.scope == "request" else self._remembered
        return derive(tenant.name, user, client_salt, tenant.plan)


def _derive(
    policy: Policy, tenant: str, user: str | None, client_salt: str | None, plan: str | None
) -> tuple[str, str]:
    try:
        return _pair(policy, policy.namespace(tenant, user, client_salt, plan))
    except IdentityError as error:
        raise Refusal("bad_identity", str(error)) from None


def _pair(policy: Policy, namespace: Namespace) -> tuple[str, str]:
    return namespace.salt, policy.keyring.issue_ticket(namespace)
