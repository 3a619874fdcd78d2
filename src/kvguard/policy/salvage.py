"""Reads what can be read of a policy file that has mistakes in it."""

import difflib
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kvguard.policy import schema
from kvguard.policy.keys import key_digest
from kvguard.policy.tenants import Place
from kvguard.policy.values import compose

_TABLES: dict[str, type[schema.Table]] = {
    "defaults": schema.DefaultsTable,
    "gateway": schema.GatewayTable,
    "limits": schema.LimitsTable,
    "tenants": schema.TenantTable,
    "groups": schema.GroupTable,
    "plans": schema.PlanTable,
    "jwt": schema.JwtTable,
    "guard": schema.GuardTable,
}
_REQUIRED: dict[str, dict[str, Any]] = {
    "tenants": {"keys": []},
    "jwt": dict.fromkeys(("issuer", "audience", "tenant_claim"), "?"),
}
"""Stand-ins, with which each setting of a table can be validated alone."""
_STRING = r'''"""(?s:.*?)"""|\'\'\'(?s:.*?)\'\'\'|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+\''''
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|#.*")
# A statement runs until the next line that starts like a header or an assignment.
_STATEMENT = re.compile(rf"""(?:{_STRING}|.|\n(?![ \t]*+(?:\[|[^\n={{]{{1,600}}+=)))++""")
_WORD = re.compile(r"[\w-]+")
_DIGEST = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_CLEAR_KEY = re.compile(r"kvg_[\w-]+", re.ASCII)


class Remains:
    """Each valid setting and key by its place, and traces of whatever could not be placed."""

    def __init__(self, text: str) -> None:
        self.tables: dict[Place, dict[str, list[Any]]] = {}
        """A setting that is written twice has both values."""
        self.keys: dict[Place, list[schema.Key]] = defaultdict(list)
        """By the list's own path, such as ("gateway", "keys")."""
        self.damaged_lists: set[Place] = set()
        self.anonymous_tenants: list[str] = []
        self.last_table: Place = ()
        self.ends_broken = False
        self._stray_words: set[str] = set()
        self._doubts: dict[str, bool] = {}

        code = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", text)
        self.digests = digests_in(code)
        """Every key digest outside a comment, in a valid list or not."""
        if (whole := read_toml(text)) is not None:
            self._add(whole)
            return
        for header, statements in _sections(code):
            self._add_section(header, statements)

    def doubts(self, setting: str) -> bool:
        """Whether a mistake may be an attempt to write this setting, so that its absence says nothing."""
        if setting not in self._doubts:
            self._doubts[setting] = bool(difflib.get_close_matches(setting, self._stray_words, 1, 0.75))
        return self._doubts[setting]

    def has_trace_of(self, name: str) -> bool:
        """Whether each word of this name occurs in the text that could not be read."""
        return self._stray_words.issuperset(_WORD.findall(name.lower())) and bool(self._stray_words)

    def _add_section(self, header: str, statements: list[str]) -> None:
        self.ends_broken = False
        self.last_table = (dotted_key(header) or ())[:2]
        if (tables := read_toml("\n".join([header, *statements]))) is not None:
            self._add(tables)
            return
        if (tables := read_toml(header)) is None:
            self._skip("\n".join([header, *statements]))
            return
        self._add(tables)
        seen: set[str] = set()
        for index, statement in enumerate(statements):
            setting = statement.partition("=")[0].strip()
            if setting in seen & {"id", "keys"}:
                # The next table has lost its header, and its settings are not this one's.
                self.damaged_lists.add((*self.last_table, "keys"))
                self._skip("\n".join(statements[index:]))
                return
            seen.add(setting)
            self._add_statement(header, statement)

    def _add_statement(self, header: str, statement: str) -> None:
        """Add the valid start of a statement, if it has one, and note the rest as unreadable."""
        self.ends_broken = False
        for end in (len(statement), statement.find("]") + 1, statement.find("\n")):
            if end > 0 and (tables := read_toml(f"{header}\n{statement[:end]}")) is not None:
                self._add(tables)
                statement = statement[end:]
                break
        if statement.strip():
            self._skip(statement)
            if digests_in(statement):
                self.damaged_lists.add((*self.last_table, "keys"))

    def _add(self, tables: dict[str, Any]) -> None:
        for name, value in tables.items():
            if name in ("admin_keys", "metrics_keys", "router_keys"):
                self._add_keys((name,), value)
            elif name == "anonymous_tenant" and isinstance(value, str):
                self.anonymous_tenants.append(compose(value))
            elif name in ("tenants", "groups", "plans") and isinstance(value, dict):
                for entry, table in value.items():
                    self._add_table((name, compose(entry)), table)
            elif name in _TABLES:
                self._add_table((name,), value)
            elif name == "anonymous_tenant" or name not in schema.Document.model_fields:
                self._note(f"{name} {value}")

    def _add_table(self, place: Place, table: object) -> None:
        if not isinstance(table, dict):
            self._note(f"{place[-1]} {table}")
            return
        settings = self.tables.setdefault(place, {})
        required = _REQUIRED.get(place[0], {})
        for name, value in table.items():
            if name == "keys":
                self._add_keys((*place, name), value)
                continue
            try:
                valid = _TABLES[place[0]].model_validate(required | {name: value})
            except ValueError:
                self._note(name)
            else:
                settings.setdefault(name, []).append(getattr(valid, name))

    def _add_keys(self, place: Place, entries: object) -> None:
        keys = self.keys[place]
        for entry in entries if isinstance(entries, list) else [entries]:
            try:
                keys.append(schema.Key.model_validate({"digest": entry} if isinstance(entry, str) else entry))
            except ValueError:
                self.damaged_lists.add(place)

    def _skip(self, text: str) -> None:
        self.ends_broken = True
        self._note(text)

    def _note(self, text: str) -> None:
        self._stray_words.update(word for word in _WORD.findall(compose(text).lower()) if len(word) < 130)


def digests_in(code: str) -> set[str]:
    """Find key digests, however they are quoted or prefixed. A key in clear counts as its digest."""
    listed = {f"sha256:{digits}" for digits in _DIGEST.findall(code.lower())}
    return listed | {key_digest(key) for key in _CLEAR_KEY.findall(code)}


def read_toml(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except (RecursionError, ValueError):
        return None


def dotted_key(line: str) -> Place | None:
    """The dotted key of a header or an assignment. None if the line is not valid alone."""
    if (value := read_toml(line)) is None:
        return None
    path: list[str] = []
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        path.append(compose(name))
    return tuple(path)


def _sections(code: str) -> Iterator[tuple[str, list[str]]]:
    header = ""
    statements: list[str] = []
    for found in _STATEMENT.finditer(code):
        statement = found[0].strip()
        if statement.startswith("["):
            yield header, statements
            header, _, statement = statement.partition("\n")
            statements = []
        if statement:
            statements.append(statement)
    yield header, statements
