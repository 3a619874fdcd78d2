"""Searching with a tenant's pattern, in Python's syntax and with Python's meaning, in bounded time.

RE2 reads `\\w`, `\\b`, `$` and case differently from Python, so it is never given the pattern itself. Python
parses that and says which characters each class holds. Characters that no class tells apart become one byte,
and RE2 searches those bytes. What RE2 lacks goes to the `regex` package, which takes a time limit.
"""

import importlib
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import re2
import regex

MAX_PATTERN_BYTES = 256
MAX_DISTINCT_CHARACTERS = 2**14
MAX_TOTAL_CHARACTERS = 2**18
MAX_EXPANDED = 100_000
MAX_RANGE_WIDTH = 2**19

_parser: Any = importlib.import_module("re._parser")
_compiler: Any = importlib.import_module("re._compiler")

_Tree = Iterable[tuple[object, Any]]
"""A pattern as Python parses it: pairs of an operator and its operands, of which each has its own kind."""

_ATOMS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = {"MAX_REPEAT": "", "MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_ANCHORS = {
    "AT_BEGINNING_STRING": r"\A",
    "AT_END_STRING": r"(?-m:$)",
    "AT_BOUNDARY": r"\b",
    "AT_NON_BOUNDARY": r"\B",
}
_WORD_BYTES = [byte for byte in range(128) if re.match(r"\w", chr(byte))]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _WORD_BYTES and byte != ord("\n")]
_COMMON = "".join(map(chr, range(32, 127))) + "\n"
_RE2_STEPS = 20_000_000
"""RE2 cannot be interrupted, so it gets no search whose worst case, program times text, is above this."""


class PatternError(ValueError):
    """The message is for the client, and never quotes the pattern."""


class _Untranslatable(Exception):
    pass


def check_patterns(patterns: Iterable[object]) -> None:
    """Raise unless all of one request's patterns are valid, and quick to compile."""
    seen: set[str] = set()
    size = distinct = expanded = width = 0
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise PatternError("must be text, or a list of texts")
        size += len(pattern) + 1
        distinct += 0 if pattern in seen else len(pattern) + 1
        if len(pattern) > MAX_PATTERN_BYTES:
            raise PatternError(f"may have at most {MAX_PATTERN_BYTES} bytes in a pattern")
        if size > MAX_TOTAL_CHARACTERS or distinct > MAX_DISTINCT_CHARACTERS:
            raise PatternError(
                f"may have {MAX_TOTAL_CHARACTERS} characters in a batch, "
                f"and {MAX_DISTINCT_CHARACTERS} in its different patterns"
            )
        if pattern in seen:
            continue
        seen.add(pattern)
        try:
            pattern.encode()
            tree = _parser.parse(pattern)
            expanded = max(expanded, _expanded(tree))
            width += sum(_range_widths(tree))
            if expanded <= MAX_EXPANDED and width <= MAX_RANGE_WIDTH:
                _compiler.compile(tree)
                continue
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise PatternError(f"is not valid: {getattr(error, 'msg', type(error).__name__)!a}") from None
        raise PatternError(
            f"may repeat to at most {MAX_EXPANDED} characters, and span {MAX_RANGE_WIDTH} in its ranges"
        )


class Pattern:
    """A pattern that has passed `check_patterns`. It compiles as it meets new kinds of character."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._tree = _parser.parse(source)
        self._shortest = self._tree.getwidth()[0]
        self._atoms: dict[tuple[str, int], re.Pattern[str]] = {}
        self._meanings: dict[str, bool] = {}
        self._kinds: dict[tuple[bool, ...], int] = {}
        self._bytes: dict[int, int] = {}
        self._members: dict[int, str] = {}
        self._programs: dict[str, Any] = {}
        self._translates: bool | None = None
        self._deadline = 0.0

    def search(self, text: str, deadline: float) -> bool:
        """Whether it matches anywhere. Raise TimeoutError once `time.thread_time()` passes the deadline."""
        if len(text) < self._shortest:
            return False
        self._deadline = deadline
        if self._translates is not False:
            try:
                return self._search_bytes(self._encode(text))
            except _Untranslatable:
                self._translates = False
        return self._search_timed("source", text)

    def _search_bytes(self, data: bytes) -> bool:
        if "re2" not in self._programs:
            self._programs["re2"] = _linear(self._emit(self._tree, self._tree.state.flags))
        program = self._programs["re2"]
        self._time_left()
        if program is not None and program.programsize * len(data) <= _RE2_STEPS:
            return program.search(data) is not None
        return self._search_timed("bytes", data)

    def _search_timed(self, form: str, text: str | bytes) -> bool:
        if form not in self._programs:
            self._time_left()
            source = (
                self._source if form == "source" else self._emit(self._tree, self._tree.state.flags, True)
            )
            given = source if form == "source" else source.encode()
            try:
                self._programs[form] = regex.compile(given, regex.VERSION0, cache_pattern=False)
            except (regex.error, RecursionError, OverflowError):
                raise PatternError("uses syntax that cannot be matched in bounded time") from None
        return self._programs[form].search(text, timeout=self._time_left()) is not None

    def _encode(self, text: str) -> bytes:
        if self._translates is None:
            self._emit(self._tree, self._tree.state.flags)  # finds the atoms, and what the anchors mean
            for character in _COMMON:
                self._learn(character)
            self._translates = True
        if not text.isascii() or not text.isprintable():
            for character in set(text):
                if ord(character) not in self._bytes:
                    self._learn(character)
        data = text.translate(self._bytes).encode("latin-1")
        if self._meanings.get("lines") is False and text.endswith("\n"):
            # Byte 10 is where `$` matches. Outside multiline mode, only a final newline is such a place.
            return data[:-1] + b"\n"
        return data

    def _learn(self, character: str) -> None:
        self._time_left()
        word = re.match(r"\w", character, re.ASCII if self._meanings.get("ascii") else 0) is not None
        breaks = character == "\n" and self._meanings.get("lines", False)
        kind = (word, breaks, *(atom.match(character) is not None for atom in self._atoms.values()))
        if kind not in self._kinds:
            pool = [ord("\n")] if breaks else _WORD_BYTES if word else _OTHER_BYTES
            byte = next((byte for byte in pool if byte not in self._members), None)
            if byte is None:
                raise _Untranslatable
            self._kinds[kind], self._members[byte] = byte, character
            self._programs.clear()
        self._bytes[ord(character)] = self._kinds[kind]

    def _emit(self, tree: _Tree, flags: int, timed: bool = False) -> str:
        return "".join(self._emit_node(op, value, flags, timed) for op, value in tree)

    def _emit_node(self, op: object, value: Any, flags: int, timed: bool) -> str:
        name = str(op)
        if name in _ATOMS:
            return self._emit_class(op, value, flags)
        if name == "AT":
            return self._emit_anchor(str(value), flags, timed)
        if name == "BRANCH":
            return f"(?:{'|'.join(self._emit(branch, flags, timed) for branch in value[1])})"
        if name == "SUBPATTERN":
            _, added, removed, inner = value
            return f"(?:{self._emit(inner, _compiler._combine_flags(flags, added, removed), timed)})"
        if name in _REPEATS:
            least, most, inner = value
            count = f"{least},{'' if most == _parser.MAXREPEAT else most}"
            return f"(?:{self._emit(inner, flags, timed)}){{{count}}}{_REPEATS[name]}"
        if name in ("ASSERT", "ASSERT_NOT"):
            side, sense = "<" * (value[0] < 0), "=" if name == "ASSERT" else "!"
            return f"(?{side}{sense}{self._emit(value[1], flags, timed)})"
        if name == "ATOMIC_GROUP":
            return f"(?>{self._emit(value, flags, timed)})"
        raise _Untranslatable  # a backreference needs the characters themselves

    def _emit_class(self, op: object, value: object, flags: int) -> str:
        self._time_left()
        if (key := (repr((op, value)), flags)) not in self._atoms:
            state = _parser.State()
            state.flags = flags
            self._atoms[key] = _compiler.compile(_parser.SubPattern(state, [(op, value)]))
        members = {ord("\n"): "\n"} | self._members
        held = "".join(f"\\x{byte:02x}" for byte, member in members.items() if self._atoms[key].match(member))
        return f"[{held}]" if held else r"(?:\b\B)"

    def _emit_anchor(self, name: str, flags: int, timed: bool) -> str:
        lines = bool(flags & re.MULTILINE)
        if name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
            self._agree("ascii", bool(flags & re.ASCII))
        elif name == "AT_END" or (name == "AT_BEGINNING" and lines):
            self._agree("lines", lines)
            return "(?m:$)" if name == "AT_END" else "(?m:^)"
        elif name == "AT_END_STRING" and timed:
            return r"\Z"
        return _ANCHORS.get(name, r"\A")

    def _agree(self, meaning: str, value: bool) -> None:
        """Raise if the pattern mixes two meanings of a line's end or of a word. The bytes encode one."""
        if self._meanings.setdefault(meaning, value) != value:
            raise _Untranslatable

    def _time_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left


def _linear(source: str) -> Any:
    """Return RE2's program, or None where it lacks the syntax or the room."""
    # RE2 would read a repeat count of ten digits as literal text.
    if re.search(r"\d{5}", source):
        return None
    options = re2.Options()
    options.encoding, options.log_errors, options.max_mem = re2.Options.Encoding.LATIN1, False, 2**20
    try:
        # Not `re2.compile`, whose cache all tenants would share.
        return re2._Regexp(source.encode(), options)
    except re2.error:
        return None


def _children(value: object) -> Iterator[_Tree]:
    if isinstance(value, _parser.SubPattern):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _children(part)


def _expanded(tree: _Tree) -> int:
    """Its size with each repeat written out as often as it must match, as `regex` compiles it."""
    total = 0
    for op, value in tree:
        inner = sum(map(_expanded, _children(value))) or 1
        repeated = str(op) in _REPEATS and value[0]
        total += inner * (value[0] + (value[1] != value[0]) if repeated else 1)
    return total


def _range_widths(tree: _Tree) -> Iterator[int]:
    """Python compiles a range one character at a time, up to U+FFFF."""
    for op, value in tree:
        if str(op) == "IN":
            yield from (max(0, min(v[1], 0xFFFF) - v[0]) for kind, v in value if str(kind) == "RANGE")
        for child in _children(value):
            yield from _range_widths(child)
