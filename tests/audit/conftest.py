"""A small OpenAI-style server on loopback, for the behaviour that a real one cannot be made to show."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvguard.audit import Caller, Settings

KEY_A = "kvg_0a1b2c3d4e5f60718293a4b5c6d7e8f9"
KEY_B = "kvg_zyxwvutsrqponmlkjihgfedcba987654"


@dataclass
class Toy:
    url: str = ""
    caches: bool = True
    """For all keys at once."""
    model: str = "toy"
    override: Callable = lambda request: None
    """May return (status, body, headers) to answer in the server's place."""
    requests: list = field(default_factory=list)
    cached: set = field(default_factory=set)
    key_a: str = KEY_A
    key_b: str = KEY_B

    def settings(self, **changes):
        return Settings(self.url, Caller(KEY_A), Caller(KEY_B), **{"prompt_tokens": 64} | changes)

    def answer(self, request):
        self.requests.append(request)
        if answer := self.override(request):
            return answer
        if request.key not in (KEY_A, KEY_B):
            return 401, {"error": "unknown key"}, {}
        if request.path == "/v1/models":
            return 200, {"data": [{"id": self.model}]}, {}
        if request.path != "/v1/completions":
            return 404, {"detail": "Not Found"}, {}
        prompt = request.body["prompt"]
        hit = self.caches and prompt in self.cached
        self.cached.add(prompt)
        # Every prompt also hits a 30-token template.
        details = {"cached_tokens": 30 + hit * len(prompt.split())}
        return 200, {"usage": {"prompt_tokens_details": details}}, {}


@dataclass
class Request:
    method: str
    path: str
    key: str
    headers: dict
    body: dict | None
    at: float


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        body = json.loads(raw) if raw else None
        request = Request(self.command, self.path, key, dict(self.headers), body, time.monotonic())
        status, answer, headers = self.server.toy.answer(request)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = handle_any

    def log_message(self, *args):
        pass


@pytest.fixture
def start_toy():
    servers = []

    def start():
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.toy = Toy(url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server.toy

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def toy(start_toy):
    return start_toy()
