"""Cuts a policy's text at its tenants' headers, so that a large file can be read without most of them.

In TOML a line that starts with `[tenants.` is a header, unless it lies in a multi-line string. A *plain*
table has no triple quote, so it opens no such string, and no second header, so it sets nothing outside its
tenant. If every other part *stands alone*, then each cut is at a real header, and leaving out plain tables
takes away their tenants and changes nothing else.
"""

import re
from collections.abc import Iterable

from kvguard.policy.salvage import read_toml

CUT = "\n[tenants."

_SMALL = 2**16
_HEADER = re.compile(r"\n[ \t]*\[")


def cut(text: str) -> tuple[str, list[str]]:
    """The head, and then the tables. Each runs from its tenant's name up to the next tenant's header."""
    tables = text.split(CUT)
    return tables.pop(0), tables


def join(head: str, tables: Iterable[str]) -> str:
    return CUT.join([head, *tables])


def is_worthwhile(excerpt_size: int, file_size: int) -> bool:
    """An excerpt is parsed several times, so a large one would take longer than the whole file."""
    return excerpt_size <= max(_SMALL, file_size // 5)


def is_plain(table: str) -> bool:
    return '"""' not in table and "'''" not in table and _HEADER.search(table) is None


def stand_alone(head: str, tables: Iterable[str]) -> bool:
    """Whether each part is complete TOML, with no tenant in the head and exactly one in each table."""
    return _count_tenants(head) == 0 and all(_count_tenants(CUT + table) == 1 for table in tables)


def name_in(table: str) -> str:
    """Right for a name as kvguard writes it. Use it only where a wrong one leads to a full load."""
    return table.partition("]")[0].strip('"')


def anonymous_in(head: str) -> str | None:
    """The tenant without which an excerpt would not load."""
    name = (read_toml(f"{head}\n") or {}).get("anonymous_tenant")
    return name if isinstance(name, str) else None


def _count_tenants(part: str) -> int | None:
    if (written := read_toml(f"{part}\n")) is None:
        return None
    tenants = written.get("tenants", {})
    return len(tenants) if isinstance(tenants, dict) else None
