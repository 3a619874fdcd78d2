"""The changes that `kvguard tenant` and `kvguard key` make. Each is made in full, or not at all."""

import difflib
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import Array, Table

from kvguard.policy.draft import Draft, edit
from kvguard.policy.files import generate_id
from kvguard.policy.keys import Caller, generate_key, key_digest, key_path
from kvguard.policy.salvage import digests_in
from kvguard.policy.schema import Key, TenantTable
from kvguard.policy.tenants import admits_unlisted
from kvguard.policy.values import SettingError, compose, fold, read_name


def add_tenant(path: Path, name: str, settings: dict[str, Any]) -> str:
    """Returns the tenant's first key. A group that `settings` names is created if it is new.

    An external tenant gets no id, and so keeps the cache that it had while it was unlisted. Unless `settings`
    says otherwise, a tenant is external where only a gateway names unlisted ones and may name this one too.
    """
    key = generate_key()

    def change(draft: Draft, name: str = name) -> None:
        name = read_name(name)
        if name in draft.document.tenants:
            raise SettingError(("tenants", name), "already exists")
        gateway, jwt = draft.document.gateway, draft.document.jwt
        one_namer = jwt is None and (gateway.unlisted_tenants, gateway.listed_tenants) == ("defaults", "any")
        identity = {"external": True} if settings.get("external", one_namer) else {"id": generate_id()}
        _add_group(draft, settings)
        # The keys are required and come last, so a copy that is cut short inside the table does not load.
        draft.add_table(("tenants", name), {**identity, **settings, "keys": [key_digest(key)]})

    edit(path, change, tenant=name)
    return key


def set_tenant(path: Path, name: str, settings: dict[str, Any], unset: Collection[str] = ()) -> TenantTable:
    """Writes `settings` and deletes `unset`. Lists an unlisted tenant. Returns the table as it was before."""

    def change(draft: Draft, name: str = name, settings: dict[str, Any] = settings) -> TenantTable:
        document = draft.document
        name = _listed_if_need_be(draft, name)
        before = document.tenants.get(name) or TenantTable(keys=[], external=True)
        if unknown := sorted(set(unset) - (TenantTable.model_fields.keys() - {"keys"})):
            raise SettingError(("tenants", name, unknown[0]), "is no setting that can be unset")
        if both := sorted(settings.keys() & set(unset)):
            raise SettingError(("tenants", name, both[0]), "cannot be both set and unset")
        external = settings.get("external", before.external and "external" not in unset)
        if external != before.external and before.id is None:
            # Without an id, `external` decides which cache it has. It keeps its own, or starts a new one.
            settings = {"id": name if external else generate_id(), **settings}
        group = (
            compose(settings["group"]) if "group" in settings else None if "group" in unset else before.group
        )
        if group != before.group:
            _raise_epoch(draft, before.group)
        _add_group(draft, settings)

        def write(table: Any) -> None:
            table.update(settings)
            for setting in filter(table.__contains__, unset):
                del table[setting]

        draft.change(("tenants", name), write)
        # A server would take a line that is gone for one that is yet to be written.
        draft.marks_end |= bool(unset) or "group" in settings
        return before

    return edit(path, change, tenant=name)[0]


def set_suspended(path: Path, name: str, suspended: bool) -> str | None:
    """A suspension is written even if the file has other mistakes. Returns their description, if any.

    To be suspended, an unlisted tenant is listed.
    """

    def change(draft: Draft, name: str = name) -> None:
        name = _listed_if_need_be(draft, name) if suspended else _listed(_tenant_tables(draft), name)
        if _tenant_tables(draft)[name].get("suspended") is not suspended:
            draft.change(("tenants", name), lambda table: table.update(suspended=suspended))

    return edit(path, change, tenant=name, despite_mistakes=suspended)[1]


def remove_tenant(path: Path, name: str, bar: bool = False) -> str | None:
    """Returns the tenant's group, if any. With `bar`, a table with only a suspension takes its place."""

    def change(draft: Draft, name: str = name) -> str | None:
        document = draft.document
        name = _listed_if_need_be(draft, name) if bar else _listed(document.tenants, name)
        group = document.tenants[name].group if name in document.tenants else None
        _raise_epoch(draft, group)
        # The name will be served as an unlisted tenant. The end line tells a server that this is meant.
        draft.marks_end |= bar or admits_unlisted(document)
        draft.remove_table(("tenants", name))
        if bar:
            draft.add_table(("tenants", name), {"external": True, "suspended": True, "keys": []})
        return group

    return edit(path, change, tenant=name)[0]


def _add_group(draft: Draft, settings: dict[str, Any]) -> None:
    if "group" in settings and (group := read_name(settings["group"])) not in draft.document.groups:
        draft.add_table(("groups", group), {"id": generate_id()})


def _raise_epoch(draft: Draft, group: str | None) -> None:
    """For a group that a member leaves, since its cache holds what that member sent."""
    if group is not None:
        epoch = draft.document.groups[group].epoch + 1
        draft.change(("groups", group), lambda table: table.update(epoch=epoch))


def _listed_if_need_be(draft: Draft, name: str) -> str:
    """List a name that is served as an unlisted tenant, in a way that changes nothing for it.

    Read from the plain tables, which need not be a valid policy.
    """
    tenants, (gateway, groups) = _tenant_tables(draft), map(draft.tables.get, ("gateway", "groups"))
    by_gateway = isinstance(gateway, dict) and gateway.get("unlisted_tenants") == "defaults"
    if compose(name) in tenants or not (by_gateway or "jwt" in draft.tables):
        return _listed(tenants, name)
    name = read_name(name)
    for other in (*tenants, *(groups if isinstance(groups, dict) else ())):
        if fold(other) == fold(name):
            raise SettingError(("tenants", name), f"no such tenant, and the name is too like that of {other}")
    draft.add_table(("tenants", name), {"external": True, "keys": []})
    return name


def add_key(path: Path, caller: Caller, expires: float | None = None) -> str:
    """Returns the new key. The caller's other keys stay valid."""
    key = generate_key()

    def change(draft: Draft, caller: Caller = caller) -> None:
        if caller.tenant is not None:
            caller = Caller("tenant", _listed(draft.document.tenants, caller.tenant))
        if caller.role == "gateway" and "gateway" not in draft.document.model_fields_set:
            draft.add_table(("gateway",), {})
        *place, setting = key_path(caller)

        def append(table: Any) -> None:
            if setting not in table:
                table[setting] = []
            _put(table[setting], len(table[setting]), key_digest(key), expires)

        draft.change(tuple(place), append)

    edit(path, change, tenant=caller.tenant)
    return key


def revoke_key(path: Path, digest_start: str, at: float | None = None) -> Caller:
    """Removes the key whose digest starts so, or lets it expire `at` a time. Returns whose it was."""
    return revoke(path, digest_start, at)[0]


def revoke(path: Path, digest_start: str, at: float | None) -> tuple[Caller, str | None]:
    """As `revoke_key`. It is written even if the file has other mistakes, and those are returned too."""

    def change(draft: Draft) -> Caller:
        entries = _find_key(draft, digest_start)
        for entry in reversed(entries):
            _revoke_entry(draft, entry, at)
        # A server would take a digest in a misspelt list for a key that is meant to stay.
        if at is None and entries[0].digest in digests_in(str(draft.tables)):
            raise ValueError("nothing was revoked: the key also stands outside a list; remove it by hand")
        return entries[0].caller

    return edit(path, change, digest_start=digest_start, despite_mistakes=True)


class _Entry(NamedTuple):
    caller: Caller
    position: int
    digest: str
    expires: float | None


def _revoke_entry(draft: Draft, entry: _Entry, at: float | None) -> None:
    *place, setting = key_path(entry.caller)
    if at is None:
        draft.remove_item(tuple(place), setting, entry.position)
    elif entry.expires is None or at < entry.expires:
        draft.change(tuple(place), lambda table: _put(table[setting], entry.position, entry.digest, at))


def _tenant_tables(draft: Draft) -> dict[str, dict[str, Any]]:
    tenants = draft.tables.get("tenants")
    if not isinstance(tenants, dict):
        return {}
    return {compose(name): table for name, table in tenants.items() if isinstance(table, dict)}


def _listed(tenants: Collection[str], name: str) -> str:
    name = compose(name)
    if name not in tenants:
        near = difflib.get_close_matches(name, tenants, n=1)
        raise SettingError(
            ("tenants", name), "no such tenant" + (f"; did you mean {near[0]}?" if near else "")
        )
    return name


def _entries(draft: Draft) -> Iterator[_Entry]:
    """Read from the plain tables, which need not be a valid policy."""
    owners: list[tuple[Caller, object]] = [
        (Caller("admin"), draft.tables),
        (Caller("metrics"), draft.tables),
        (Caller("router"), draft.tables),
        (Caller("gateway"), draft.tables.get("gateway")),
        *((Caller("tenant", name), table) for name, table in _tenant_tables(draft).items()),
    ]
    for caller, table in owners:
        keys = table.get(key_path(caller)[-1]) if isinstance(table, dict) else None
        for position, written in enumerate(keys if isinstance(keys, list) else ()):
            try:
                expires = Key.model_validate(written).expires if isinstance(written, dict) else None
            except ValueError:
                expires = None
            for digest in digests_in(str(written)):
                yield _Entry(caller, position, digest, expires)


def _find_key(draft: Draft, digest_start: str) -> list[_Entry]:
    """More than one entry only if the file repeats the key."""
    found = [entry for entry in _entries(draft) if entry.digest.startswith(digest_start)]
    if not found:
        raise ValueError("no such key, so nothing was revoked; `kvguard key list` shows the ids")
    if (count := len({entry.digest for entry in found})) > 1:
        raise ValueError(f"{count} keys have that id; give more digits of the digest")
    return found


def _put(keys: Any, index: int, digest: str, expires: float | None) -> None:
    settings: dict[str, Any] = {"digest": digest}
    if expires is not None:
        settings["expires"] = datetime.fromtimestamp(int(expires), UTC)
    # A key that is written as a [[table]] is changed in place, which keeps its comments.
    if index < len(keys) and isinstance(keys[index], Table) and keys[index].keys() <= settings.keys():
        keys[index].update(settings)
        return
    entry: Any = digest
    # A list that is written as [[tables]] can take only tables.
    if expires is not None or (keys and all(isinstance(key, dict) for key in keys)):
        entry = tomlkit.inline_table() if isinstance(keys, Array) else {}
        entry.update(settings)
    if index == len(keys):
        keys.append(entry)
    else:
        keys[index] = entry
