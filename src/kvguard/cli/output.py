"""Results go to standard output and remarks to standard error. Both are plain: a name is never markup."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len


def remark(text: str) -> None:
    print(text, file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Columns that are empty in every row are left out."""
    if not rows:
        return
    columns = [[name, *(_cell(row[name]) for row in rows)] for name in rows[0]]
    padded = []
    for column in columns:
        if any(cell != "-" for cell in column[1:]):
            width = max(map(cell_len, column))
            padded.append([cell + " " * (width - cell_len(cell)) for cell in column])
    print("\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True)))


def _cell(value: object) -> str:
    if value is None or value is False or value == []:
        return "-"
    if value is True:
        return "yes"
    if isinstance(value, float):
        return f"{value:.12g}"
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if text.isprintable() else json.dumps(text)
