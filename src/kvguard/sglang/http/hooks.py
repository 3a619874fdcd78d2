"""Where the front attaches to SGLang."""

import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang.srt.environ import envs

from kvguard.errors import UnguardedError
from kvguard.sglang.hooks import Hook, verify
from kvguard.sglang.http import admission, caches, handles, peers, threads, tokenizing
from kvguard.sglang.http.door import Door
from kvguard.sglang.http.identity import tenant_visit
from kvguard.sglang.http.reloading import Reloader
from kvguard.sglang.http.state import Front, load_policy

_HTTP_SERVER = "sglang.srt.entrypoints.http_server"
_WORKER_APP = "kvguard.sglang.http.worker:app"


def _init_manager(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> None:
    """Runs in each HTTP worker and each Engine. An error here stops the start."""
    verify(HOOKS)
    policy = load_policy()
    original(manager, *args, **kwargs)
    manager.kvguard_front = Front(manager, policy)
    manager.kvguard_reloader = Reloader(manager.kvguard_front)


def _build_middleware_stack(original: Callable[..., Any], app: Any) -> Any:
    """Middleware that is added later still ends up inside the door."""
    stack = original(app)
    http_server = sys.modules.get(_HTTP_SERVER)
    return Door(stack, http_server) if app is getattr(http_server, "app", None) else stack


def _prepare_workers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Workers are new processes that load plugins too late or never, so they start from our module."""
    verify(HOOKS)
    if envs.SGLANG_HTTP_SERVER_APP_PATH.get() not in (f"{_HTTP_SERVER}:app", _WORKER_APP):
        raise UnguardedError("SGLANG_HTTP_SERVER_APP_PATH names an app that kvguard does not guard")
    envs.SGLANG_HTTP_SERVER_APP_PATH.set(_WORKER_APP)
    peers.make_folder()
    return original(*args, **kwargs)


def _decide_request_auth(original: Callable[..., Any], **request: Any) -> Any:
    """The door has decided. SGLang would refuse its admin routes to everyone, having no key of its own."""
    return type(original(**request))(allowed=True)


def _generate_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A large request's handler begins in a thread, and comes back to the event loop here."""

    async def on_the_loop() -> AsyncIterator[Any]:
        await threads.rejoin()
        async for output in admission.generate_request(original, *args, **kwargs):
            yield output

    return on_the_loop() if threads.is_in_thread() else admission.generate_request(original, *args, **kwargs)


def _wait_one_response(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (visit := tenant_visit()) is not None:
        visit.dispatched = True
    return original(*args, **kwargs)


_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_OPENAI = "sglang.srt.entrypoints.openai"
_GRAMMARS = "sglang.srt.constrained.grammar_manager.GrammarManager"
_GRAMMAR_BACKEND = "sglang.srt.constrained.base_grammar_backend.BaseGrammarBackend"
_PREPROCESS_CACHE = "sglang.srt.multimodal.cache.preprocess_cache.MultimodalPreprocessCache"

HOOKS: dict[str, Hook] = {
    "fastapi.applications.FastAPI.build_middleware_stack": _build_middleware_stack,
    "sglang.srt.managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer": _prepare_workers,
    "sglang.srt.utils.auth.decide_request_auth": _decide_request_auth,
    f"{_MANAGER}.__init__": _init_manager,
    f"{_MANAGER}.generate_request": _generate_request,
    f"{_MANAGER}._tokenize_texts": tokenizing.tokenize_texts,
    f"{_MANAGER}._wait_one_response": _wait_one_response,
    f"{_MANAGER}._init_req_state": admission.init_req_state,
    f"{_MANAGER}._create_tokenized_object": admission.create_tokenized_object,
    "sglang.srt.managers.io_struct.GenerateReqInput.regenerate_rid": admission.regenerate_rid,
    f"{_MANAGER}.abort_request": handles.abort_request,
    f"{_MANAGER}.open_session": handles.open_session,
    f"{_MANAGER}.close_session": handles.close_session,
    "sglang.srt.managers.scheduler.Scheduler.close_session": handles.close_sessions,
    "sglang.srt.lora.lora_registry.LoRARegistry.get_all_adapters": handles.get_all_adapters,
    f"{_GRAMMARS}.__init__": caches.init_grammar_manager,
    f"{_GRAMMARS}.process_req_with_grammar": caches.process_req_with_grammar,
    f"{_GRAMMAR_BACKEND}.get_cached_or_future_value": caches.get_cached_grammar,
    "sglang.srt.managers.mm_schedule.init_mm_embedding_cache": caches.init_embedding_cache,
    f"{_PREPROCESS_CACHE}.__init__": caches.init_preprocess_cache,
    f"{_OPENAI}.serving_chat.OpenAIServingChat._render_and_encode_chat_template": caches.render_chat_template,
    f"{_OPENAI}.parallel_prompt_encode._SegmentEncoder.__init__": caches.init_segment_encoder,
}
