"""Takes from a refused file what tightens the policy in force, and nothing else.

A mistake elsewhere in the file must not delay a revocation, a suspension or a lower limit.
Nothing here changes a share or an identity, so restoring the file brings everything back.
"""

import copy
import dataclasses
import functools
import math
from collections import defaultdict
from typing import Any, TypeVar

from kvguard.errors import IdentityError
from kvguard.policy.cuts import is_plainly_cut
from kvguard.policy.keys import Caller, key_path
from kvguard.policy.policy import Policy
from kvguard.policy.reading import collector_paused, decode_loosely
from kvguard.policy.salvage import Remains
from kvguard.policy.schema import JwtTable, PlanTable, Table
from kvguard.policy.strictness import BUILT_IN, JWT_BUILT_IN, STRICTER
from kvguard.policy.tenants import Place, Roster, Tenant

_DEFAULTS, _GATEWAY, _JWT, _LIMITS, _GUARD = ("defaults",), ("gateway",), ("jwt",), ("limits",), ("guard",)
_ALLOWANCES = ("max_running_requests", "max_running_tokens", "max_sessions", "lora_adapters")
_ROSTER_PARTS = ("tenants", "stranger", "plans", "narrowed", "unlisted_settings")

T = TypeVar("T", bound=Table)


def tighten(policy: Policy, content: bytes) -> Policy:
    """Returns `policy` itself if `content` tightens nothing, or is not recognisably a version of it."""
    if is_plainly_cut(content, policy):
        return policy
    with collector_paused():
        tightening = _Tightening(policy, decode_loosely(content))
        return tightening.apply() if tightening.is_related() else policy


class _Tightening:
    def __init__(self, policy: Policy, text: str) -> None:
        self._policy, self._remains = policy, Remains(text)
        self._written = dict(policy.roster.written)
        last_line = text.rstrip().rpartition("\n")[2]
        self._cut = self._remains.ends_broken and f"\n{last_line}" in decode_loosely(policy.content)
        """Whether the file breaks off inside a line of the file in force, and so may be half written."""
        self._listed: dict[str, dict[Place, float]] = defaultdict(dict)
        for place, keys in self._remains.keys.items():
            for key in keys:
                expires = math.inf if key.expires is None else key.expires
                self._listed[key.digest][place] = min(expires, self._listed[key.digest].get(place, math.inf))
        self._digests: dict[str | None, list[str]] = defaultdict(list)
        for digest, (caller, _) in policy.keys.items():
            self._digests[caller.tenant].append(digest)
        self._places = self._find_tenants()

    def is_related(self) -> bool:
        remains = self._remains
        return bool(
            not remains.digests.isdisjoint(self._policy.keys)
            or any(place in self._written for place in remains.tables)
            or remains.keys
        )

    def apply(self) -> Policy:
        policy, before = self._policy, self._policy.roster
        keys = {
            digest: (caller, min(expires, until))
            for digest, (caller, expires) in policy.keys.items()
            if (until := self._key_lasts(digest, caller)) is not None
        }
        gateway, jwt = self._narrow_table(_GATEWAY, policy.gateway), self._jwt()
        admits_unlisted = gateway.unlisted_tenants != "refuse" or jwt is not None
        roster = self._roster({caller.tenant for caller, _ in keys.values()}, admits_unlisted)
        holders = {None, *roster.tenants}
        changes: dict[str, Any] = {
            "_keys": {digest: key for digest, key in keys.items() if key[0].tenant in holders},
            "gateway": gateway,
            "jwt": jwt,
            "limits": self._narrow_table(_LIMITS, policy.limits),
            "guard": self._narrow_table(_GUARD, policy.guard),
            "identity_hook": None if None in self._asked(_GATEWAY, "identity_hook") else policy.identity_hook,
            "anonymous_tenant": policy.anonymous_tenant if self._keeps_anonymous() else None,
        }
        if all(_same(getattr(policy, name), value) for name, value in changes.items()) and all(
            getattr(roster, part) == getattr(before, part) for part in _ROSTER_PARTS
        ):
            return policy
        return dataclasses.replace(policy, roster=roster, is_tightened=True, **changes)

    def _narrow_table(self, place: Place, table: T) -> T:
        narrowed = {name: self._strictest(place, name, value) for name, value in table if name in STRICTER}
        return table.model_copy(update=narrowed)

    def _keeps_anonymous(self) -> bool:
        remains = self._remains
        if remains.anonymous_tenants:
            return self._policy.anonymous_tenant in remains.anonymous_tenants
        return remains.doubts("anonymous_tenant") or (self._cut and not remains.tables)

    def _jwt(self) -> JwtTable | None:
        """Accept only the tokens that the file would too. A change of keys or of claims waits."""
        jwt, remains = self._policy.jwt, self._remains
        if jwt is None:
            return None
        if (table := remains.tables.get(_JWT)) is None:
            return jwt if self._cut or remains.doubts("issuer") else None
        audience = [one for one in jwt.audience if all(one in some for some in table.get("audience", ()))]
        allowed = self._asked(_JWT, "algorithms")
        algorithms = [one for one in jwt.algorithms if all(one in some for some in allowed)]
        if not audience or not algorithms or jwt.issuer not in table.get("issuer", [jwt.issuer]):
            return None
        return self._narrow_table(_JWT, jwt).model_copy(
            update={"audience": audience, "algorithms": algorithms}
        )

    def _find_tenants(self) -> dict[str, Place]:
        """Each tenant's table in the file, if it has one: under its id, or else under its name."""
        tables = self._remains.tables
        by_id = {
            _identity(place[1], table): place for place, table in tables.items() if place[0] == "tenants"
        }
        places = {}
        for name, tenant in self._policy.tenants.items():
            place = by_id.get(tenant.identity, ("tenants", name))
            replaced = (
                tenant.identity not in by_id
                and "id" in tables.get(place, ())
                and self._digests[name]
                and self._remains.digests.isdisjoint(self._digests[name])
            )
            if place in tables and not replaced:
                places[name] = place
        return places

    def _key_lasts(self, digest: str, caller: Caller) -> float | None:
        """Until when the file lets a key work. None if it has revoked it, or given it to someone else."""
        remains, place = self._remains, key_path(caller)
        if caller.tenant in self._places:
            place = (*self._places[caller.tenant], "keys")
        if listed := self._listed.get(digest):
            return listed.get(place)
        if place in remains.keys and place not in remains.damaged_lists:
            return None
        return math.inf if digest in remains.digests or self._cut else None

    def _roster(self, with_keys: set[str | None], admits_unlisted: bool) -> Roster:
        before = self._policy.roster
        roster = copy.copy(before)
        roster.written, roster.tenants = self._written, {}
        names = list(before.tenants)
        last_seen = max((index for index, name in enumerate(names) if name in self._places), default=-1)
        for index, (name, tenant) in enumerate(before.tenants.items()):
            if not tenant.listed or self._stays(name, name in with_keys, index > last_seen):
                roster.tenants[name] = self._narrow(tenant, self._places.get(name, ("tenants", name)))
        roster.members = {
            share: [name for name in members if name in roster.tenants]
            for share, members in before.members.items()
        }
        roster.stranger = self._narrow(before.stranger, _DEFAULTS)
        roster.defaults = before.defaults.model_copy(update=self._written[_DEFAULTS])
        roster.plans = {
            name: self._narrow(plan, ("plans", name))
            for name, plan in before.plans.items()
            if ("plans", name) in self._remains.tables or self._cut or self._remains.has_trace_of(name)
        }
        if admits_unlisted:
            roster.unlisted_settings = roster.stranger.settings
        else:
            roster.unlisted_settings = None
            roster.tenants = {name: tenant for name, tenant in roster.tenants.items() if tenant.listed}
        self._restrict_customers(roster)
        return roster

    def _stays(self, name: str, has_key: bool, past_the_end: bool) -> bool:
        """Whether a tenant is kept. Without a table it is, if a cut or a mistake may be hiding that."""
        if name in self._places:
            return True
        if self._cut:
            return past_the_end or not self._remains.digests.isdisjoint(self._digests[name])
        return has_key if self._digests[name] else self._remains.has_trace_of(name)

    def _restrict_customers(self, roster: Roster) -> None:
        """Narrow, on every plan, each tenant whose requests bring their plan.

        Among them are the unlisted ones that the file lists, which is the way to suspend or limit one.
        """
        before = self._policy.roster
        names = [name for name, tenant in roster.tenants.items() if tenant.takes_plan]
        names += [name for name, _ in before.narrowed]
        names += [p[1] for p in self._remains.tables if p[0] == "tenants" and p[1] not in before.tenants]
        roster.narrowed = {}
        for name in dict.fromkeys(names):
            try:
                tenant = roster.find(name)
            except IdentityError:
                continue
            place = self._places.get(name, ("tenants", name))
            if not tenant.listed and (narrowed := self._narrow(tenant, place)) != tenant:
                roster.tenants[tenant.name] = narrowed
            for plan in roster.plans:
                if (narrowed := self._narrow(before.find(name, plan), place)) != roster.find(name, plan):
                    roster.narrowed[tenant.name, plan] = narrowed

    def _narrow(self, tenant: Tenant, place: Place) -> Tenant:
        """Return the tenant with each setting at the stricter of its present value and the file's."""
        plan = tenant.plan if tenant.takes_plan else None
        changes = {
            name: value
            for name in ("suspended", *_ALLOWANCES)
            if (value := self._strictest(place, name, getattr(tenant, name), plan)) != getattr(tenant, name)
        }
        has_table = place[0] == "tenants" and place in self._remains.tables
        if tenant.external and has_table and False in self._asked(place, "external"):
            changes["external"] = False
        groups = self._asked(place, "group") or [tenant.group]
        owner = place if groups[0] is None else ("groups", groups[0])
        scope = self._strictest(owner, "scope", tenant.settings.scope, plan)
        if tenant.group is not None and tenant.group not in groups:
            scope = "request"  # It has left the group's cache, and a refused file cannot give it another.
        if scope == "request" and (tenant.has_users or "user" in self._asked(owner, "scope", plan)):
            changes["ids_by_user"] = True
        if scope != tenant.settings.scope:
            changes["settings"] = dataclasses.replace(tenant.settings, scope=scope)
        return dataclasses.replace(tenant, **changes) if changes else tenant

    def _strictest(self, place: Place, setting: str, value: Any, plan: str | None = None) -> Any:
        strictest = functools.reduce(STRICTER[setting], self._asked(place, setting, plan), value)
        if strictest != value and setting in self._remains.tables.get(place, ()):
            self._written[place] = self._written.get(place, {}) | {setting: strictest}
        return strictest

    def _asked(self, place: Place, setting: str, plan: str | None = None) -> list[Any]:
        """The values that the file gives a setting, written or inherited. Empty if it is unclear.

        `plan` is the one that a tenant's request brings.
        """
        remains = self._remains
        table = remains.tables.get(place)
        if table and setting in table:
            return table[setting]
        named = len(place) == 2
        if setting in self._written.get(place, ()) and (
            remains.doubts(setting)
            or (table is None and (named or self._cut))
            or (self._cut and place == remains.last_table)
        ):
            return []
        if not named or setting not in PlanTable.model_fields:
            return [(JWT_BUILT_IN if place == _JWT else BUILT_IN)[setting]]
        if place[0] == "tenants":
            written = self._asked(place, "plan") or [self._written[place]["plan"]]
            if (plan := written[0] or plan) is not None:
                return self._asked(("plans", plan), setting) if ("plans", plan) in remains.tables else []
        return self._asked(_DEFAULTS, setting)


def _identity(name: str, table: dict[str, list[Any]]) -> str:
    if "id" in table:
        return f"tenant/{table['id'][0]}"
    return f"unlisted/{name}" if True in table.get("external", ()) else f"tenant/{name}"


def _same(one: object, other: object) -> bool:
    """Two tables that differ only in which settings they spell out count as the same."""
    return vars(one) == vars(other) if isinstance(one, Table) and isinstance(other, Table) else one == other
