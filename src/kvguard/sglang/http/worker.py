"""The app that each tokenizer worker serves: SGLang's own, once kvguard has attached to it."""

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt.entrypoints.http_server import app  # noqa: E402

from kvguard.sglang.hooks import verify  # noqa: E402
from kvguard.sglang.http.hooks import HOOKS  # noqa: E402

verify(HOOKS)

__all__ = ["app"]
