"""Hypothesis strategies for the values of SGLang's request types, with the edges drawn most often."""

import base64
import functools
import io
import json
import math
from typing import Any

import msgspec
from hypothesis import strategies as st
from PIL import Image

Schema = dict[str, Any]
Strategy = st.SearchStrategy[Any]

IMAGE_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
"""Qwen2-VL's placeholder for an image. To other models it is plain text."""
OWN = "$own"
"""In an id, this stands for a value that is new each time the request is sent."""

_WORDS = ["red", "dog", "sea", "old", "run", "two", "map", "sky", "é", "猫", "\n", "7"]
_TEXTS = ["", " ", "x", "a\nb", "\0", "\ud800", "<|im_end|>", "{", "(", "0", "a" * 300, IMAGE_MARKER]
_NUMBERS = [0.0, 0.5, 1.0, 2.0, -1.0, -2.0, 1e-45, 1e-7, 1e-6, 1e30, 1e39, -1e39, math.inf, math.nan]
_JUNK: list[Any] = [None, True, -1, 1.5, "3", "", [], [[]], [None], ["x"], [0, 1], {}, {"x": 1}, [{}], 2**70]
_SCHEMAS = [{"type": "object"}, {"enum": ["a", 1]}, {"enum": []}, {"type": "nope"}, {"$ref": "#"}, {}]
_PATTERNS = ["", "a", "(", "[0-9]+", "(yes|no)", r"(.*.*)*\x01\x02", r"(a)\1", "(?=x)", "a{99999}", "$"]
_GRAMMARS = ['root ::= "a" | "b"', 'root ::= ""', "root ::= root", "nonsense"]
_TAGS = [{"structures": [], "triggers": []}, {"type": "structural_tag", "format": {"type": "any_text"}}]
_DEEPEST = 4


@functools.cache
def image(columns: int, rows: int) -> str:
    """A data URL. Images of one area hold the same tiles in the same order, and differ only in shape."""
    canvas = Image.new("RGB", (28 * columns, 28 * rows))
    for tile in range(columns * rows):
        x, y = 28 * (tile % columns), 28 * (tile // columns)
        canvas.paste((16 * tile, 255 - 16 * tile, 99 * tile % 256), (x, y, x + 28, y + 28))
    file = io.BytesIO()
    canvas.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def sentences() -> st.SearchStrategy[str]:
    return st.lists(st.sampled_from(_WORDS), min_size=1, max_size=12).map(" ".join)


def images() -> st.SearchStrategy[str]:
    return st.sampled_from([(8, 2), (2, 8), (4, 4), (2, 2)]).map(lambda shape: image(*shape))


def mostly(usual: Strategy, rare: Strategy, one_in: int = 8) -> Strategy:
    return st.integers(1, one_in).flatmap(lambda lot: rare if lot == one_in else usual)


class Values:
    """Draws from the JSON schemas in a server's OpenAPI document."""

    def __init__(self, document: Schema, vocabulary: int) -> None:
        from sglang.srt.managers.io_struct import SessionParams
        from sglang.srt.sampling.sampling_params import SamplingParams

        self._components = document["components"]["schemas"]
        self._known: dict[tuple[str, str, int], Strategy] = {}
        far = [-1, -2, 100, vocabulary - 1, vocabulary, 60000, 2**31 - 1, 2**31, 2**63, -(2**63)]
        self._whole = mostly(st.integers(0, 5), st.sampled_from(far), one_in=3)
        pick = st.sampled_from
        media = images() | pick(["", "data:image/png;base64,AAAA", "missing.png", {"format": "x"}])
        self._named: dict[str, Strategy] = {
            **dict.fromkeys(("rid", "request_id", "session_id", "id"), pick([OWN, f"{OWN}\n", f"{OWN}-0"])),
            **dict.fromkeys(("regex", "stop_regex"), pick(_PATTERNS)),
            **dict.fromkeys(("schema", "parameters", "input_schema"), pick(_SCHEMAS)),
            **dict.fromkeys(("url", "image_url", "image"), media),
            **dict.fromkeys(("image_data", "video_data"), media | st.lists(media, max_size=3)),
            "json_schema": pick(_SCHEMAS).map(json.dumps),
            "structural_tag": pick(_TAGS).map(json.dumps),
            "ebnf": pick(_GRAMMARS),
            "logit_bias": st.dictionaries(self._whole.map(str), pick(_NUMBERS), max_size=2),
        }
        # The document says only that these are objects.
        self.sampling, self.session = _fields(SamplingParams), _fields(SessionParams)

    def properties(self, schema: Schema) -> dict[str, Schema]:
        return dict(self._resolve(schema).get("properties", {}))

    def field(self, name: str, schema: Schema, depth: int = 0) -> Strategy:
        """Mostly a value of the field's own type, and now and then one of any type."""
        key = (name, json.dumps(schema), depth)
        if key not in self._known:
            typed = st.deferred(lambda: self._typed(schema, depth))
            if name in self._named:
                # Ids are always drawn from their own type. Values of other types are constants, which two
                # concurrent requests could both use as their id.
                own = name in ("rid", "request_id", "session_id")
                typed = self._named[name] if own else mostly(self._named[name], typed, one_in=4)
            self._known[key] = mostly(typed, st.sampled_from(_JUNK), one_in=12 * (depth + 1))
        return self._known[key]

    def some_of(self, fields: dict[str, Schema], most: int, depth: int = 0) -> Strategy:
        """An object with up to `most` of these fields."""
        if not fields:
            return st.builds(dict)
        entry = st.sampled_from(sorted(fields)).flatmap(
            lambda name: st.tuples(st.just(name), self.field(name, fields[name], depth))
        )
        return st.lists(entry, max_size=most).map(dict)

    def _resolve(self, schema: Schema) -> Schema:
        return self._components.get(schema["$ref"].rpartition("/")[2], {}) if "$ref" in schema else schema

    def _typed(self, schema: Schema, depth: int) -> Strategy:
        schema = self._resolve(schema)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            given = [option for option in options if option.get("type") != "null"]
            return st.one_of([self._typed(option, depth) for option in given])
        if "enum" in schema or "const" in schema:
            return st.sampled_from(schema.get("enum") or [schema["const"]])
        match schema.get("type"):
            case "boolean":
                return st.sampled_from([True, True, False])
            case "integer":
                return self._whole
            case "number":
                return st.sampled_from(_NUMBERS)
            case "string":
                return sentences() | st.sampled_from(_TEXTS)
            case "array" if depth < _DEEPEST:
                return st.lists(self.field("", schema.get("items", {}), depth + 1), max_size=3)
            case "object" if depth < _DEEPEST and "properties" in schema:
                fields, needed = schema["properties"], schema.get("required", ())
                required = {name: self.field(name, fields[name], depth + 1) for name in needed}
                parts = st.tuples(st.fixed_dictionaries(required), self.some_of(fields, 2, depth + 1))
                return parts.map(lambda both: both[0] | both[1])
        return st.sampled_from(_JUNK)


def _fields(struct: type[msgspec.Struct]) -> dict[str, Schema]:
    return {field.name: msgspec.json.schema(field.type) for field in msgspec.structs.fields(struct)}
