"""The changes that `kvguard tenant` and `kvguard key` make. Each is made in full, or not at all."""

import difflib
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import Array

from kvguard.policy.draft import Draft, editing
from kvguard.policy.files import generate_id
from kvguard.policy.keys import Caller, generate_key, key_digest, key_path
from kvguard.policy.salvage import digests_in
from kvguard.policy.schema import Key
from kvguard.policy.values import SettingError, compose, read_name


def add_tenant(path: Path, name: str, settings: dict[str, Any]) -> str:
    """Returns the tenant's first key. A group that `settings` names is created if it is new."""
    key = generate_key()
    with editing(path) as draft:
        name = read_name(name)
        if name in draft.document.tenants:
            raise SettingError(("tenants", name), "already exists")
        if "group" in settings and (group := read_name(settings["group"])) not in draft.document.groups:
            draft.add_table(("groups", group), {"id": generate_id()})
        # The keys are required and come last, so a copy that is cut short inside the table does not load.
        draft.add_table(("tenants", name), {"id": generate_id(), **settings, "keys": [key_digest(key)]})
    return key


def set_suspended(path: Path, name: str, suspended: bool) -> str | None:
    """A suspension is written even if the file has other mistakes. Returns their description, if any."""
    with editing(path, despite_mistakes=suspended) as draft:
        tenants = _tenant_tables(draft)
        name = _listed(tenants, name)
        if tenants[name].get("suspended") is not suspended:
            draft.change(("tenants", name), lambda table: table.update(suspended=suspended))
    return draft.mistakes


def remove_tenant(path: Path, name: str) -> str | None:
    """Returns the tenant's group, if any. Its epoch is raised: its cache holds what the tenant sent."""
    with editing(path) as draft:
        name = _listed(draft.document.tenants, name)
        if (group := draft.document.tenants[name].group) is not None:
            epoch = draft.document.groups[group].epoch + 1
            draft.change(("groups", group), lambda table: table.update(epoch=epoch))
        # The name will be served as an unlisted tenant. The end line tells a server that this is meant.
        draft.marks_end |= draft.document.gateway.unlisted_tenants != "refuse"
        draft.remove_table(("tenants", name))
    return group


def add_key(path: Path, caller: Caller, expires: float | None = None) -> str:
    """Returns the new key. The caller's other keys stay valid."""
    key = generate_key()
    with editing(path) as draft:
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
    return key


def revoke_key(path: Path, digest_start: str, at: float | None = None) -> Caller:
    """Removes the key whose digest starts so, or lets it expire `at` a time. Returns whose it was."""
    return revoke(path, digest_start, at)[0]


def revoke(path: Path, digest_start: str, at: float | None) -> tuple[Caller, str | None]:
    """As `revoke_key`. It is written even if the file has other mistakes, and those are returned too."""
    with editing(path, despite_mistakes=True) as draft:
        entries = _find_key(draft, digest_start)
        for entry in reversed(entries):
            _revoke_entry(draft, entry, at)
        # A server would take a digest in a misspelt list for a key that is meant to stay.
        if at is None and entries[0].digest in digests_in(str(draft.tables)):
            raise ValueError("nothing was revoked: the key also stands outside a list; remove it by hand")
    return entries[0].caller, draft.mistakes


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
    entry: Any = digest
    # A list that is written as [[tables]] can take only tables.
    if expires is not None or (keys and all(isinstance(key, dict) for key in keys)):
        entry = tomlkit.inline_table() if isinstance(keys, Array) else {}
        entry["digest"] = digest
    if expires is not None:
        entry["expires"] = datetime.fromtimestamp(int(expires), UTC)
    if index == len(keys):
        keys.append(entry)
    else:
        keys[index] = entry
