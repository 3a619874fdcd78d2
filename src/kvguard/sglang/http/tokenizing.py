"""Rendering and tokenizing: no more of a prompt than the model could take, and not on the event loop."""

import base64
import copy
import functools
import zlib
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from kvguard.serving.bounds.prompts import PromptError
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http import threads
from kvguard.sglang.http.identity import tenant_visit
from kvguard.sglang.http.refusals import Refusal


def fit(tokenizer: Any, text: Any) -> Any:
    """For a text, a batch or pairs, as the template rendered them. Raises Refusal."""
    if (visit := tenant_visit()) is None or visit.prompt_limit is None:
        return text
    if isinstance(text, list) and text and not isinstance(text[0], int):
        return [fit(tokenizer, item) for item in text]
    if not isinstance(text, str):
        return text
    try:
        return visit.prompt_limit.fit(text, lambda piece: len(tokenizer.encode(piece)))
    except PromptError as error:
        raise Refusal("too_large", str(error), 400) from None


def _encode(original: Hook, tokenizer: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(tokenizer, fit(tokenizer, text), *args, **kwargs)


def _encode_segments(original: Hook, tokenizer: Any, segments: Any, *args: Any, **kwargs: Any) -> Any:
    whole = "".join(segments)
    fitted = fit(tokenizer, whole)
    return original(tokenizer, segments if len(fitted) == len(whole) else [fitted], *args, **kwargs)


def _decode_reasoning(original: Hook, blob: Any) -> Any:
    """A client hands back its earlier reasoning compressed, and zlib expands up to a thousandfold."""
    if (visit := tenant_visit()) is not None and isinstance(blob, str):
        from sglang.srt.entrypoints.openai.responses_adapters import _REASONING_STATE_PREFIX

        try:
            packed = base64.urlsafe_b64decode(blob.removeprefix(_REASONING_STATE_PREFIX))
            visit.bytes_left -= len(zlib.decompressobj().decompress(packed, max(visit.bytes_left, 0) + 1))
        except (ValueError, zlib.error):
            return None
        if visit.bytes_left < 0:
            raise Refusal("too_large", "encrypted_content expands to more than the model's context", 400)
    return original(blob)


async def _begin_in_thread(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """For handlers that await nothing before `generate_request`."""
    handling = original(*args, **kwargs)
    return await (threads.begin_in_thread(handling) if threads.needs_thread() else handling)


async def _tokenize(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """FastAPI would write the reply on the loop, token by token."""

    async def written() -> Any:
        reply = await original(*args, **kwargs)
        if threads.is_in_thread() and isinstance(reply, BaseModel):
            return Response(reply.model_dump_json(), media_type="application/json")
        return reply

    return await _begin_in_thread(written)


async def tokenize_texts(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> Any:
    if threads.needs_thread() and manager.async_dynamic_batch_tokenizer is not None:
        # That one has a single thread for all tenants, and needs the event loop.
        manager = copy.copy(manager)
        manager.async_dynamic_batch_tokenizer = None
    return await _begin_in_thread(original, manager, *args, **kwargs)


async def _handle_request(original: Hook, serving: Any, request: Any, raw_request: Any) -> Any:
    """SGLang checks tools' schemas on the loop, and renders in a thread that knows no tenant."""
    if threads.needs_thread():
        prepared = copy.copy(serving)

        def prepare() -> None:
            prepared._validate_request = _outcome(serving._validate_request, request)
            if not prepared._validate_request():
                convert = serving._convert_to_internal_request
                prepared._convert_to_internal_request = _outcome(convert, request, raw_request)

        await threads.in_thread(functools.partial(_outcome, prepare))
        serving = prepared
    return await original(serving, request, raw_request)


def _outcome(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Call it now. What is returned gives its result, or raises its error."""
    try:
        result = function(*args)
    except Exception as error:
        return functools.partial(_raise, error)
    return lambda *_: result


def _raise(error: Exception, *_: Any) -> None:
    raise error


_TOKENIZER = "transformers.tokenization_utils_base.PreTrainedTokenizerBase"
_APIS = "sglang.srt.entrypoints"
_HANDLERS = (
    "anthropic.serving.AnthropicServing.handle_messages",
    "anthropic.serving.AnthropicServing.handle_count_tokens",
    "ollama.serving.OllamaServing.handle_chat",
    "openai.serving_decisions._encode_all",
    "openai.serving_rerank.OpenAIServingRerank._handle_non_streaming_request",
    "openai.serving_responses.OpenAIServingResponses._make_request",
    "openai.serving_score.OpenAIServingScore._handle_non_streaming_request",
    "openai.serving_tokenize.OpenAIServingDetokenize._handle_non_streaming_request",
)

HTTP_HOOKS: dict[str, Hook] = {
    f"{_TOKENIZER}.__call__": _encode,
    f"{_TOKENIZER}.encode": _encode,
    f"{_APIS}.openai.parallel_prompt_encode.parallel_prompt_encode": _encode,
    f"{_APIS}.openai.parallel_prompt_encode.encode_prompt_segments": _encode_segments,
    f"{_APIS}.openai.responses_adapters.decode_reasoning_state": _decode_reasoning,
    f"{_APIS}.openai.serving_base.OpenAIServingBase.handle_request": _handle_request,
    f"{_APIS}.openai.serving_tokenize.OpenAIServingTokenize._handle_non_streaming_request": _tokenize,
    **{f"{_APIS}.{handler}": _begin_in_thread for handler in _HANDLERS},
}
