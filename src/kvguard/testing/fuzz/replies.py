"""Compares two replies to one request, ignoring what may rightly differ, such as times and cache hits."""

import base64
import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

TOLERANCE = 2e-3
"""A batch's shape changes the last bits of a float32 result."""

_MOMENTARY = re.compile(
    r"(.+_)?(id|at|ts|time|latency|duration|retractions|throughput)|created"
    r"|(.+_)?cached?_.+|.+_tokens_details|input_tokens"  # Anthropic's input tokens are those that missed
)
_QUANTIZED = ("int8", "uint8", "binary", "ubinary")
_PIECES = ("text", "content", "response", "delta")


@dataclass(frozen=True)
class Reply:
    status: int
    """Of the error event, where a stream ends with one."""
    content: Any


def read(response: httpx.Response) -> Reply:
    kind = response.headers.get("content-type", "")
    if "event-stream" not in kind and "ndjson" not in kind:
        return Reply(response.status_code, response.json() if "json" in kind else response.text)
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    events = [json.loads(line) for line in lines if line.startswith("{")]
    for event in events:
        if error := event.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            return Reply(code if isinstance(code, int) else 500 if "api_error" in str(error) else 400, error)
    return Reply(response.status_code, _join(events))


def _join(events: list[dict[str, Any]]) -> Any:
    """Where a stream is cut into events depends on timing, so only what they add up to is kept."""
    if events and "meta_info" in events[0]:  # each of these repeats all before it
        return {str(event.get("index")): event for event in events}
    texts: dict[str, str] = defaultdict(str)
    for event in events:
        for part in event.get("choices", [event]):
            texts[str(part.get("index"))] += "".join(_pieces(part))
    return {index: text for index, text in texts.items() if text}


def _pieces(part: dict[str, Any]) -> Iterator[str]:
    for name, value in part.items():
        if isinstance(value, str) and name in _PIECES:
            yield value
        elif isinstance(value, dict) and name in ("delta", "message"):
            yield from _pieces(value)


def differences(one: Any, other: Any, place: str = "") -> Iterator[str]:
    if isinstance(one, dict) and isinstance(other, dict):
        for name in sorted(one.keys() | other.keys()):
            if not _MOMENTARY.fullmatch(name):
                pair = (_comparable(name, side.get(name)) for side in (one, other))
                yield from differences(*pair, f"{place}.{name}")  # type: ignore[call-arg]
    elif isinstance(one, list) and isinstance(other, list):
        if all(isinstance(item, dict) and "score" in item for item in one + other):
            # This is a ranking. Rounding decides the order of documents with equal scores, so compare only
            # the scores.
            one, other = ([item["score"] for item in side] for side in (one, other))
        if "hidden_states" in place and place.endswith(("states", "[0]")) and len(one) != len(other):
            shared = min(len(one), len(other))  # a cached prefix has none
            one, other = one[len(one) - shared :], other[len(other) - shared :]
        if len(one) != len(other):
            yield f"{place} has {len(one)} entries, and {len(other)} alone"
        for index, (mine, alone) in enumerate(zip(one, other, strict=False)):
            yield from differences(mine, alone, f"{place}[{index}]")
    elif isinstance(one, float) and isinstance(other, float):
        if not math.isclose(one, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield f"{place} is {one}, and {other} alone"
    elif one != other:
        yield f"{place} is {one!r:.80}, and {other!r:.80} alone"


def _comparable(name: str, value: Any) -> Any:
    """Put a value in a form that neither rounding nor a cache hit changes much."""
    if "top_logprobs" in name:  # two of the top tokens may swap, which leaves their logprobs in order
        return list(_floats(value))
    if name == "sglext":  # SGLang omits this field if it would only report a cache hit, and there was none
        return value or {}
    if name in _QUANTIZED:
        return [len(row) for row in value or ()]
    if name == "base64" and isinstance(value, list):
        return [_comparable("embedding", row) for row in value]
    if name == "embedding" and isinstance(value, str):
        return array("f", base64.b64decode(value)).tolist()
    return value


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _floats(part)
