"""Making a client's text safe to quote in a line of a log."""

import re

# Control characters, the separators that some readers take for line ends, overrides of the writing
# direction, and surrogates, which no stream can encode.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ESCAPES = {code: f"\\u{code:04x}" for code in range(0xE000) if _UNSAFE.match(chr(code))}
_ESCAPES |= {ord("\n"): "\\n", ord("\r"): "\\r", ord("\t"): "\\t"}


def one_line(text: str) -> str:
    """The escapes are JSON's, so a line of JSON keeps its meaning."""
    return text.translate(_ESCAPES) if _UNSAFE.search(text) else text


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "..."
