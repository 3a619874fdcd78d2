"""Tenants and shares that have been removed from the policy.

Their data is kept for a grace period, in case the file was only half written. A newcomer who is given one of
their ids during that time must not find it.
"""

import copy
import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvguard.policy.policy import Policy
from kvguard.policy.tenants import CacheSettings, Place, Tenant, split_share

GRACE_SECONDS = 600.0
_ERASED_AT_ONCE = 500


@dataclass(frozen=True, slots=True)
class FormerTenant:
    tenant: Tenant
    written: Mapping[str, Any]
    digests: frozenset[str]
    left_at: float


@dataclass(frozen=True, slots=True)
class FormerShare:
    settings: CacheSettings
    group: str | None
    written: Mapping[str, Any]
    members: tuple[Tenant, ...]
    left_at: float


class Departures:
    """The mappings are replaced and never changed, so another thread may read them."""

    def __init__(self) -> None:
        self.tenants: Mapping[str, FormerTenant] = {}
        """By identity."""
        self.shares: Mapping[str, FormerShare] = {}
        self.tables: Mapping[Place, tuple[Mapping[str, Any], float]] = {}
        """What the plans, [gateway] and [jwt] spelt out when they left, and when that was."""
        self._unlisted: tuple[CacheSettings, float] | None = None
        self._postponed_at = -GRACE_SECONDS

    def follow(self, old: Policy, new: Policy, whole: Policy) -> None:
        """Record who left between `old` and `new`, and forget who came back.

        `whole` is the last file that was accepted in full. It still has what tightening took from `old`.
        """
        now, present = time.monotonic(), {tenant.identity for tenant in new.tenants.values() if tenant.listed}
        gone = [tenant for tenant in old.tenants.values() if tenant.listed and tenant.identity not in present]
        places = [("gateway",), ("jwt",), *(("plans", name) for name in whole.roster.plans)]
        tables = {**self.tables, **{p: (old.roster.written[p], now) for p in places if old.roster.written[p]}}
        self.tables = {place: was for place, was in tables.items() if not _has_table(new, place)}
        digests = digests_by_tenant(whole, {tenant.name for tenant in gone})
        self.tenants = {
            identity: one for identity, one in self.tenants.items() if identity not in present
        } | {
            tenant.identity: FormerTenant(
                tenant, old.roster.written["tenants", tenant.name], frozenset(digests[tenant.name]), now
            )
            for tenant in gone
        }
        groups = {share: name for name, share in old.groups.items()}
        shares = dict(self.shares)
        for share in [share for share in old.roster.shares if share not in new.roster.shares]:
            group, settings = groups.get(share), old.roster.shares[share]
            shares[share] = FormerShare(
                # Its reservation is free for others at once.
                dataclasses.replace(settings, reserved_tokens=0) if settings.reserved_tokens else settings,
                group,
                {} if group is None else old.roster.written["groups", group],
                tuple(whole.tenants[name] for name in whole.members(share)),
                now,
            )
        successors = _by_owner(new.shares, shares)
        self.shares = {
            share: former
            for share, former in shares.items()
            if not _is_succeeded(share, successors.get(split_share(share)[::2]), new)
        }
        if new.unlisted_settings is not None:
            self._unlisted = None
        elif old.unlisted_settings is not None:
            self._unlisted = old.unlisted_settings, now

    def reused_by(self, policy: Policy) -> tuple[list[str], set[str]]:
        """The identities and shares that `policy` gives to newcomers, who must find them empty."""
        if not self.tenants and not self.shares:
            return [], set()
        back = {name: t.identity for name, t in policy.tenants.items() if t.identity in self.tenants}
        digests = digests_by_tenant(policy, back)
        newcomers = {
            identity
            for name, identity in back.items()
            if not is_same(self.tenants[identity].digests, digests[name])
        }
        # Tightening drops a tenant but keeps its share, so that share is not in `self.shares`.
        formerly = [self.tenants[identity].tenant for identity in newcomers]
        shares = {tenant.share for tenant in formerly if tenant.group is None}
        for share, left in self.shares.items():
            members = {policy.tenants[name].identity for name in policy.roster.members.get(share, ())}
            if members and (members - newcomers).isdisjoint(tenant.identity for tenant in left.members):
                shares.add(share)
        return sorted(newcomers), shares

    def returning_to(self, policy: Policy) -> list[str]:
        """The removed shares that `policy` brings back, at any epoch, with one of their former members."""
        if not self.shares:
            return []
        newcomers, successors = set(self.reused_by(policy)[0]), _by_owner(policy.shares, self.shares)
        returning = []
        for share, former in self.shares.items():
            names = policy.roster.members.get(successors.get(split_share(share)[::2], share), ())
            members = {policy.tenants[name].identity for name in names} - newcomers
            if any(tenant.identity in members for tenant in former.members):
                returning.append(share)
        return returning

    def kept_for(self, kind: str, name: str) -> tuple[list[str], list[Tenant]]:
        """The shares and former tenants that a purge of this "tenant" or "group" must also erase."""

        def is_meant(tenant: Tenant) -> bool:
            return name == (tenant.name if kind == "tenant" else tenant.group)

        tenants = [former.tenant for former in self.tenants.values() if is_meant(former.tenant)]
        shares = [
            share
            for share, former in self.shares.items()
            if (kind, name) == ("group", former.group) or any(map(is_meant, former.members))
        ]
        return [*(tenant.share for tenant in tenants), *shares], tenants

    def postpone(self) -> None:
        """Starts every grace period again."""
        self._postponed_at = time.monotonic()

    def expire(self) -> tuple[list[str], bool]:
        """Forgets those whose time is up. Returns their identities, and whether a share went too."""
        limit = time.monotonic() - GRACE_SECONDS
        if self._postponed_at > limit:
            return [], False
        # Both mappings are in the order of leaving, so only their starts can be due.
        due = itertools.takewhile(lambda identity: self.tenants[identity].left_at <= limit, self.tenants)
        if identities := list(itertools.islice(due, _ERASED_AT_ONCE)):
            self.tenants = dict(itertools.islice(self.tenants.items(), len(identities), None))
        caches = any(former.left_at <= limit for former in itertools.islice(self.shares.values(), 1))
        if caches:
            self.shares = {share: former for share, former in self.shares.items() if former.left_at > limit}
        self.tables = {place: was for place, was in self.tables.items() if was[1] > limit}
        if self._unlisted is not None and self._unlisted[1] <= limit:
            self._unlisted, caches = None, True
        return identities, caches

    def for_schedulers(
        self, policy: Policy, reserving_as: Policy | None = None, without: Collection[str] = ()
    ) -> Policy:
        """`policy` with the departed caches still listed, since a scheduler erases any that is not.

        With `reserving_as`, it has that policy's reservations, and no other change.
        The shares in `without` are left out, and so are erased.
        """
        roster = copy.copy(policy.roster)
        shares = {share: former.settings for share, former in self.shares.items()}
        shares.update(roster.shares)
        if reserving_as is not None:
            wanted = reserving_as.shares
            for share in shares.keys() | wanted.keys():
                reserved = wanted[share].reserved_tokens if share in wanted else 0
                settings = shares.get(share) or wanted[share]
                shares[share] = dataclasses.replace(settings, reserved_tokens=reserved)
        for share in without:
            shares.pop(share, None)
        roster.shares = shares
        if self._unlisted is not None:
            roster.unlisted_settings = self._unlisted[0]
        return dataclasses.replace(policy, roster=roster)


def _has_table(policy: Policy, place: Place) -> bool:
    if place[0] == "plans":
        return place in policy.roster.written
    return bool(policy.roster.written[place] or (place == ("gateway",) and policy.gateway.keys))


def _by_owner(shares: Collection[str], former: Collection[str]) -> dict[tuple[str, str], str]:
    """The `shares` that may succeed a `former` one, by kind and id, which a raised epoch leaves the same."""
    if not (ends := {share.rpartition("/")[2] for share in former}):
        return {}
    return {split_share(share)[::2]: share for share in shares if share.rpartition("/")[2] in ends}


def _is_succeeded(share: str, successor: str | None, policy: Policy) -> bool:
    """Whether a removed share's grace is over, because its epoch was raised or its successor is in use."""
    if successor is None:
        return False
    return split_share(successor)[1] > split_share(share)[1] or bool(policy.members(successor))


def digests_by_tenant(policy: Policy, names: Collection[str]) -> Mapping[str | None, set[str]]:
    """For these tenants only. Empty for one without keys."""
    digests: dict[str | None, set[str]] = defaultdict(set)
    for digest, (caller, _) in policy.keys.items() if names else ():
        if caller.tenant in names:
            digests[caller.tenant].add(digest)
    return digests


def is_same(former: frozenset[str], present: set[str]) -> bool:
    """A tenant is the same if it has one of its former keys, or, like a gateway's, had and has none."""
    return not former.isdisjoint(present) if former else not present
