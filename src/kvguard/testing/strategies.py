"""Hypothesis strategies for a policy's tenants and what they send."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from hypothesis import strategies as st

from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings, Namespace, Policy

PUBLIC_PREFIX = tuple(range(100, 108))
"""Stands for the policy's public prefixes, whose real tokens only a model's tokenizer knows."""
POOL_TOKENS = 192
_MOST_RESERVED = 24
_HIGHEST_CAP = 48


class Identity(NamedTuple):
    """Who sends a request, as the HTTP process sees it."""

    tenant: str
    user: str
    cache_salt: str | None

    def namespace(self, policy: Policy) -> Namespace:
        return policy.namespace(self.tenant, self.user, self.cache_salt)

    def cache(self, policy: Policy) -> tuple[str, ...] | None:
        """Name this identity's cache without using kvguard's hashes, so that a test can check those.

        The result is equal for identities that may share a cache, and None if nothing may be cached.
        """
        tenant = policy.tenant(self.tenant)
        if tenant.settings.scope == "request":
            return None
        holder = ("tenant", tenant.name) if tenant.group is None else ("group", tenant.group)
        return (*holder, self.user if tenant.settings.scope == "user" else "", self.cache_salt or "")


def identities(policy: Policy) -> st.SearchStrategy[Identity]:
    names = [name for name, tenant in policy.tenants.items() if not tenant.suspended]
    if policy.unlisted_settings is not None:
        names += ["unlisted one", "unlisted two"]
    if not names:
        raise PolicyError(f"{policy.path}: there is no active tenant to test")
    return st.builds(
        Identity, st.sampled_from(names), st.sampled_from(["u", "v"]), st.sampled_from([None, None, "s"])
    )


def casts(policy: Policy) -> st.SearchStrategy[list[Identity]]:
    """Draw a cast: a few identities, so that the same ones meet often however many tenants there are."""
    return st.lists(identities(policy), min_size=2, max_size=4, unique=True)


def prompts() -> st.SearchStrategy[list[int]]:
    """Made of few pieces, so that they overlap. Some begin with all or part of the public prefix."""
    pieces = st.sampled_from([[1, 2, 3, 4], [1, 2, 5, 6, 7], [8] * 9, [2]])
    return st.builds(
        lambda public, rest: [*PUBLIC_PREFIX[:public], *(token for piece in rest for token in piece)],
        st.sampled_from([0, 0, 5, len(PUBLIC_PREFIX)]),
        st.lists(pieces, min_size=1, max_size=4),
    )


def histories() -> st.SearchStrategy[list[list[tuple[int, list[int]]]]]:
    """Draw rounds of requests that wait together.

    Each request is an index into the cast, to be taken modulo its size, and a prompt.
    """
    rounds = st.lists(st.tuples(st.integers(0, 3), prompts()), min_size=1, max_size=5)
    return st.lists(rounds, min_size=2, max_size=8)


def page_sizes() -> st.SearchStrategy[int]:
    return st.sampled_from([1, 4])


def scaled_shares(policy: Policy, cast: Sequence[Identity]) -> dict[str, CacheSettings]:
    """Return the cast's cache settings, cut down to fit a pool of POOL_TOKENS."""
    tenants = [policy.tenant(identity.tenant) for identity in cast]
    return {
        tenant.share: dataclasses.replace(
            tenant.settings,
            reserved_tokens=min(tenant.settings.reserved_tokens, _MOST_RESERVED),
            max_cached_tokens=(cap := tenant.settings.max_cached_tokens) and min(cap, _HIGHEST_CAP),
        )
        for tenant in tenants
    }
