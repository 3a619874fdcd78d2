"""A request's patterns, grammars and tool schemas, checked before SGLang parses them."""

from collections.abc import Iterator
from typing import Any

from jsonschema import SchemaError

from kvguard.serving.bounds.patterns import PatternError, check_patterns
from kvguard.serving.bounds.schemas import MAX_GRAMMAR_CHARACTERS, schema_fault
from kvguard.serving.refusals import Refusal
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http.generate import current_call
from kvguard.sglang.http.objects import Options, RequestInput

_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
_UNBOUNDED = 2**30
"""SGLang's value for the length of a match that has no bound."""


def _init_req_state(original: Hook, manager: object, obj: RequestInput, *args: Any, **kwargs: Any) -> Any:
    if obj is current_call().obj:
        given = obj.sampling_params
        each = given[: obj.batch_size] if isinstance(given, list) else [given or {}]
        for params in each:
            for name in _GRAMMARS:
                if isinstance(text := params.get(name), str) and len(text) > MAX_GRAMMAR_CHARACTERS:
                    raise Refusal("field_refused", f"{name} is over {MAX_GRAMMAR_CHARACTERS} characters")
        try:
            check_patterns(_stop_patterns(each))
        except PatternError as error:
            raise Refusal("field_refused", f"stop_regex {error}") from None
    return original(manager, obj, *args, **kwargs)


def _stop_patterns(each: list[Options]) -> Iterator[object]:
    for params in each:
        if (given := params.get("stop_regex")) is not None:
            yield from given if isinstance(given, list) else [given]


def _normalize(original: Hook, params: Any, *args: Any, **kwargs: Any) -> None:
    """For nested repeats, SGLang computes a longest match too large for a message to the scheduler."""
    original(params, *args, **kwargs)
    params.stop_regex_max_len = min(params.stop_regex_max_len, _UNBOUNDED)


def _check_schema(original: Hook, validator: object, schema: object, *args: Any, **kwargs: Any) -> None:
    """SGLang checks each tool on the event loop, where the Python validator takes seconds for a large one."""
    if fault := schema_fault(schema):
        raise SchemaError(fault)


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.tokenizer_manager.TokenizerManager._init_req_state": _init_req_state,
    "sglang.srt.sampling.sampling_params.SamplingParams.normalize": _normalize,
    "jsonschema.validators.Draft202012Validator.check_schema": _check_schema,
}
