"""Tenants and shares, with defaults, plans and groups applied."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from kvguard.errors import IdentityError, PlanError
from kvguard.policy import schema
from kvguard.policy.namespace import Scope
from kvguard.policy.schema import CacheTable, DefaultsTable, Document, GroupTable, Table, TenantTable
from kvguard.policy.values import MAX_NAME_LENGTH, SettingError, compose, fold, read_name, setting_path

DEFAULT_WEIGHT = 1.0
DEFAULT_MAX_SESSIONS = 1000

K = TypeVar("K")
V = TypeVar("V")

Place = tuple[str, ...]
"""A table's path in the file, such as ("tenants", "acme")."""

_CACHE_SETTINGS = frozenset(CacheTable.model_fields)
_ALLOWANCES = frozenset(DefaultsTable.model_fields) - _CACHE_SETTINGS
_WHO = ("name", "identity", "share", "group", "suspended", "listed", "external")
"""The fields of a tenant that are the same on every plan."""


@dataclass(frozen=True, slots=True)
class CacheSettings:
    scope: Scope = "tenant"
    idle_ttl: float | None = None
    reserved_tokens: int = 0
    max_cached_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Tenant:
    """`identity` owns the tenant's ids. Unlike `share`, it has no epoch and is never a group's."""

    name: str
    identity: str
    share: str
    group: str | None
    suspended: bool
    max_running_requests: int | None
    lora_adapters: frozenset[str]
    settings: CacheSettings
    weight: float = DEFAULT_WEIGHT
    max_running_tokens: int | None = None
    max_sessions: int = DEFAULT_MAX_SESSIONS
    ids_by_user: bool = False
    """Set where a refused file tightened user scope to request scope. Ids must still belong to users."""
    plan: str | None = None
    listed: bool = True
    external: bool = False
    """Whether it is a customer that tokens may name. Every unlisted tenant is."""
    takes_plan: bool = False
    """Whether each request brings its plan, from a token, a gateway or the hook."""

    @property
    def has_users(self) -> bool:
        """Whether request, session and response ids belong to each user and not to the whole tenant."""
        return self.ids_by_user or self.settings.scope == "user"


_BUILT_IN = Tenant(
    "", "", "", None, False, None, frozenset(), CacheSettings(), listed=False, external=True, takes_plan=True
)


def share_name(kind: Literal["tenant", "group", "unlisted"], epoch: int, id: str) -> str:
    """Only the last part is free text, so no two triples give one name."""
    return f"{kind}/{epoch}/{id}"


def split_share(share: str) -> tuple[str, int, str]:
    kind, epoch, id = share.split("/", 2)
    return kind, int(epoch), id


class Roster:
    """Every tenant, plan and share of one policy, indexed so that no look-up depends on their number.

    A tenant's settings are the defaults, overlaid with its plan's and then with those of its own table.
    """

    def __init__(self, document: Document) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.group_shares: dict[str, str] = {}
        self.shares: dict[str, CacheSettings] = {}
        self.members: dict[str, list[str]] = {}
        self.written: dict[Place, dict[str, Any]] = {
            (section,): _written(getattr(document, section))
            for section in ("defaults", "gateway", "jwt", "limits", "guard")
        }
        """What each table spells out, apart from its keys."""
        self.defaults = document.defaults
        self._folded_names = dict.fromkeys(map(fold, (*document.tenants, *document.groups)))
        self._unlisted_epoch = document.gateway.epoch
        self.stranger = _checked(_overlay(_BUILT_IN, self.written["defaults",]), ("defaults",))
        """The settings of every unlisted tenant without a plan. `find` adds the name, identity and share."""
        self.plans: dict[str, Tenant] = {}
        """As `stranger`, for each plan."""
        self.narrowed: dict[tuple[str, str], Tenant] = {}
        """By name and plan, the tenants whom a refused file has restricted on that plan."""
        self._own: dict[str, dict[str, Any]] = {}
        """For each tenant that takes a plan, the settings in which it departs from that plan, if any."""
        self.unlisted_settings = self._admit_unlisted(document)

        for name, plan in document.plans.items():
            self.written["plans", name] = _written(plan)
            self.plans[name] = _overlay(self.stranger, self.written["plans", name], plan=name)
        _check_ids("groups", document.groups)
        self._ids = _check_ids("tenants", document.tenants)
        for name, group in document.groups.items():
            self.written["groups", name] = _written(group)
            share = self.group_shares[name] = share_name("group", group.epoch, group.id or name)
            settings = _checked(
                _overlay(self.stranger, self.written["groups", name]), ("groups", name)
            ).settings
            self.shares[share], self.members[share] = settings, []
        for name, table in document.tenants.items():
            self._add_tenant(name, table)
        if document.anonymous_tenant is not None and document.anonymous_tenant not in self.tenants:
            missing = setting_path(("tenants", document.anonymous_tenant))
            raise SettingError(("anonymous_tenant",), f"there is no [{missing}]; list it, with keys = []")

    def find(self, name: str, plan: str | None = None) -> Tenant:
        """`plan` is the one that a request came with. It is ignored for a tenant that takes none."""
        tenant = self._find(name)
        if plan is None or not tenant.takes_plan:
            return tenant
        if (base := self.plans.get(plan) or self.plans.get(compose(plan[: 4 * MAX_NAME_LENGTH]))) is None:
            raise PlanError("the policy has no such plan")
        if narrowed := self.narrowed.get((tenant.name, str(base.plan))):
            return narrowed
        who = {field: getattr(tenant, field) for field in _WHO}
        on_plan = _overlay(base, self._own.get(tenant.name, {}), **who)
        cache = on_plan.settings
        if cache.max_cached_tokens is not None and cache.max_cached_tokens < cache.reserved_tokens:
            return _overlay(on_plan, {"max_cached_tokens": cache.reserved_tokens})
        return on_plan

    def on_plans(self) -> Iterator[Tenant]:
        """Each plan, as a tenant with an empty name and share. Then, on each plan, all who depart from it."""
        yield from self.plans.values()
        yield from (
            self.find(name, plan) for name in self._own if name in self.tenants for plan in self.plans
        )
        yield from self.narrowed.values()

    def as_unlisted(self, name: str) -> Tenant:
        """What a valid name stands for while no table lists it."""
        share = share_name("unlisted", self._unlisted_epoch, name)
        return dataclasses.replace(self.stranger, name=name, identity=f"unlisted/{name}", share=share)

    def in_changed_groups(self, other: Self) -> set[str]:
        """The members of each group to which `other` gives another share or other settings."""
        return {
            name
            for group, share in self.group_shares.items()
            if other.group_shares.get(group) != share or other.shares[share] != self.shares[share]
            for name in self.members[share]
        }

    def with_part_replaced(self, before: Self, after: Self, is_other: Iterable[bool]) -> Self | None:
        """The roster of a file in which the excerpt `before` became `after`, and the other tenants stayed.

        None if those inherit something that changed, or clash with `after`. `before` must hold all who are
        `in_changed_groups`. `is_other` says for each tenant of the file, in order, whether `after` lacks it.
        """
        if (
            (after.stranger, after._unlisted_epoch) != (self.stranger, self._unlisted_epoch)
            or any(after.plans.get(name) != plan for name, plan in self.plans.items())
            or any(name in self._folded_names for name in after._folded_names.keys() - before._folded_names)
            or any(id in self._ids for id in after._ids.keys() - before._ids)
            or len(self.tenants) - len(before.tenants) + len(after.tenants) > schema.MAX_TENANTS
        ):
            return None
        roster = copy.copy(after)
        for index in ("shares", "members", "written", "_own", "_folded_names", "_ids"):
            # An entry that stays keeps its place, so that the schedulers' settings compare equal.
            entries = without(getattr(self, index), getattr(before, index).keys() - getattr(after, index))
            entries.update(getattr(after, index))
            setattr(roster, index, entries)
        others, read = iter(without(self.tenants, before.tenants).items()), iter(after.tenants.items())
        roster.tenants = dict(next(others if other else read) for other in is_other)
        if after.group_shares:
            roster.members.update({share: [] for share in after.group_shares.values()})
            for name, tenant in roster.tenants.items():
                if tenant.group is not None:
                    roster.members[tenant.share].append(name)
        return roster

    def _find(self, name: str) -> Tenant:
        if not isinstance(name, str):
            raise IdentityError("a tenant's name must be text")
        if tenant := self.tenants.get(name):
            return tenant
        try:
            name = read_name(name)
        except ValueError as error:
            raise IdentityError(f"unknown tenant: {error}") from None
        if tenant := self.tenants.get(name):
            return tenant
        # "ACME" must not be a way round the limits or the suspension of "acme".
        if self.unlisted_settings is None or fold(name) in self._folded_names:
            raise IdentityError("unknown tenant")
        return self.as_unlisted(name)

    def _admit_unlisted(self, document: Document) -> CacheSettings | None:
        if not admits_unlisted(document):
            return None
        if self.stranger.settings.reserved_tokens:
            cause = 'unlisted_tenants = "defaults"' if document.jwt is None else "[jwt]"
            raise SettingError(
                ("defaults", "reserved_tokens"), f"must be 0 with {cause}, which admits any number of tenants"
            )
        return self.stranger.settings

    def _add_tenant(self, name: str, table: TenantTable) -> None:
        place = "tenants", name
        own = self.written[place] = _written(table)
        if table.plan is not None and table.plan not in self.plans:
            raise SettingError((*place, "plan"), f"there is no [{setting_path(('plans', table.plan))}]")
        # Listing a customer must not move it: without an id it keeps its unlisted share and identity.
        stays = table.external and table.id is None
        if table.group is not None:
            share = self._join_group(name, table.group, own)
            own = own | dataclasses.asdict(self.shares[share])
        elif not stays:
            share = share_name("tenant", table.epoch, table.id or name)
        elif "epoch" in own:
            raise SettingError(
                (*place, "epoch"), "an external tenant without an id takes this from [gateway]"
            )
        else:
            share = share_name("unlisted", self._unlisted_epoch, name)
        tenant = self.tenants[name] = _overlay(
            self.stranger if table.plan is None else self.plans[table.plan],
            own,
            name=name,
            identity=f"unlisted/{name}" if stays else f"tenant/{table.id or name}",
            share=share,
            group=table.group,
            suspended=table.suspended,
            listed=True,
            external=table.external,
            takes_plan=table.external and table.plan is None,
        )
        self.shares[share] = _checked(tenant, place).settings
        self.members.setdefault(share, []).append(name)
        if tenant.takes_plan and not own.keys().isdisjoint(DefaultsTable.model_fields):
            self._own[name] = own

    def _join_group(self, name: str, group: str, own: Mapping[str, Any]) -> str:
        table = setting_path(("groups", group))
        if group not in self.group_shares:
            raise SettingError(("tenants", name, "group"), f"there is no [{table}]")
        if taken := own.keys() & {"epoch", *_CACHE_SETTINGS}:
            raise SettingError(
                ("tenants", name, min(taken)), f"a member takes this from [{table}]; set it there"
            )
        return self.group_shares[group]


def admits_unlisted(document: Document) -> bool:
    return document.gateway.unlisted_tenants != "refuse" or document.jwt is not None


def without(entries: dict[K, V], keys: Iterable[K]) -> dict[K, V]:
    """A copy. Quick where few keys go."""
    entries = entries.copy()
    for key in keys:
        del entries[key]
    return entries


def _written(table: Table | None) -> dict[str, Any]:
    if table is None:
        return {}
    return {name: getattr(table, name) for name in table.model_fields_set if name != "keys"}


def _overlay(base: Tenant, written: Mapping[str, Any], **changes: Any) -> Tenant:
    """Return `base` with the settings that a table spells out, and with `changes`."""
    changes |= {name: written[name] for name in written.keys() & _ALLOWANCES}
    if "lora_adapters" in written:
        changes["lora_adapters"] = frozenset(written["lora_adapters"])
    if cache := {name: written[name] for name in written.keys() & _CACHE_SETTINGS}:
        changes["settings"] = dataclasses.replace(base.settings, **cache)
    return dataclasses.replace(base, **changes)


def _checked(tenant: Tenant, path: Place) -> Tenant:
    settings = tenant.settings
    if settings.max_cached_tokens is not None and settings.reserved_tokens > settings.max_cached_tokens:
        raise SettingError(
            (*path, "reserved_tokens"),
            f"{settings.reserved_tokens} is above max_cached_tokens, {settings.max_cached_tokens}",
        )
    return tenant


def _check_ids(section: str, tables: dict[str, GroupTable] | dict[str, TenantTable]) -> dict[str, str]:
    """Returns the names by id."""
    names: dict[str, str] = {}
    for name, table in tables.items():
        if (first := names.setdefault(table.id or name, name)) != name:
            raise SettingError(
                (section, name, "id"),
                f"is also the id of {setting_path((section, first))}; only a group may share a cache",
            )
    return names
