"""Changing a policy file under a lock: wholly or not at all, and with the rest of its text left as it is."""

import contextlib
import fcntl
import os
import secrets
import stat
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Table

from kvguard.policy.keys import index_keys
from kvguard.policy.parsing import parse
from kvguard.policy.reading import blame, check_size, decode, encoding_of, read_bytes
from kvguard.policy.schema import Document
from kvguard.policy.tenants import Roster
from kvguard.policy.values import compose

_UNEDITABLE = "this change cannot be made safely in the way the file is laid out; make it by hand"


def validate(text: str) -> Document:
    """All that loading checks except the secret, which whoever edits a policy need not have."""
    document = parse(text)
    Roster(document)
    index_keys(document)
    return document


def read_document(path: Path) -> Document:
    with blame(path):
        return validate(decode(read_bytes(path)))


class Draft:
    """`document` is the policy as it was read.

    Each change is made twice, to the text and to plain data, and the text must then parse to that data.
    So an unusual layout can make an edit fail, but cannot make it land in another tenant's table.
    """

    def __init__(self, text: str) -> None:
        self.document = validate(text)
        self.text = text
        self._expected = tomllib.loads(text)

    def change(self, path: tuple[str, ...], edit: Callable[[Any], object]) -> None:
        """Calls `edit` with the table at `path`."""
        layout = tomlkit.parse(self.text)
        for root in (self._expected, layout):
            edit(_descend(root, path))
        self.text = layout.as_string()

    def add_table(self, path: tuple[str, ...], settings: dict[str, Any]) -> None:
        parent = self._expected
        for name in path[:-1]:
            parent = parent.setdefault(name, {})
        parent[path[-1]] = settings
        header = ".".join(tomlkit.key(name).as_string() for name in path)
        self.text = self.text.rstrip("\n") + f"\n\n[{header}]\n{tomlkit.dumps(settings)}"

    def remove_table(self, path: tuple[str, ...]) -> None:
        """To tomlkit, the comment above the next table is part of this one, so comment lines all stay."""
        expected = _descend(self._expected, path[:-1])
        name = _spelling(expected, path[-1])
        del expected[name]
        layout = tomlkit.parse(self.text)
        parent = _descend(layout, path[:-1])
        table, mark = parent[name], secrets.token_hex(16)
        if isinstance(table, Table) and not table.is_super_table():
            for setting in list(table):
                del table[setting]
            table.comment(mark)
        else:
            del parent[name]
        self.text = "\n".join(line for line in layout.as_string().split("\n") if mark not in line)

    def verify(self) -> None:
        try:
            written = tomllib.loads(self.text)
        except ValueError:
            raise ValueError(_UNEDITABLE) from None
        if {"tenants": {}} | written != {"tenants": {}} | self._expected:
            raise ValueError(_UNEDITABLE)
        validate(self.text)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Draft]:
    """Keeps the file's encoding, line ends, mode and owner, and writes through a symlink."""
    with blame(path), _locked(path) as target:
        before = read_bytes(target)
        text = decode(before)
        draft = Draft(text.replace("\r\n", "\n"))
        try:
            yield draft
        except TOMLKitError:
            raise ValueError(_UNEDITABLE) from None
        draft.verify()
        line_end = "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
        mark, encoding = encoding_of(before)
        after = mark + draft.text.replace("\n", line_end).encode(encoding)
        check_size(after)
        if after != before:
            _replace(target, after)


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
    status = target.stat()
    descriptor, scratch = tempfile.mkstemp(dir=target.parent, prefix=".kvguard-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            # Only root may give a file away, but a member of its group may keep the group.
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, -1, status.st_gid)
                os.fchown(descriptor, status.st_uid, -1)
            os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            os.fsync(descriptor)
        os.replace(scratch, target)
    finally:
        Path(scratch).unlink(missing_ok=True)
    # A revocation must not be undone by a power cut.
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _spelling(table: Any, name: str) -> str:
    """The file may hold a name in another Unicode form."""
    return name if name in table else next(written for written in table if compose(written) == name)


def _descend(table: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        table = table[_spelling(table, name)]
    return table
