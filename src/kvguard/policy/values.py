"""Readers for a policy's single values. No error repeats the value, which may be a misplaced secret."""

import json
import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, date, datetime

from kvguard.policy.namespace import RESERVED_PREFIX

MAX_NAME_LENGTH = 128

_MAX_SECONDS = 100 * 365 * 86400
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?(ms|s|m|h|d) ?")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_BARE = re.compile(r"[A-Za-z0-9_-]+")
# Controls, surrogates and line breaks: none survives a header, a log line or a label.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})


class SettingError(ValueError):
    """A fault at one place in a policy. The loader adds the file and raises PolicyError."""

    def __init__(self, path: Sequence[str | int], cause: str) -> None:
        super().__init__(f"{setting_path(path)}: {cause}")


def setting_path(path: Sequence[str | int]) -> str:
    shown = ""
    for part in path:
        if isinstance(part, int):
            shown += f"[{part}]"
            continue
        short = part if len(part) <= MAX_NAME_LENGTH else part[:16] + "..."
        quoted = short if _BARE.fullmatch(short) else json.dumps(short, ensure_ascii=not short.isprintable())
        shown += f".{quoted}" if shown else quoted
    return shown


def compose(name: str) -> str:
    """Unicode's composed form, the only one in which kvguard uses a name."""
    return unicodedata.normalize("NFC", name)


def read_name(name: str) -> str:
    # No character decomposes into more than four, so a long name is refused before it is normalised.
    if len(name) <= 4 * MAX_NAME_LENGTH:
        name = compose(name)
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a name has 1 to {MAX_NAME_LENGTH} characters")
    if not name.isprintable() and any(unicodedata.category(c) in _UNSAFE_CATEGORIES for c in name):
        raise ValueError("a name cannot hold control characters")
    if name != name.strip():
        raise ValueError("a name cannot start or end with a space")
    if name.startswith(RESERVED_PREFIX):
        raise ValueError(f'names that start with "{RESERVED_PREFIX}" are reserved')
    return name


def fold(name: str) -> str:
    """Equal for names that differ only by case or Unicode form."""
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())


def read_digest(text: str) -> str:
    digest = text.strip().lower()
    if _DIGEST.fullmatch(digest):
        return digest
    if digest.startswith("sha256:"):
        raise ValueError('a digest is "sha256:" and 64 hex digits')
    raise ValueError('looks like a key in clear; list its digest, "sha256:<hex>", or use `kvguard key add`')


def read_duration(value: object) -> float:
    """Seconds, from a number of seconds or from text such as "90s" or "1h30m"."""
    if isinstance(value, str) and 0 < len(value) <= 64 and not _DURATION_PART.sub("", value):
        value = sum(float(number) * _UNITS[unit] for number, unit in _DURATION_PART.findall(value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError('must be a duration such as "30s", "10m", "1h30m" or "7d"')
    if not 0 < value <= _MAX_SECONDS:
        raise ValueError("must be above zero and at most 100 years")
    return float(value)


def read_moment(value: object) -> float:
    """Seconds since 1970. A bare date is the start of that day in UTC."""
    if isinstance(value, str):
        try:
            value = date.fromisoformat(value) if len(value) <= 10 else datetime.fromisoformat(value)
        except ValueError:
            value = None
    if isinstance(value, datetime):
        if value.tzinfo is None:
            raise ValueError("needs a time zone, as in 2030-01-31T12:00:00Z")
        return value.timestamp()
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    raise ValueError("must be a date, or a time such as 2030-01-31T12:00:00Z")
