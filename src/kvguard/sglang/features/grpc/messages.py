"""SGLang's protobuf messages as the bodies of its native HTTP routes, and back.

Values are not judged here: the HTTP app does that. A field that is set, and has no place in the body, is
refused, so one that a later version of the protocol adds starts closed.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from smg_grpc_proto import sglang_scheduler_pb2 as proto

from kvguard.serving.refusals import Refusal

Json = dict[str, Any]
_Logprob = Sequence[Any]
"""A value, a token id and a text."""

_RENAMED = {
    "request_id": "rid",
    "lora_id": "lora_path",
    "data_parallel_rank": "routed_dp_rank",
    "ebnf_grammar": "ebnf",
}
_ALWAYS = ("return_logprob", "logprob_start_len", "stream")
"""Protobuf cannot tell these from their zero, which is not their default in HTTP."""
_IF_SET = ("request_id", "top_logprobs_num", "token_ids_logprob", "lora_id", "data_parallel_rank")
_SAMPLING_ALWAYS = ("temperature", "skip_special_tokens", "spaces_between_special_tokens")
_SAMPLING_IF_SET = (
    *("top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids", "ignore_eos", "no_stop_trim", "n"),
    *("regex", "json_schema", "ebnf_grammar", "structural_tag", "stream_interval", "custom_params"),
)
_INPUT = ("tokenized", "sampling_params")


def generate_body(request: Any) -> Json:
    body = _fields(request, _ALWAYS, (*_IF_SET, "require_reasoning"), (*_INPUT, "timestamp", "log_metrics"))
    sampling = _fields(request.sampling_params, _SAMPLING_ALWAYS, _SAMPLING_IF_SET)
    return body | _prompt(request) | {"sampling_params": {"max_new_tokens": None} | sampling}


def embed_body(request: Any) -> Json:
    return _fields(request, (), ("request_id", "data_parallel_rank"), _INPUT) | _prompt(request)


def abort_body(request: Any) -> Json:
    return _fields(request, ("request_id",), (), ("reason",))


def _prompt(request: Any) -> Json:
    return _fields(request.tokenized, ("input_ids",), (), ("original_text",))


def _fields(
    protobuf: Any, always: Collection[str], if_set: Collection[str], skipped: Collection[str] = ()
) -> Json:
    given = [field.name for field, _ in protobuf.ListFields() if field.name not in skipped]
    if closed := [name for name in given if name not in always and name not in if_set]:
        raise Refusal("field_refused", f"{closed[0]} is not allowed over gRPC on this server")
    return {_RENAMED.get(name, name): _plain(getattr(protobuf, name)) for name in (*always, *given)}


def _plain(value: Any) -> object:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Message):
        try:
            return MessageToDict(value)
        except ValueError:
            raise Refusal("field_refused", "custom_params must hold only finite numbers") from None
    return dict(value) if isinstance(value, Mapping) else list(value)


class Replies:
    """The responses to one `GenerateRequest`. An HTTP stream repeats earlier tokens, and these do not."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._sent: Counter[int] = Counter()

    def of(self, document: Json | list[Json]) -> Iterator[Any]:
        """`document` is one event of a stream, or a whole reply with an output for each sample."""
        for place, output in enumerate(document if isinstance(document, list) else [document]):
            yield from self._of_sample(output, output.get("index", place))

    def _of_sample(self, output: Json, index: int) -> Iterator[Any]:
        meta, rid = output["meta_info"], self._request.request_id
        counted = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")
        common = {name: meta.get(name) for name in counted} | {"index": index}
        is_first, total = index not in self._sent, meta.get("completion_tokens") or 0
        new, self._sent[index] = total - self._sent[index], total

        def newest(values: list[Any] | None) -> list[Any]:
            return values[-new:] if values and new else []

        tokens = newest(output.get("output_ids"))
        if self._request.return_logprob:
            chosen = newest(meta.get("output_token_logprobs"))
            common["output_logprobs"] = proto.OutputLogProbs(
                token_logprobs=[_number(value) for value, *_ in chosen],
                token_ids=[token for _, token, *_ in chosen],
                top_logprobs=_tops(newest(meta.get("output_top_logprobs"))),
                token_ids_logprobs=_tops(newest(meta.get("output_token_ids_logprobs"))),
            )
            if is_first and self._request.logprob_start_len >= 0:
                given = meta.get("input_token_logprobs") or []
                common["input_logprobs"] = proto.InputLogProbs(
                    token_logprobs=[proto.InputTokenLogProb(value=value) for value, *_ in given],
                    token_ids=[token for _, token, *_ in given],
                    top_logprobs=_tops(meta.get("input_top_logprobs") or []),
                )
        if self._request.stream:
            chunk = proto.GenerateStreamChunk(token_ids=tokens, **common)
            yield proto.GenerateResponse(request_id=rid, chunk=chunk)
        if (finish := meta.get("finish_reason")) is not None:
            if (matched := finish.get("matched")) is not None:
                common["matched_stop_str" if isinstance(matched, str) else "matched_token_id"] = matched
            complete = proto.GenerateComplete(output_ids=tokens, finish_reason=finish["type"], **common)
            yield proto.GenerateResponse(request_id=rid, complete=complete)


def _tops(positions: Sequence[Sequence[_Logprob] | None]) -> list[Any]:
    return [
        proto.TopLogProbs(values=[_number(one[0]) for one in top], token_ids=[one[1] for one in top])
        for top in (top or () for top in positions)
    ]


def _number(logprob: float | None) -> float:
    """JSON has null for the logprob of a token that is barred."""
    return float("-inf") if logprob is None else logprob
