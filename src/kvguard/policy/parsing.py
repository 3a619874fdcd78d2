"""From a policy's text to its tables, with errors that say what is wrong and where."""

import difflib
import re
import tomllib
import unicodedata
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kvguard.policy import schema
from kvguard.policy.values import SettingError, fold, read_name, setting_path

_MAX_PROBLEMS = 10
_TENANT_HEADER = re.compile(r"^\[tenants\.[^.\n]{1,130}\]", re.MULTILINE)
_TABLES: dict[str, type[schema.Table]] = {
    "defaults": schema.DefaultsTable,
    "tenants": schema.TenantTable,
    "groups": schema.GroupTable,
    "plans": schema.PlanTable,
    "gateway": schema.GatewayTable,
    "jwt": schema.JwtTable,
    "public_prefixes": schema.PrefixTable,
    "guard": schema.GuardTable,
    "limits": schema.LimitsTable,
}
_CAUSES = {
    "missing": "is required",
    "model_type": "must be a table",
    "dict_type": "must be a table",
    "list_type": "must be a list, in square brackets",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "bool_type": "must be true or false",
    "string_type": "must be text, in quotes",
    "string_too_short": "cannot be empty",
    "too_short": "cannot be empty",
    "too_long": f"the limit is {schema.MAX_PLANS} plans",
}


def parse(text: str) -> schema.Document:
    """Raises ValueError, with one problem a line."""
    return read_tables(parse_toml(text))


def read_tables(written: dict[str, Any]) -> schema.Document:
    tables = dict(written)
    _check_version(tables.get("version"))
    _normalise_names(tables)
    try:
        return schema.Document.model_validate(tables)
    except ValidationError as error:
        problems = [_describe(details) for details in error.errors(include_input=False)[:_MAX_PROBLEMS]]
        if error.error_count() > _MAX_PROBLEMS:
            problems.append(f"and {error.error_count() - _MAX_PROBLEMS:,} more problems")
    raise ValueError("\n".join(problems))


def parse_toml(text: str) -> dict[str, Any]:
    # Parsing takes seconds at this size, so the usual spelling is counted first.
    _check_count("tenants", len(_TENANT_HEADER.findall(text)))
    try:
        return tomllib.loads(text)
    except RecursionError:
        cause = "values are nested too deeply"
    except ValueError as error:
        cause = str(error) + _hint(str(error), text)
    raise ValueError(f"not valid TOML: {cause}")


def _hint(cause: str, text: str) -> str:
    """Names what a word processor or a web page put there, which looks right on the screen."""
    if place := re.search(r"line (\d+), column (\d+)\)$", cause):
        line = text.split("\n", int(place[1]))[int(place[1]) - 1]
        found = line[int(place[2]) - 1 :][:1]
        if found and not found.isascii() and not found.isalnum():
            return f"; that is a {unicodedata.name(found, 'special character').lower()}, not plain ASCII"
    if "table declaration" in cause or "key part" in cause:
        return '; a name with spaces or non-ASCII letters needs quotes, as in [tenants."café"]'
    return ""


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise SettingError(["version"], f"the file needs `version = {schema.VERSION}`, unquoted, at its top")
    if version > schema.VERSION:
        raise SettingError(["version"], f"later than {schema.VERSION}, which this kvguard reads; upgrade it")


def _check_count(section: str, count: int) -> None:
    if count > schema.MAX_TENANTS:
        raise SettingError([section], f"{count:,} are listed, and the limit is {schema.MAX_TENANTS:,}")


def _normalise_names(tables: dict[str, Any]) -> None:
    """Tenants and groups have one set of names between them, so that a name is enough to purge either."""
    holders: dict[str, tuple[str, str]] = {}
    for section, taken in (("groups", holders), ("tenants", holders), ("plans", {})):
        if not isinstance(entries := tables.get(section), dict):
            continue
        _check_count(section, len(entries))
        tables[section] = {}
        for written, table in entries.items():
            place = (section, written)
            try:
                name = read_name(written)
            except ValueError as error:
                raise SettingError(place, str(error)) from None
            if (first := taken.setdefault(fold(name), place)) != place:
                relation = "is also" if first[1] == written else "differs only by case or Unicode form from"
                raise SettingError(place, f"this name {relation} that of {setting_path(first)}")
            tables[section][name] = table


def _describe(details: ErrorDetails) -> str:
    path, kind = details["loc"], details["type"]
    if kind == "extra_forbidden":
        cause = _unknown_setting(path)
    else:
        cause = _CAUSES.get(kind) or details["msg"].removeprefix("Value error, ")
        if kind == "value_error" and path[-1] == "digest":
            path = path[:-1]
    return f"{setting_path(path)}: {cause.replace('Input should', 'must')}"


def _unknown_setting(path: tuple[str | int, ...]) -> str:
    table: type[schema.Table] = schema.Document
    if len(path) > 1:
        in_key = isinstance(path[-2], int) and path[0] != "public_prefixes"
        table = schema.Key if in_key else _TABLES[str(path[0])]
    setting, known = str(path[-1])[:64].lower(), sorted(table.model_fields)
    if near := difflib.get_close_matches(setting, known, n=1):
        return f"unknown setting; did you mean {near[0]}?"
    if setting in schema.Document.model_fields:
        return "unknown setting here; it belongs at the top of the file, above the first table"
    return f"unknown setting; the choices here are {', '.join(known)}"
