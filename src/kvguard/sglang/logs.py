"""Keeps each log record on one line, in every process, so that a tenant's text cannot pass for an event.

Tracebacks are no exception: they quote what a tenant sent, and SGLang logs some as plain messages.
"""

import logging
from typing import Any

from kvguard.serving.text import one_line
from kvguard.sglang.hooks import Hook


def format_record(original: Hook, handler: logging.Handler, record: logging.LogRecord) -> str:
    line = one_line(original(handler, record))
    # Python's fallback handler writes the bare message, which may begin with a tenant's text.
    return f"{record.name}: {line}" if handler is logging.lastResort else line


def format_warning(original: Hook, *args: Any, **kwargs: Any) -> str:
    return one_line(original(*args, **kwargs).rstrip("\n")) + "\n"


def _init_uvicorn_formatter(original: Hook, formatter: Any, *args: Any, **kwargs: Any) -> None:
    """Colours are control characters too, and would be printed as escapes."""
    original(formatter, *args, **kwargs)
    formatter.use_colors = False


HOOKS: dict[str, Hook] = {
    "logging.Handler.format": format_record,
    "warnings.formatwarning": format_warning,
    "uvicorn.logging.ColourizedFormatter.__init__": _init_uvicorn_formatter,
}
