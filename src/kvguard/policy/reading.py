"""Reading the policy file and the secret, as editors and secret stores really save them."""

import codecs
import gc
import itertools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvguard.errors import PolicyError
from kvguard.policy.keyring import MIN_SECRET_BYTES
from kvguard.policy.values import SettingError

SECRET_VARIABLE = "KVGUARD_SECRET"
MAX_FILE_BYTES = 32 * 2**20

_MANY_OBJECTS = 50_000
_THAW_EVERY = 16
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SECRET_LIKE = re.compile(r"kvg_[\w-]{16,}|[0-9A-Fa-f]{48,}")

_freezes = itertools.count(1)


def redact(text: str) -> str:
    """A key or a secret pasted where a name or a path belongs would otherwise come back in the error."""
    return _SECRET_LIKE.sub("<hidden>", text)


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Turns a failure to read or accept a file into a PolicyError that names it."""
    try:
        yield
    except (OSError, ValueError) as error:
        lines = redact(cause_of(error)).split("\n")
        raise PolicyError("\n".join(f"{path}: {line}" for line in lines)) from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """A large policy is millions of objects and no cycle, which the collector would walk again and again."""
    running = gc.isenabled()
    # Only a caller that will end the pause may start it: another thread's pause can end at any moment.
    if running:
        gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


@contextmanager
def kept_from_collector() -> Iterator[None]:
    """For making what may be a great many lasting objects, with no cycle among them, in a running server.

    A collection that walks them would stall every thread. So they are frozen, as SGLang freezes all that it
    has after its warm-up. Their reference counts still free them. The cycles of requests are frozen with
    them, and only a collection of everything frees those, so one freeze in `_THAW_EVERY` pays for that stall.
    Nothing is frozen for a few objects, or after an error, which may recur at every poll.
    """
    with collector_paused():
        yield
        if gc.get_count()[0] > _MANY_OBJECTS:
            if next(_freezes) % _THAW_EVERY == 0:
                gc.unfreeze()
                gc.collect()
            gc.freeze()


def read_bytes(path: Path) -> bytes:
    # Opening a pipe would block, and a reload could not read it again.
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("not a regular file")
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    check_size(content)
    return content


def check_size(content: bytes) -> None:
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def encoding_of(content: bytes) -> tuple[bytes, str]:
    """The byte order mark, which may be empty, and the encoding of what follows it."""
    return next((pair for pair in _BYTE_ORDER_MARKS.items() if content.startswith(pair[0])), (b"", "utf-8"))


def decode(content: bytes) -> str:
    mark, encoding = encoding_of(content)
    try:
        return content[len(mark) :].decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, len(mark) + error.start) + 1
    raise ValueError(f"line {line} is not valid {encoding.upper()}; save the file as UTF-8")


def decode_loosely(content: bytes) -> str:
    """Whatever can be read, with plain line ends. A crash can leave zeros in place of a file's end."""
    mark, encoding = encoding_of(content)
    text = content[len(mark) :].decode(encoding, "ignore").replace("\0", "")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_secret(secret_path: Path | None) -> bytes:
    if SECRET_VARIABLE in os.environ:
        try:
            return _parse_secret(os.environ[SECRET_VARIABLE])
        except ValueError as error:
            raise SettingError([SECRET_VARIABLE], str(error)) from None
    if secret_path is None:
        raise SettingError(["secret_file"], f"is required unless {SECRET_VARIABLE} is set")
    try:
        return _parse_secret(decode(read_bytes(secret_path)))
    except (OSError, ValueError) as error:
        raise SettingError(["secret_file"], f"{secret_path}: {cause_of(error)}") from None


def _parse_secret(text: str) -> bytes:
    try:
        secret = bytes.fromhex("".join(text.split()))
    except ValueError:
        raise ValueError("the secret must be hex, two digits a byte") from None
    if len(secret) < MIN_SECRET_BYTES:
        raise ValueError(f"the secret is too short: {len(secret)} bytes, and it needs {MIN_SECRET_BYTES}")
    return secret


def cause_of(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
