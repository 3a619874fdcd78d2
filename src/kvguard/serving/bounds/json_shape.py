"""Limits on the shape of JSON, checked while it arrives. Each value costs time and memory to parse."""

import re

MAX_DEPTH = 128
MAX_VALUES = 2**21
MAX_PARTS = 2**18
"""Strings, keys, arrays and objects: what costs the most to parse and to validate."""
MAX_ITEMS = 2**18
"""In one array or object."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_STRUCTURE = re.compile(rb",+|.")


class ShapeError(ValueError):
    """The message states the limit."""


class JsonShape:
    """Counts what lies outside strings. It does not validate: what is not JSON fails in the parser."""

    def __init__(self, prompt_tokens: int) -> None:
        """The limits rise with `prompt_tokens`, so that the longest prompt passes in any form."""
        self._max_values = max(MAX_VALUES, 2 * prompt_tokens)
        self._max_items = max(MAX_ITEMS, prompt_tokens)
        self._max_parts = max(MAX_PARTS, prompt_tokens // 2)
        self._quotes = self._containers = self._commas = 0
        self._open: list[int] = []
        self._backslash = self._unfollowed = b""

    @property
    def parts(self) -> int:
        return self._quotes // 2 + self._containers

    def feed(self, chunk: bytes) -> None:
        """Raises ShapeError. The work is linear in the chunk's length."""
        chunk, self._backslash = self._backslash + chunk, b""
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._backslash = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2]).translate(None, _NOT_STRUCTURE)
        self._quotes += len(pieces) - 1
        self._commas += outside.count(b",")
        self._containers += outside.count(b"[") + outside.count(b"{")
        if self.parts > self._max_parts:
            raise ShapeError(f"the body has more than {self._max_parts:,} strings, arrays and objects")
        if self._commas + self._containers > self._max_values:
            raise ShapeError(f"the body has more than {self._max_values:,} values")
        # Most bodies have too few containers and commas to be too deep or too wide anywhere.
        self._unfollowed += outside
        if self._containers > MAX_DEPTH or self._commas >= self._max_items:
            self._follow(self._unfollowed)
            self._unfollowed = b""

    def _follow(self, structure: bytes) -> None:
        counts = self._open
        for found in _STRUCTURE.finditer(structure):
            if (mark := found[0]) in b"[{":
                counts.append(1)
                if len(counts) > MAX_DEPTH:
                    raise ShapeError(f"the body is nested more than {MAX_DEPTH} levels deep")
            elif not counts:
                return
            elif mark in b"]}":
                counts.pop()
            else:
                counts[-1] += len(mark)
                if counts[-1] > self._max_items:
                    raise ShapeError(f"an array or object in the body has over {self._max_items:,} items")
