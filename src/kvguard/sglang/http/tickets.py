"""A request's salt and ticket. The latest are remembered: deriving them is most of what admission costs."""

import functools

from kvguard.errors import IdentityError
from kvguard.policy import Namespace, Policy, Tenant
from kvguard.sglang.http.refusals import Refusal

REMEMBERED = 4096


class Tickets:
    """For one version of the policy."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._remembered = functools.lru_cache(REMEMBERED)(self._derive)

    def issue(self, tenant: Tenant | None, user: str | None, client_salt: str | None) -> tuple[str, str]:
        """Return the salt and the ticket. Without a tenant, they are for SGLang's own checks."""
        if tenant is None:
            return self._pair(self._policy.keyring.system_namespace())
        # Under request scope each namespace is new.
        derive = self._derive if tenant.settings.scope == "request" else self._remembered
        return derive(tenant.name, user, client_salt)

    def _derive(self, tenant: str, user: str | None, client_salt: str | None) -> tuple[str, str]:
        try:
            return self._pair(self._policy.namespace(tenant, user, client_salt))
        except IdentityError as error:
            raise Refusal("bad_identity", str(error)) from None

    def _pair(self, namespace: Namespace) -> tuple[str, str]:
        return namespace.salt, self._policy.keyring.issue_ticket(namespace)
