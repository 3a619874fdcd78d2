"""Changing a policy file under a lock: wholly or not at all, and with the rest of its text left as it is."""

import contextlib
import fcntl
import functools
import os
import re
import secrets
import stat
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Table

from kvguard.policy.cuts import END_LINE, ends_with_end_line
from kvguard.policy.keys import index_keys
from kvguard.policy.lookalikes import Lookalikes
from kvguard.policy.parsing import parse, parse_toml, read_tables
from kvguard.policy.reading import (
    blame,
    check_size,
    collector_paused,
    decode,
    encoding_of,
    read_bytes,
    redact,
)
from kvguard.policy.salvage import dotted_key
from kvguard.policy.schema import Document
from kvguard.policy.tenants import Roster
from kvguard.policy.values import compose

_SCRATCH = re.compile(r"\.kvguard-[a-z0-9_]{8}")
_HEADER = re.compile(r"^[ \t]*\[", re.MULTILINE)
_ACL = "system.posix_acl_access"
_REMOVED = secrets.token_hex(16)
_UNEDITABLE = "this change cannot be made safely in the way the file is laid out; make it by hand"

T = TypeVar("T")


def read_document(path: Path) -> Document:
    with blame(path):
        return _validate(parse_toml(decode(read_bytes(path))))


class Draft:
    """A policy file that is being edited. A `path` names a table, from the top of the file.

    Each change is made twice, to the text and to plain data, and the text must then parse to that data.
    So an unusual layout can make an edit fail, but cannot make it land in another tenant's table.
    """

    def __init__(self, text: str) -> None:
        self.marks_end = ends_with_end_line(text)
        """Whether the file gets the end line, which has to stay last."""
        self.text = text.rstrip().removesuffix(END_LINE) if self.marks_end else text
        self.tables = parse_toml(text)
        self.mistakes: str | None = None
        """What keeps the file from loading, after the change."""

    @functools.cached_property
    def document(self) -> Document:
        """The validated policy, as it was when this was first read."""
        return _validate(self.tables)

    def change(self, path: tuple[str, ...], edit: Callable[[Any], object]) -> None:
        """Calls `edit` with the table at `path`."""
        with self._layout(path) as layout:
            for root in (self.tables, layout):
                edit(_descend(root, path))

    def add_table(self, path: tuple[str, ...], settings: dict[str, Any]) -> None:
        parent = self.tables
        for name in path[:-1]:
            parent = parent.setdefault(name, {})
        parent[path[-1]] = settings
        self.text = self.text.rstrip("\n") + f"\n\n{_header(path)}\n{tomlkit.dumps(settings)}"

    def remove_table(self, path: tuple[str, ...]) -> None:
        with self._layout(path) as layout:
            parent = _descend(layout, path[:-1])
            name = _spelling(parent, path[-1])
            _hollow(parent, name)
        del _descend(self.tables, path[:-1])[name]

    def remove_item(self, path: tuple[str, ...], setting: str, index: int) -> None:
        with self._layout(path) as layout:
            _hollow(_descend(layout, path)[setting], index)
        remaining = _descend(self.tables, path)[setting]
        del remaining[index]
        # A list that is written as [[tables]] vanishes with the last of them.
        if not remaining:
            self.change(path, lambda table: table.setdefault(setting, []))

    def verify(self, despite_mistakes: bool) -> None:
        if self.marks_end:
            self.text = self.text.rstrip() + f"\n\n{END_LINE}\n"
        try:
            written = tomllib.loads(self.text)
        except ValueError:
            raise ValueError(_UNEDITABLE) from None
        if {"tenants": {}} | written != {"tenants": {}} | self.tables:
            raise ValueError(_UNEDITABLE)
        try:
            _validate(written)
        except ValueError as error:
            if not despite_mistakes:
                raise
            self.mistakes = redact(str(error))

    @contextlib.contextmanager
    def _layout(self, path: tuple[str, ...]) -> Iterator[tomlkit.TOMLDocument]:
        if not self.text.endswith("\n"):
            self.text += "\n"
        spans = self._spans(path)
        layout = tomlkit.parse("".join(self.text[start:end] for start, end in spans))
        yield layout
        # Each section returns to its place, and the last place also takes those that are new.
        edited = layout.as_string()
        places = [0, *(header.start() for header in _HEADER.finditer(edited, 1))]
        for index, (start, end) in reversed(list(enumerate(spans))):
            at = places[index] if index < len(places) else len(edited)
            edited, section = edited[:at], edited[at:]
            kept = "\n".join(line for line in section.split("\n") if _REMOVED not in line)
            self.text = self.text[:start] + kept + self.text[end:]

    def _spans(self, path: tuple[str, ...]) -> list[tuple[int, int]]:
        """The parts of the text to edit: if possible, only the sections of the table and its sub-tables.

        Given more, tomlkit takes minutes on a large file, moves scattered tables and drops their comments.
        """
        spans = [_section_at(self.text, start) for start in (_headers_of(self.text, path) if path else [0])]
        with contextlib.suppress(ValueError, StopIteration):
            found = _descend(tomllib.loads("".join(self.text[start:end] for start, end in spans)), path)
            table = _descend(self.tables, path)
            # At the top of the file only lists of keys are edited, and those may be written as [[tables]].
            if (found == table) if path else all(name in found for name in table if name.endswith("_keys")):
                return spans
        return [(0, len(self.text))]


def edit(
    path: Path,
    change: Callable[[Draft], T],
    *,
    tenant: str | None = None,
    digest_start: str | None = None,
    despite_mistakes: bool = False,
) -> tuple[T, str | None]:
    """Returns what `change` returns, and the mistakes that keep the edited file from loading.

    Keeps the file's encoding, line ends, permissions and owner, and writes through a symlink. An edit that
    only tightens may be made `despite_mistakes`, since a server takes it from such a file too.

    `change` may first be given an excerpt, and then the whole file. So it must change only the draft, and
    depend on no tenant but `tenant` and the holders of the keys with this `digest_start`.
    """
    with blame(path), _locked(path) as target, collector_paused():
        before = read_bytes(target)
        text = decode(before)
        line_end = "\r\n" if "\r" in text and 2 * text.count("\r\n") > text.count("\n") else "\n"
        # A doubled carriage return is a mistake to a server, and must not turn into a valid line end here.
        if "\r\r\n" not in text:
            text = text.replace("\r\n", "\n")
        edited = _edit_excerpt(Lookalikes.find(text, tenant, digest_start), change)
        result, text, mistakes = edited or _edit_text(text, change, despite_mistakes)
        mark, encoding = encoding_of(before)
        after = mark + text.replace("\n", line_end).encode(encoding)
        check_size(after)
        if after != before:
            _replace(target, after)
    return result, mistakes


def _edit_text(text: str, change: Callable[[Draft], T], despite_mistakes: bool) -> tuple[T, str, str | None]:
    try:
        draft = Draft(text)
    except ValueError as error:
        raise ValueError(f"{error}\nnothing was changed; mend that, or make the change by hand") from None
    try:
        result = change(draft)
    except TOMLKitError:
        raise ValueError(_UNEDITABLE) from None
    draft.verify(despite_mistakes)
    return result, draft.text, draft.mistakes


def _edit_excerpt(aside: Lookalikes | None, change: Callable[[Draft], T]) -> tuple[T, str, None] | None:
    """None unless the file is valid before and after the change, so every error is the whole file's."""
    with contextlib.suppress(ValueError):
        if aside is not None and aside.fit(_validate(parse_toml(aside.excerpt))):
            result, excerpt, _ = _edit_text(aside.excerpt, change, despite_mistakes=False)
            if aside.fit(parse(excerpt)) and (text := aside.put_back(excerpt)) is not None:
                return result, text, None
    return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[Path]:
    while True:
        target = Path(os.path.realpath(path))
        with target.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The editor that we waited for has put a new file in place, and that is the one to lock.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield target
                return


def _replace(target: Path, content: bytes) -> None:
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        # Every editor holds the folder's lock while it has a scratch file, so any that is there now was
        # left by one that was killed. On a file system that cannot lock a folder, they stay.
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
            for name in filter(_SCRATCH.fullmatch, os.listdir(folder)):
                if name != target.name:
                    os.unlink(name, dir_fd=folder)
        _write_beside(target, content)
        os.fsync(folder)  # A revocation must not be undone by a power cut.
    finally:
        os.close(folder)


def _write_beside(target: Path, content: bytes) -> None:
    status = target.stat()
    descriptor, scratch = tempfile.mkstemp(dir=target.parent, prefix=".kvguard-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            # A server may read the file by its access control list. Most files have none.
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    os.setxattr(descriptor, _ACL, os.getxattr(target, _ACL))
            # Only root may give a file away, but a member of its group may keep the group.
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, -1, status.st_gid)
                os.fchown(descriptor, status.st_uid, -1)
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            os.fsync(descriptor)
        os.replace(scratch, target)
    finally:
        Path(scratch).unlink(missing_ok=True)


def _headers_of(text: str, path: tuple[str, ...]) -> Iterator[int]:
    """The offsets of the lines that look like a header of this table or of one below it."""
    for line in re.finditer(rf"\n([ \t]*\[.*?(?<![\w-]){re.escape(path[-1])}(?![\w-]).*)", text):
        if (dotted_key(line[1]) or ())[: len(path)] == path:
            yield line.start(1)


def _section_at(text: str, start: int) -> tuple[int, int]:
    """Up to the next header, less the blank lines and comments above that, which are the next table's."""
    following = _HEADER.search(text, start + 1)
    lines = text[start : following.start() if following else None].split("\n")[:-1]
    while lines and lines[-1].lstrip()[:1] in ("", "#"):
        lines.pop()
    return start, start + sum(len(line) + 1 for line in lines)


def _hollow(parent: Any, entry: str | int) -> None:
    """To tomlkit, the comment above the next table is part of this one.

    So a table is emptied and not deleted, and its header is marked for removal from the text.
    """
    item = parent[entry]
    if isinstance(item, AoT):
        for index in range(len(item)):
            _hollow(item, index)
    elif isinstance(item, Table) and not item.is_super_table():
        for setting in list(item):
            _hollow(item, setting)
        item.comment(_REMOVED)
    else:
        del parent[entry]


def _validate(tables: dict[str, Any]) -> Document:
    """All that loading checks except the secret, which whoever edits a policy need not have."""
    document = read_tables(tables)
    Roster(document)
    index_keys(document)
    return document


def _header(path: tuple[str, ...]) -> str:
    return "[" + ".".join(tomlkit.key(name).as_string() for name in path) + "]"


def _spelling(table: Any, name: str) -> str:
    """The file may hold a name in another Unicode form."""
    return name if name in table else next(written for written in table if compose(written) == name)


def _descend(table: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        table = table[_spelling(table, name)]
    return table
