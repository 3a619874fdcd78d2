"""The changes that `kvguard tenant` and `kvguard key` make. Each raises PolicyError or lands whole."""

import difflib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Array

from kvguard.policy.draft import Draft, editing
from kvguard.policy.files import generate_id
from kvguard.policy.keys import Caller, generate_key, key_digest, key_lists, key_path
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
        draft.add_table(("tenants", name), {"id": generate_id(), "keys": [key_digest(key)], **settings})
    return key


def set_suspended(path: Path, name: str, suspended: bool) -> None:
    with editing(path) as draft:
        name = _listed(draft, name)
        if draft.document.tenants[name].suspended != suspended:
            draft.change(("tenants", name), lambda table: table.update(suspended=suspended))


def remove_tenant(path: Path, name: str) -> str | None:
    """Returns the tenant's group, if any. Its epoch is raised: its cache holds what the tenant sent."""
    with editing(path) as draft:
        name = _listed(draft, name)
        if (group := draft.document.tenants[name].group) is not None:
            epoch = draft.document.groups[group].epoch + 1
            draft.change(("groups", group), lambda table: table.update(epoch=epoch))
        draft.remove_table(("tenants", name))
    return group


def add_key(path: Path, caller: Caller, expires: float | None = None) -> str:
    """Returns the new key. The caller's other keys stay valid."""
    key = generate_key()
    with editing(path) as draft:
        if caller.tenant is not None:
            caller = Caller("tenant", _listed(draft, caller.tenant))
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
    with editing(path) as draft:
        caller, index, key = _find_key(draft, digest_start)
        *place, setting = key_path(caller)
        if at is None:
            draft.remove_item(tuple(place), setting, index)
        elif key.expires is None or at < key.expires:
            draft.change(tuple(place), lambda table: _put(table[setting], index, key.digest, at))
    return caller


def _listed(draft: Draft, name: str) -> str:
    name = compose(name)
    if name not in draft.document.tenants:
        near = difflib.get_close_matches(name, draft.document.tenants, n=1)
        raise SettingError(
            ("tenants", name), "no such tenant" + (f"; did you mean {near[0]}?" if near else "")
        )
    return name


def _find_key(draft: Draft, digest_start: str) -> tuple[Caller, int, Key]:
    found = [
        (caller, index, key)
        for caller, keys in key_lists(draft.document)
        for index, key in enumerate(keys)
        if key.digest.startswith(digest_start)
    ]
    if not found:
        raise ValueError("no such key; `kvguard key list` shows the ids")
    if len(found) > 1:
        raise ValueError(f"{len(found)} keys have that id; give more digits of the digest")
    return found[0]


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
