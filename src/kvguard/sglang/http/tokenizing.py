"""Rendering and tokenizing (G12): no more of a prompt than could fit, and a large one off the event loop."""

import base64
import copy
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from pydantic import BaseModel
from starlette.responses import Response

from kvguard.serving.bounds.prompts import PromptError
from kvguard.serving.fairness import large_requests
from kvguard.serving.identity.context import tenant_context
from kvguard.serving.refusals import Refusal
from kvguard.sglang.hooks import Hook


class _Tokenizer(Protocol):
    def encode(self, text: str) -> Sequence[int]: ...


def fit(tokenizer: _Tokenizer, text: object) -> object:
    """Refuse a rendered text that is far too long, or cut it if the request truncates. Also for lists."""
    if (context := tenant_context()) is None or context.prompt_limit is None:
        return text
    if isinstance(text, list) and text and not isinstance(text[0], int):
        return [fit(tokenizer, item) for item in text]
    if not isinstance(text, str):
        return text
    try:
        return context.prompt_limit.fit(text, lambda piece: len(tokenizer.encode(piece)))
    except PromptError as error:
        raise Refusal("too_large", str(error), 400) from None


def _encode(original: Hook, tokenizer: _Tokenizer, text: object = None, *args: Any, **kwargs: Any) -> Any:
    return original(tokenizer, fit(tokenizer, text), *args, **kwargs)


def _encode_segments(
    original: Hook, tokenizer: _Tokenizer, segments: list[str], *args: Any, **kwargs: Any
) -> Any:
    whole = "".join(segments)
    fitted = fit(tokenizer, whole)
    return original(tokenizer, segments if fitted == whole else [fitted], *args, **kwargs)


def _decode_reasoning(original: Hook, blob: object) -> Any:
    """A client hands back its earlier reasoning compressed, and zlib expands up to a thousandfold."""
    if (context := tenant_context()) is not None and isinstance(blob, str):
        from sglang.srt.entrypoints.openai.responses_adapters import _REASONING_STATE_PREFIX

        try:
            packed = base64.urlsafe_b64decode(blob.removeprefix(_REASONING_STATE_PREFIX))
            context.bytes_left -= len(zlib.decompressobj().decompress(packed, max(context.bytes_left, 0) + 1))
        except (ValueError, zlib.error):
            return None
        if context.bytes_left < 0:
            raise Refusal("too_large", "encrypted_content expands to more than the model's context", 400)
    return original(blob)


async def _begin_in_thread(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """Run a large request's handler in a thread. It must await nothing before `generate_request`."""
    handling = original(*args, **kwargs)
    return await (large_requests.begin_in_thread(handling) if large_requests.needs_thread() else handling)


async def _tokenize(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """A large reply is serialized in the thread too. FastAPI would do it on the event loop."""

    async def written() -> Any:
        reply = await original(*args, **kwargs)
        if large_requests.is_in_thread() and isinstance(reply, BaseModel):
            return Response(reply.model_dump_json(), media_type="application/json")
        return reply

    return await _begin_in_thread(written)


async def tokenize_texts(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> Any:
    if large_requests.needs_thread() and manager.async_dynamic_batch_tokenizer is not None:
        # SGLang's batching tokenizer has a single thread for all tenants, and needs the event loop.
        manager = copy.copy(manager)
        manager.async_dynamic_batch_tokenizer = None
    return await _begin_in_thread(original, manager, *args, **kwargs)


async def _handle_request(original: Hook, serving: Any, request: object, raw_request: object) -> Any:
    """Validate and render a large request ahead of SGLang, in one of its tenant's threads.

    SGLang would check tools' schemas on the event loop, and render in a thread with no limit for a tenant.
    """
    if large_requests.needs_thread():
        prepared = copy.copy(serving)

        def prepare() -> None:
            prepared._validate_request = _outcome(serving._validate_request, request)
            if not prepared._validate_request():
                convert = serving._convert_to_internal_request
                prepared._convert_to_internal_request = _outcome(convert, request, raw_request)

        await large_requests.in_thread(functools.partial(_outcome, prepare))
        serving = prepared
    return await original(serving, request, raw_request)


def _outcome(function: Callable[..., object], *args: object) -> Callable[..., object]:
    """Call `function` now. Return a stand-in for it, which gives that result or raises that error."""
    try:
        result = function(*args)
    except Exception as error:
        return functools.partial(_raise, error)
    return lambda *_: result


def _raise(error: Exception, *_: object) -> NoReturn:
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
