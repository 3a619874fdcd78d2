"""A namespace: the set of requests that may share cached KV."""

from dataclasses import dataclass, field
from typing import Literal

Scope = Literal["tenant", "user", "request"]

RESERVED_PREFIX = "kvguard/"
SYSTEM = RESERVED_PREFIX + "system"
PUBLIC = RESERVED_PREFIX + "public"

FREE_OWNER = 0
PUBLIC_OWNER = 1


@dataclass(frozen=True, slots=True)
class Namespace:
    """`salt` keys the radix cache and `owner` tags pages. Both are secret; the other fields are not.

    `share` names the cache budget and the unit of erasure, which the members of a group have in common.
    """

    tenant: str
    share: str
    scope: Scope
    salt: str = field(repr=False)
    owner: int = field(repr=False)
    plan: str | None = None
    """The plan that the request came with. It sets limits, and is no part of the salt."""
