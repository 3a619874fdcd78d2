"""Tenants and shares, with defaults and groups applied."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from kvguard.errors import IdentityError
from kvguard.policy.namespace import Scope
from kvguard.policy.schema import CacheTable, DefaultsTable, Document, GroupTable, Table, TenantTable
from kvguard.policy.values import SettingError, fold, read_name, setting_path

DEFAULT_WEIGHT = 1.0
DEFAULT_MAX_SESSIONS = 1000

Place = tuple[str, ...]
"""A table's path in the file, such as ("tenants", "acme")."""

_CACHE_SETTINGS = frozenset(CacheTable.model_fields)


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

    @property
    def has_users(self) -> bool:
        """Whether request, session and response ids belong to each user and not to the whole tenant."""
        return self.ids_by_user or self.settings.scope == "user"


def share_name(kind: Literal["tenant", "group", "unlisted"], epoch: int, id: str) -> str:
    """Only the last part is free text, so no two triples give one name."""
    return f"{kind}/{epoch}/{id}"


def split_share(share: str) -> tuple[str, int, str]:
    kind, epoch, id = share.split("/", 2)
    return kind, int(epoch), id


class Roster:
    """Every tenant and share of one policy, indexed so that no look-up depends on their number."""

    def __init__(self, document: Document) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.group_shares: dict[str, str] = {}
        self.shares: dict[str, CacheSettings] = {}
        self.members: dict[str, list[str]] = {}
        self.written: dict[Place, dict[str, Any]] = {
            (section,): _written(getattr(document, section)) for section in ("defaults", "gateway", "limits")
        }
        """What each table spells out, apart from its keys."""
        self.defaults = document.defaults
        self._default_adapters = frozenset(document.defaults.lora_adapters or ())
        self._default_settings = _apply(CacheSettings(), document.defaults, ("defaults",))
        self._folded_names = frozenset(map(fold, (*document.tenants, *document.groups)))
        self._unlisted_epoch = document.gateway.epoch
        self.unlisted_settings = self._admit_unlisted(document)
        self.stranger = Tenant(
            name="",
            identity="",
            share="",
            group=None,
            suspended=False,
            max_running_requests=self.defaults.max_running_requests,
            lora_adapters=self._default_adapters,
            settings=self._default_settings,
            weight=self.defaults.weight or DEFAULT_WEIGHT,
            max_running_tokens=self.defaults.max_running_tokens,
            max_sessions=self._max_sessions(self.defaults),
        )
        """The settings of every unlisted tenant. `find` adds the name, identity and share."""

        _check_ids("groups", document.groups)
        _check_ids("tenants", document.tenants)
        for name, group in document.groups.items():
            self.group_shares[name] = self._add_share("group", name, group)
            self.written["groups", name] = _written(group)
        for name, table in document.tenants.items():
            self._add_tenant(name, table)
            self.written["tenants", name] = _written(table)

    def find(self, name: str) -> Tenant:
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
        share = share_name("unlisted", self._unlisted_epoch, name)
        return dataclasses.replace(self.stranger, name=name, identity=f"unlisted/{name}", share=share)

    def _admit_unlisted(self, document: Document) -> CacheSettings | None:
        if document.gateway.unlisted_tenants == "refuse":
            return None
        if self._default_settings.reserved_tokens:
            raise SettingError(
                ("defaults", "reserved_tokens"),
                'must be 0 with unlisted_tenants = "defaults", which admits any number of tenants',
            )
        return self._default_settings

    def _add_share(self, kind: Literal["tenant", "group"], name: str, table: GroupTable) -> str:
        share = share_name(kind, table.epoch, table.id or name)
        self.shares[share] = _apply(self._default_settings, table, (f"{kind}s", name))
        self.members[share] = []
        return share

    def _add_tenant(self, name: str, table: TenantTable) -> None:
        if table.group is None:
            share = self._add_share("tenant", name, table)
        elif table.group not in self.group_shares:
            missing = setting_path(("groups", table.group))
            raise SettingError(("tenants", name, "group"), f"there is no [{missing}]")
        elif own := table.model_fields_set & {"epoch", *_CACHE_SETTINGS}:
            group = setting_path(("groups", table.group))
            raise SettingError(
                ("tenants", name, min(own)), f"a member takes this from [{group}]; set it there"
            )
        else:
            share = self.group_shares[table.group]
        self.members[share].append(name)
        self.tenants[name] = Tenant(
            name=name,
            identity=f"tenant/{table.id or name}",
            share=share,
            group=table.group,
            suspended=table.suspended,
            max_running_requests=table.max_running_requests or self.defaults.max_running_requests,
            lora_adapters=self._adapters(table),
            settings=self.shares[share],
            weight=table.weight or self.defaults.weight or DEFAULT_WEIGHT,
            max_running_tokens=table.max_running_tokens or self.defaults.max_running_tokens,
            max_sessions=self._max_sessions(table),
        )

    def _max_sessions(self, table: DefaultsTable) -> int:
        written = self.defaults.max_sessions if table.max_sessions is None else table.max_sessions
        return DEFAULT_MAX_SESSIONS if written is None else written

    def _adapters(self, table: DefaultsTable) -> frozenset[str]:
        return self._default_adapters if table.lora_adapters is None else frozenset(table.lora_adapters)


def _written(table: Table) -> dict[str, Any]:
    return {name: getattr(table, name) for name in table.model_fields_set if name != "keys"}


def _apply(base: CacheSettings, table: CacheTable, path: tuple[str, ...]) -> CacheSettings:
    changes = {name: getattr(table, name) for name in table.model_fields_set & _CACHE_SETTINGS}
    settings = dataclasses.replace(base, **changes) if changes else base
    if settings.max_cached_tokens is not None and settings.reserved_tokens > settings.max_cached_tokens:
        raise SettingError(
            (*path, "reserved_tokens"),
            f"{settings.reserved_tokens} is above max_cached_tokens, {settings.max_cached_tokens}",
        )
    return settings


def _check_ids(section: str, tables: dict[str, GroupTable] | dict[str, TenantTable]) -> None:
    names: dict[str, str] = {}
    for name, table in tables.items():
        if (first := names.setdefault(table.id or name, name)) != name:
            raise SettingError(
                (section, name, "id"),
                f"is also the id of {setting_path((section, first))}; only a group may share a cache",
            )
