"""SGLang's ASGI app with kvguard's middleware around it."""

from types import ModuleType

from sglang.srt.plugins.hook_registry import HookRegistry
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvguard.errors import UnguardedError
from kvguard.serving.asgi.middleware import Middleware
from kvguard.sglang.hooks import attach, verify
from kvguard.sglang.http import tokenizing, validation, warmup
from kvguard.sglang.http.engine import SglangServer
from kvguard.sglang.http.objects import TokenizerManager
from kvguard.sglang.http.responses import guard_responses


class GuardedApp:
    """The middleware needs the tokenizer manager, which a worker makes only during the app's start-up."""

    def __init__(self, inner: ASGIApp, http_server: ModuleType) -> None:
        self.inner = inner
        self._http_server = http_server
        self._middleware: Middleware | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif self._middleware is None:
            raise UnguardedError("a request came before the app's start-up, which sets kvguard up")
        else:
            await self._middleware(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._attach_hooks()
        except Exception as error:
            # Uvicorn takes an exception here to mean that the app needs no start-up, and begins to serve.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"kvguard: {error}"})
            return

        async def start_first(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._start()
            await send(message)

        await self.inner(scope, receive, start_first)

    def _attach_hooks(self) -> None:
        """These hooks' targets are in the HTTP modules, which the other processes need not import."""
        warmup.show_key_to_warmup(self._http_server)
        hooks = warmup.HOOKS | tokenizing.HTTP_HOOKS | validation.HOOKS
        attach(hooks)
        HookRegistry.apply_hooks()
        verify(hooks)
        validation.stop_at_first_errors(self._http_server.app)

    def _start(self) -> None:
        manager: TokenizerManager = self._http_server.get_global_state().tokenizer_manager
        tenancy, reloader = manager.kvguard_tenancy, manager.kvguard_reloader
        if (serving := getattr(self._http_server.app.state, "openai_serving_responses", None)) is not None:
            guard_responses(tenancy, serving)
        self._middleware = Middleware(self.inner, tenancy, reloader, SglangServer(manager))
        reloader.start()
