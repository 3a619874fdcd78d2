"""How much of the device cache each tenant or group holds, and how much of that is safe from the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings

# A fair share is an equal part of the unreserved pool, but never less than this fraction of it. With
# thousands of small tenants an equal part is a few tokens: eviction would go by size alone, and the
# cache would fill with small entries that nobody uses any more.
MIN_FAIR_SHARE = 1 / 8

Plans = Mapping[tuple[str, str], CacheSettings]
"""As `Policy.plan_settings` returns them."""


@dataclass(eq=False, slots=True)
class Share:
    """Counts are tokens on the device, in whole pages."""

    name: str
    plan: str | None = None
    """The plan that its last request came with."""
    reserved: int = 0
    cap: int | None = None
    idle_ttl: float | None = None
    cached: int = 0
    locked: int = 0
    """The part of `cached` that requests hold. Kept only where there is a reservation."""
    nodes: set[Any] = field(default_factory=set)
    """Its tree nodes, on every tier."""
    oldest_use: float = 0
    """No node was last used before this, on the tree's own clock."""

    @property
    def excess(self) -> int:
        return self.cached - self.reserved

    @property
    def held_back(self) -> int:
        """Tokens that no request holds, and that may not be evicted for anyone else either."""
        return max(0, min(self.cached, self.reserved) - self.locked)


class Shares:
    """All shares' counts. No operation on a request's path gets slower as the number of shares grows."""

    def __init__(self, pool_tokens: int, page_size: int) -> None:
        self.pool_tokens = pool_tokens
        self.room = pool_tokens
        """What is left for running requests when every reservation and pin is in use."""
        self.resident: dict[str, Share] = {}
        self.held_back = 0
        self.longest_ttl = 0.0
        self._page_size = page_size
        self._listed: Mapping[str, CacheSettings] = {}
        self._unlisted: CacheSettings | None = None
        self._plans: Plans = {}
        self._large: set[Share] = set()
        self._large_from = pool_tokens * MIN_FAIR_SHARE

    def room_beside(self, listed: Mapping[str, CacheSettings], pinned_tokens: int) -> int:
        """Return what these reservations and pins leave for requests, or raise PolicyError if too little."""
        reserved = sum(self._round_up(one.reserved_tokens) for one in listed.values() if one.reserved_tokens)
        room = self.pool_tokens - reserved - pinned_tokens
        if room < 4 * self._page_size:
            raise PolicyError(
                f"reserved_tokens add up to {reserved} and public prefixes to {pinned_tokens}, which leaves "
                f"no room for requests in a KV pool of {self.pool_tokens} tokens"
            )
        return room

    def configure(
        self,
        listed: Mapping[str, CacheSettings],
        unlisted: CacheSettings | None,
        pinned_tokens: int,
        plans: Plans | None = None,
    ) -> list[str]:
        """Take a policy's settings, or raise and keep the old ones. Call `recount` afterwards.

        Returns the resident shares that have left the policy, and are to be erased.
        """
        self.room, was_listed = self.room_beside(listed, pinned_tokens), self._listed
        self._listed, self._unlisted, self._plans = listed, unlisted, plans or {}
        self._large_from = self.room * MIN_FAIR_SHARE
        for share in self.resident.values():
            # A plan may be missing only because the file was half written, so its tenants keep what they had.
            if share.plan is None or ("", share.plan) in self._plans:
                self._apply_settings(share)
        ttls = (one.idle_ttl for one in (*listed.values(), *self._plans.values(), unlisted) if one)
        self.longest_ttl = max(
            filter(None, [*ttls, *(s.idle_ttl for s in self.resident.values())]), default=0
        )
        return [n for n in self.resident if n not in listed and (n in was_listed or self.settings(n) is None)]

    def settings(self, name: str, plan: str | None = None) -> CacheSettings | None:
        """Return a share's settings, or None if the policy no longer has it, as after a raised epoch."""
        own = self._listed.get(name) or (self._unlisted if name.startswith("unlisted/") else None)
        if own is None or plan is None:
            return own
        return self._plans.get((name, plan)) or self._plans.get(("", plan)) or own

    def open(self, name: str, plan: str | None = None) -> Share:
        share = self.resident.get(name)
        if share is None:
            share = self.resident[name] = Share(name, plan)
            self._apply_settings(share)
        return share

    def follow_plan(self, name: str, plan: str | None) -> None:
        """Give a share the cap and the time to live of the plan that its latest request came with."""
        if (share := self.resident.get(name)) is not None and share.plan != plan:
            share.plan = plan
            self._apply_settings(share)

    def count(self, share: Share, cached: int, locked: int = 0) -> None:
        """Add to a share's cached and locked tokens."""
        if share.reserved:
            self.held_back -= share.held_back
            share.cached += cached
            share.locked += locked
            self.held_back += share.held_back
        else:
            share.cached += cached
        if share.cached - share.reserved > self._large_from:
            self._large.add(share)
        else:
            self._large.discard(share)

    def recount(self, locked: Mapping[Share, int]) -> None:
        """Compute the totals from scratch, given each share's locked tokens."""
        for share in self.resident.values():
            share.locked = locked.get(share, 0)
        self.held_back = sum(share.held_back for share in self.resident.values())
        self._large = {share for share in self.resident.values() if share.excess > self._large_from}

    def over_fair_share(self) -> list[Share]:
        """Return the shares that are over their fair share, the furthest first, in one order on all ranks."""
        if not self._large:
            return []
        equal_part = self.room / len(self.resident)
        over = [share for share in self._large if share.excess > equal_part]
        return sorted(over, key=lambda share: (-share.excess, share.name))

    def clear(self) -> None:
        self.resident.clear()
        self.recount({})

    def _apply_settings(self, share: Share) -> None:
        """A reservation does not depend on the plan, so a change of plan leaves the totals right."""
        settings = self.settings(share.name, share.plan) or CacheSettings()
        cap = settings.max_cached_tokens
        share.reserved = self._round_up((self.settings(share.name) or settings).reserved_tokens)
        share.cap = None if cap is None else cap - cap % self._page_size
        share.idle_ttl = settings.idle_ttl

    def _round_up(self, tokens: int) -> int:
        return tokens + -tokens % self._page_size
