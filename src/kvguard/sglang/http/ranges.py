"""The type and range of every value that a request takes to the scheduler, where an error stops the server.

Every route ends in one of SGLang's two request objects, so the values are checked there, once. Null stands
for a field's default. A value that is harmless but would overflow a tensor is replaced by its equivalent.
"""

import dataclasses
import functools
import json
from array import array
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from kvguard.serving.bounds.prompts import MAX_SEQUENCES
from kvguard.serving.bounds.values import FLAG, Rule, choice, listed, mapping, number, optional, text, whole
from kvguard.serving.refusals import Refusal
from kvguard.sglang.http.objects import Options, RequestInput
from kvguard.sglang.versions import IS_1_0

T = TypeVar("T")

MAX_CUSTOM_PARAMS_BYTES = 65536

_LONG = 256
"""From so many token ids on, a call of NumPy pays."""
_INT32 = 2**31 - 1
_INT64 = 2**63 - 1
# Logits are float32. They stay finite when biased by `_LARGEST`, or divided by `_LOWEST_PENALTY`, and
# then divided by SGLang's lowest temperature, 1e-6.
_LARGEST = 1e30
_LOWEST_PENALTY = 1e-20

_NAME = text(1024)
_ID = Rule(Any, "text").then(lambda value: value if isinstance(value, str) else _wrong())
"""Any text, even with lone surrogates. An id's length is checked where it is hashed."""
_FLAGS = """
    stream background log_metrics no_logs require_reasoning use_audio_in_video is_cross_encoder_request
    return_text_in_logprobs return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs
    return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64
    return_routed_experts return_indexer_topk return_bytes return_entropy return_prompt_token_ids
    return_pooled_hidden_states embedding_add_special_tokens
    """
_SAMPLING_FLAGS = (
    "ignore_eos skip_special_tokens spaces_between_special_tokens no_stop_trim ebnf_full_assistant"
)

CHECKED_ELSEWHERE = frozenset(
    """
    text input_ids sampling_params session_params watermark
    image_data video_data audio_data video_config images_config mm_processor_kwargs
    max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch
    """.split()  # noqa: SIM905
)
"""By `Ranges.check` itself, by SGLang's strict reader of watermarks, or with the request's media."""


def _wrong() -> None:
    raise ValueError


def _small_json(params: Options) -> Options:
    """Only SGLang's own keys are read, since custom logit processors are refused."""
    if len(json.dumps(params, default=str)) > MAX_CUSTOM_PARAMS_BYTES:
        raise ValueError
    budget = params.get("thinking_budget")
    return params if budget is None else params | {"thinking_budget": _BUDGET.read(budget)}


_BUDGET = whole(-_INT32, _INT32)


class Ranges:
    """The rules for one model."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        token = whole(0, vocabulary - 1)
        tokens = listed(token, vocabulary)
        self.per_prompt: dict[str, Rule] = {
            "rid": _ID,
            "cache_salt": _ID,
            "extra_key": _ID,
            "lora_path": optional(_NAME),
            "return_logprob": FLAG,
            "logprob_start_len": whole(-1, _INT32),
            "top_logprobs_num": whole(0, vocabulary),
            "return_sampling_mask": FLAG,
            "sampling_logprobs_mode": optional(choice("selected", "support")),
            "return_hidden_states": FLAG | choice("last"),
            "bidir_prefix_len": whole(-1, _INT32),
            "bootstrap_host": optional(_NAME),
            "bootstrap_port": optional(whole(0, 65535)),
            "bootstrap_room": optional(whole(-_INT64, 2**64)),
            "bootstrap_pair_key": optional(_NAME),
            "decode_tp_size": optional(whole(1, 65535)),
        }
        """One value for all of a batch's prompts, or a list with one for each."""
        self.per_request: dict[str, Rule] = {
            **dict.fromkeys(_FLAGS.split(), FLAG),
            **dict.fromkeys(("session_id", "routing_key", "conversation_id"), _ID),
            **dict.fromkeys(("routed_dp_rank", "data_parallel_rank"), whole(0, 65535)),
            "disagg_prefill_dp_rank": whole(0, 65535),
            "token_ids_logprob": tokens | listed(optional(tokens), MAX_SEQUENCES),
            "token_ids_logprob_rows": listed(tokens, _INT32),
            "routed_experts_start_len": whole(-1, _INT32),
            "max_thinking_tokens": _BUDGET,
            "modalities": listed(optional(_NAME), 65536),
            "external_trace_header": mapping(_NAME, text(8192), 64),
            "received_time": number("of seconds", ge=0, le=2**40),
            "dimensions": whole(1, _INT32),
            "encoding_format": _NAME,
            "embedding_truncate": choice("END", "START", "NONE"),
            "embedding_max_tokens": whole(1, _INT32),
        }
        stop, pattern = text(16384), text(1024)
        any_token = Rule(int, "a whole number")
        bias = number(f"up to {_LARGEST}", le=_LARGEST).then(lambda value: max(value, -_LARGEST))
        grammar = _ID  # its size is bounded where it is compiled
        self.sampling: dict[str, Rule] = {
            **dict.fromkeys(_SAMPLING_FLAGS.split(), FLAG),
            **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), grammar),
            "n": whole(1, MAX_SEQUENCES),
            "max_new_tokens": whole(0).then(lambda count: min(count, _INT32)),
            "min_new_tokens": whole(0, _INT32),
            "stop": stop | listed(stop, 1024),
            "stop_regex": pattern | listed(pattern, 1024),
            # Clients send the stop ids of other models. This one can never produce them.
            "stop_token_ids": listed(optional(any_token), vocabulary).then(self._known_tokens),
            "temperature": number("from 0 up", ge=0, lt=float("inf")).then(lambda t: min(t, _LARGEST)),
            "top_p": number("above 0, up to 1", gt=0, le=1).then(lambda p: max(p, 1 / _LARGEST)),
            "top_k": whole(-1).then(lambda k: -1 if k >= 2**30 else k),
            "min_p": number("from 0 to 1", ge=0, le=1),
            "frequency_penalty": number("from -2 to 2", ge=-2, le=2),
            "presence_penalty": number("from -2 to 2", ge=-2, le=2),
            "repetition_penalty": number(f"from {_LOWEST_PENALTY} to 2", ge=_LOWEST_PENALTY, le=2),
            "stream_interval": whole(0).then(lambda count: min(count, _INT32)),
            "logit_bias": mapping(Rule(int, token.wants).then(token.read).then(str), bias, vocabulary),
            "sampling_seed": whole(-_INT64 - 1, _INT64),
            "beam_width": Rule(whole(1, 1).annotation, "1: beams would share their pages"),
            "custom_params": Rule(
                dict[str, Any],
                f"an object of at most {MAX_CUSTOM_PARAMS_BYTES:,} bytes, whose thinking_budget is a number",
            ).then(_small_json),
            "watermark": Rule(Any, "an object"),  # SGLang reads it strictly
        }
        self.session: dict[str, Rule] = {
            "id": _ID,
            "rid": _ID,
            "offset": whole(-_INT32, _INT32),
            **dict.fromkeys(("replace", "drop_previous_output", *["share_history"] * IS_1_0), FLAG),
        }

    def check(self, obj: RequestInput) -> int:
        """Raise Refusal, naming the field, or put `obj`'s values in their plain types.

        Returns the number of sequences that it asks for.
        """
        values = vars(obj)
        prompts = _count_prompts(obj)
        samples = self._check_sampling(obj, prompts)
        sequences = (prompts or 1) * samples
        if sequences > MAX_SEQUENCES:
            raise _refused(
                f"this request has {sequences:,} sequences (prompts times n); the limit is {MAX_SEQUENCES:,}"
            )
        check_token_ids(obj.input_ids, self._vocabulary)
        if samples > 1:  # SGLang makes a batch of it
            prompts = prompts or 1
        if values.get("return_logprob") in (None, False) and "return_logprob" in values:
            # This request wants no logprobs, but SGLang would act on these if a neighbour in its batch did.
            values.update(top_logprobs_num=None, logprob_start_len=None)
        kind: type = type(obj)
        for name, default in _defaults(kind):
            if (value := values[name]) is default:
                continue
            if value is None:
                values[name] = default
            elif name in self.per_request:
                values[name] = _read(name, self.per_request[name], value)
            elif name in self.per_prompt:
                rule = self.per_prompt[name]
                if isinstance(value, list):
                    values[name] = [_read(name, rule, item) for item in _one_each(name, value, prompts)]
                else:
                    values[name] = _read(name, rule, value)
        if prompts and isinstance(obj.rid, str) and "stream" not in values:
            raise _refused("rid must be a list, with one id for each prompt of a batch of embeddings")
        if (ids := values.get("token_ids_logprob")) and not isinstance(ids[0], int):
            _one_each("token_ids_logprob", ids, prompts)
        if (params := values.get("session_params")) is not None:
            values["session_params"] = _read_object("session_params", self.session, params)
        return sequences

    def _check_sampling(self, obj: RequestInput, prompts: int | None) -> int:
        """Returns `n`."""
        given = obj.sampling_params
        if given is None:
            return 1
        if isinstance(given, list):
            each = _one_each("sampling_params", given, prompts or _samples_of_one(given))
            checked = obj.sampling_params = [self._read_sampling(params) for params in each]
        else:
            obj.sampling_params = self._read_sampling(given)
            checked = [obj.sampling_params]
        return max(int(params.get("n", 1)) for params in checked)

    def _read_sampling(self, params: object) -> Options:
        checked = _read_object("sampling_params", self.sampling, params)
        if checked.get("n", 1) is None:
            del checked["n"]
        return checked

    def _known_tokens(self, ids: list[int | None]) -> list[int]:
        return [token for token in ids if token is not None and 0 <= token < self._vocabulary]


def check_token_ids(ids: Any, vocabulary: int) -> None:
    """For one prompt or a batch. An id beyond the vocabulary would stop the server, or pose as a marker."""
    try:
        prompts = [] if ids is None else ids if len(ids) and isinstance(ids[0], list) else [ids]
        valid = all(_highest(prompt) < vocabulary for prompt in prompts)
    except (KeyError, OverflowError, TypeError):
        valid = False
    if not valid:
        raise _refused(f"input_ids: token ids must be whole numbers, at least 0 and below {vocabulary}")


def _highest(prompt: Any) -> int:
    """Raises OverflowError for a negative id, and TypeError for what is no whole number."""
    if isinstance(prompt, str | bytes | dict):
        raise TypeError
    ids = array("Q", prompt)
    return max(ids, default=0) if len(ids) < _LONG else int(np.frombuffer(ids, np.uint64).max())


def _count_prompts(obj: RequestInput) -> int | None:
    """Return the size of a batch, or None for a single prompt."""
    given, ids = obj.text, obj.input_ids
    counts = set()
    if given is not None:
        counts.add(len(given) if isinstance(given, list) else None)
    if ids is not None:
        counts.add(len(ids) if isinstance(ids, list) and ids and isinstance(ids[0], list) else None)
    if not counts:  # an embedding of media alone
        media = obj.image_data or obj.video_data or obj.audio_data
        if isinstance(media, list) and all(isinstance(item, list) for item in media):
            counts.add(len(media))
        else:
            counts.add(None)
    if len(counts) > 1:
        raise _refused("text and input_ids hold different numbers of prompts")
    if (count := counts.pop()) == 0:
        raise _refused("the prompt is an empty list: text must hold at least one")
    if given is not None and (count or 1) <= MAX_SEQUENCES:
        pairs = bool(getattr(obj, "is_cross_encoder_request", False))
        for prompt in given if count else [given]:
            for part in prompt if pairs and isinstance(prompt, list) and len(prompt) == 2 else [prompt]:
                _read("text", _PROMPT, part)
    return count


_PROMPT = Rule(optional(text(_INT64)).annotation, "a prompt in valid Unicode, or a list of prompts")
"""An item of a batch may hold media alone."""


def _samples_of_one(given: list[Options]) -> int | None:
    """With `n` above 1, a single prompt counts as a batch of one."""
    return 1 if given and isinstance(given[0], dict) and given[0].get("n") not in (None, 1) else None


def _one_each(name: str, values: list[T], prompts: int | None) -> list[T]:
    if prompts is None:
        raise _refused(f"{name} can be a list only for a batch of prompts")
    if not prompts <= len(values) <= MAX_SEQUENCES:
        raise _refused(
            f"{name} has {len(values):,} entries for {prompts:,} prompts; "
            f"it needs one for each, and at most {MAX_SEQUENCES:,}"
        )
    return values


def _read(name: str, rule: Rule, value: object) -> Any:
    try:
        return rule.read(value)
    except (ArithmeticError, RecursionError, TypeError, ValueError):
        raise _refused(f"{name} must be {rule.wants}") from None


def _read_object(name: str, rules: Mapping[str, Rule], given: object) -> Options:
    if not isinstance(given, dict):
        raise _refused(f"{name} must be an object")
    checked = {}
    for key, value in given.items():
        if key not in rules:
            raise _refused(f"{name} cannot hold {str(key)[:64]!a} on this server")
        checked[key] = None if value is None else _read(f"{name}.{key}", rules[key], value)
    return checked


@functools.cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    fields = dataclasses.fields(kind)
    return [(field.name, field.default) for field in fields if field.default is not dataclasses.MISSING]


def _refused(message: str) -> Refusal:
    return Refusal("field_refused", message)
