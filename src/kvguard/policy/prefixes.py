"""The public prefixes as the policy declares them, with the tool definitions that they name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvguard.policy.reading import cause_of, decode, read_bytes
from kvguard.policy.schema import PrefixTable
from kvguard.policy.values import SettingError, fold

_TOOL = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True, slots=True)
class PublicPrefix:
    """Either a chat's start, of `system`, `tools` or both, or else one of `text` and `token_ids`."""

    name: str
    system: str | None = None
    text: str | None = None
    token_ids: tuple[int, ...] | None = None
    tools: str | None = field(default=None, repr=False)
    """As JSON text. A chat template writes keys in the order that they have, so a new order is a change."""


def read_prefixes(tables: Sequence[PrefixTable], folder: Path) -> tuple[PublicPrefix, ...]:
    prefixes: dict[str, PublicPrefix] = {}
    for index, table in enumerate(tables):
        if fold(table.name) in prefixes:
            raise SettingError(("public_prefixes", index, "name"), "an earlier prefix has this name")
        token_ids = None if table.token_ids is None else tuple(table.token_ids)
        try:
            tools = None if table.tools_file is None else read_tools(folder / table.tools_file)
        except (OSError, ValueError) as error:
            cause = f"{folder / str(table.tools_file)}: {cause_of(error)}"
            raise SettingError(("public_prefixes", index, "tools_file"), cause) from None
        prefixes[fold(table.name)] = PublicPrefix(table.name, table.system, table.text, token_ids, tools)
    return tuple(prefixes.values())


def read_tools(path: Path) -> str:
    """The file holds a request's `tools`, alone or in an object under that name."""
    try:
        tools = json.loads(decode(read_bytes(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if isinstance(tools, dict):
        tools = tools.get("tools")
    if not isinstance(tools, list) or not tools:
        raise ValueError(f"must hold a list of tools in OpenAI's format, each like {_TOOL}")
    for number, tool in enumerate(tools, 1):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"tool {number} is not in OpenAI's format, {_TOOL}")
    return json.dumps(tools)
