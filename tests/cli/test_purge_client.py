"""The client's side of a purge, against small servers that fail in the ways that networks and proxies do."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

KEY = "the-admin-key"
ANSWERS = {
    "good": (200, '{"replicas": [{"replica": 0}]}'),
    "denied": (401, f'{{"error": "Bearer {KEY} is unknown"}}'),
    "login": (200, "<html>Sign in</html>"),
    "other": (200, '{"status": "ok"}'),
    "moved": (307, ""),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        status, text = ANSWERS[self.path.split("/")[1]]
        self.send_response(status)
        self.send_header("Location", "/good/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(kvguard, monkeypatch):
    monkeypatch.setenv("KVGUARD_ADMIN_KEY", KEY + "\n")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("flags", "subject"), [([], {"tenant": "café"}), (["--group"], {"group": "café"})])
def test_the_receipt_holds_the_servers_answer(kvguard, server, flags, subject):
    result = kvguard("purge", "café", *flags, "--url", f"{server.url}/good/v1/")
    assert server.seen == [("/good/kvguard/purge", f"Bearer {KEY}", subject)]
    assert result.code == 0
    assert result.json().items() >= {"version": 1, "ok": True, **subject}.items()
    assert result.json()["servers"][0]["answer"] == {"replicas": [{"replica": 0}]}


def test_every_server_is_tried_and_any_failure_fails_the_command(kvguard, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{closed.getsockname()[1]}"]
        urls += [f"{server.url}/{name}" for name in ("denied", "login", "other", "moved", "good")]
        result = kvguard("purge", "acme", *(f"--url={url}" for url in urls))
    assert (result.code, result.json()["ok"]) == (1, False)
    assert [entry["ok"] for entry in result.json()["servers"]] == [False] * 5 + [True]
    assert len(server.seen) == 5, "the redirect was followed"
    assert KEY not in result.out + result.err


def test_a_silent_server_times_out(kvguard, server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = kvguard("purge", "a", "--timeout=0.1", f"--url=http://127.0.0.1:{silent.getsockname()[1]}")
    assert (result.code, "Timeout" in result.err) == (1, True)


def test_a_wrong_call_sends_nothing(kvguard, server, monkeypatch):
    good = f"{server.url}/good"
    for url in (good.removeprefix("http://"), good.replace("//", "//me:hunter2@"), "http://[", ""):
        result = kvguard("purge", "acme", "--url", good, "--url", url)
        assert (result.code, "hunter2" in result.err) == (2, False)
    monkeypatch.delenv("KVGUARD_ADMIN_KEY")
    result = kvguard("purge", "acme", "--url", good)
    assert (result.code, "KVGUARD_ADMIN_KEY" in result.err) == (2, True)
    assert server.seen == []
