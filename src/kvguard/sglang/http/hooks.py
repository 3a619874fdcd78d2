"""Where kvguard attaches to SGLang's HTTP process and its `Engine`."""

import os
import sys
from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.environ import envs

from kvguard.errors import UnguardedError
from kvguard.policy import Policy
from kvguard.serving import peers
from kvguard.serving.fairness import large_requests
from kvguard.serving.identity.context import tenant_context
from kvguard.serving.reloading import Reloader
from kvguard.serving.tenancy import Tenancy
from kvguard.sglang.hooks import Hook, verify
from kvguard.sglang.http import caches, generate, handles, tokenizing
from kvguard.sglang.http.app import GuardedApp
from kvguard.sglang.http.engine import SglangSchedulers
from kvguard.sglang.http.objects import TokenizerManager

_HTTP_SERVER = "sglang.srt.entrypoints.http_server"
_WORKER_APP = "kvguard.sglang.http.worker:app"


def _init_manager(original: Hook, manager: TokenizerManager, *args: Any, **kwargs: Any) -> None:
    """Runs in each HTTP worker and each Engine. An error here stops the start."""
    verify(HOOKS)
    if not (path := os.environ.get("KVGUARD_POLICY")):
        raise UnguardedError("KVGUARD_POLICY does not name a policy file")
    policy = Policy.load(path)
    original(manager, *args, **kwargs)
    manager.kvguard_tenancy = Tenancy(SglangSchedulers(manager), policy)
    manager.kvguard_reloader = Reloader(manager.kvguard_tenancy)


def _build_middleware_stack(original: Hook, app: object) -> Any:
    """FastAPI builds its stack last, so kvguard is outside even the middleware that is added later."""
    stack = original(app)
    http_server = sys.modules.get(_HTTP_SERVER)
    if http_server is None or app is not getattr(http_server, "app", None):
        return stack
    return GuardedApp(stack, http_server)


def _prepare_workers(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """Tokenizer workers are new processes that load plugins too late, so they start from `worker`."""
    verify(HOOKS)
    if envs.SGLANG_HTTP_SERVER_APP_PATH.get() not in (f"{_HTTP_SERVER}:app", _WORKER_APP):
        raise UnguardedError("SGLANG_HTTP_SERVER_APP_PATH names an app that kvguard does not guard")
    envs.SGLANG_HTTP_SERVER_APP_PATH.set(_WORKER_APP)
    peers.make_folder()
    return original(*args, **kwargs)


def _decide_request_auth(original: Hook, **request: Any) -> Any:
    """The middleware has checked the key. SGLang has none, and would refuse its admin routes to all."""
    return type(original(**request))(allowed=True)


def _generate_request(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """A large request's handler begins in a thread, and comes back to the event loop here."""

    async def on_the_loop() -> AsyncIterator[object]:
        await large_requests.rejoin()
        async for output in generate.generate_request(original, *args, **kwargs):
            yield output

    if large_requests.is_in_thread():
        return on_the_loop()
    return generate.generate_request(original, *args, **kwargs)


def _wait_one_response(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """SGLang begins to wait for a request's output once it has sent the request to the scheduler."""
    if (context := tenant_context()) is not None:
        context.dispatched = True
    return original(*args, **kwargs)


_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_OPENAI = "sglang.srt.entrypoints.openai"
_PREPROCESS_CACHE = "sglang.srt.multimodal.cache.preprocess_cache.MultimodalPreprocessCache"

HOOKS: dict[str, Hook] = {
    "fastapi.applications.FastAPI.build_middleware_stack": _build_middleware_stack,
    "sglang.srt.managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer": _prepare_workers,
    "sglang.srt.utils.auth.decide_request_auth": _decide_request_auth,
    f"{_MANAGER}.__init__": _init_manager,
    f"{_MANAGER}.generate_request": _generate_request,
    f"{_MANAGER}._tokenize_texts": tokenizing.tokenize_texts,
    f"{_MANAGER}._wait_one_response": _wait_one_response,
    f"{_MANAGER}._init_req_state": generate.init_req_state,
    f"{_MANAGER}._create_tokenized_object": generate.create_tokenized_object,
    "sglang.srt.managers.io_struct.GenerateReqInput.regenerate_rid": generate.regenerate_rid,
    f"{_MANAGER}.abort_request": handles.abort_request,
    f"{_MANAGER}.open_session": handles.open_session,
    f"{_MANAGER}.close_session": handles.close_session,
    f"{_MANAGER}._handle_open_session_req_output": handles.handle_opened_session,
    f"{_MANAGER}._handle_batch_request": handles.handle_batch,
    "sglang.srt.lora.lora_registry.LoRARegistry.get_all_adapters": handles.get_all_adapters,
    f"{_PREPROCESS_CACHE}.__init__": caches.init_preprocess_cache,
    f"{_OPENAI}.serving_chat.OpenAIServingChat._render_and_encode_chat_template": caches.render_chat_template,
    f"{_OPENAI}.parallel_prompt_encode._SegmentEncoder.__init__": caches.init_segment_encoder,
}
