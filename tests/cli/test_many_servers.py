"""`status`, `purge` and `register`, against small servers that lag, fail or answer nonsense."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from kvguard.policy import Policy

KEY = "the-operators-key"


def status(fingerprint, error=None, active=True):
    return {
        "kvguard": "0.1.0",
        "sglang": "0.5.23",
        "active": active,
        "policy": {"fingerprint": fingerprint, "error": error},
        "guarded": ["Page checks"],
        "given_up": [],
        "tenants": {"acme": {"running": 2}},
        "replicas": [{"violations": {"owner": 1}}, {"violations": {"owner": 2}}],
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers["Authorization"], body and json.loads(body)))
        answer = self.server.answers.get(self.path)
        self.send_response(404 if answer is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(kvguard, monkeypatch):
    for name in ("ADMIN", "ROUTER"):
        monkeypatch.setenv(f"KVGUARD_{name}_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answers, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def listing(server, *names):
    server.answers["/router/workers"] = {"workers": [{"url": f"{server.url}/{name}"} for name in names]}
    return f"--router={server.url}/router"


def test_status_says_which_servers_lag_behind_the_policy(kvguard, keys, server):
    now = Policy.load("kvguard.toml").fingerprint
    answers = {
        "current": status(now),
        "old": status("old"),
        "older": status("old"),
        "refusing": status("old", "a mistake\x1b[2J"),
        "stuck": status(now, active=False),
        "odd": {"policy": 7},
    }
    server.answers = {f"/{name}/kvguard/status": answer for name, answer in answers.items()}
    router = listing(server, *answers, "gone")
    result = kvguard("status", router, "--json")
    states = [row["state"] for row in result.json()["servers"]]
    assert (result.code, states) == (
        1,
        ["ok", "lags", "lags", "refuses its file", "stuck", "missed", "missed"],
    )
    assert result.json()["servers"][0].items() >= {"incidents": 3, "running": 2}.items()
    table = kvguard("status", router).out
    assert (len(table.splitlines()), "\x1b" in table) == (8, False)
    assert kvguard("status", f"--url={server.url}/current").code == 0
    assert kvguard("status", router, "--policy=missing.toml").code == 2

    Path("kvguard.toml").unlink()
    assert [row["state"] for row in kvguard("status", router, "--json").json()["servers"]][:2] == [
        "differs",
        "ok",
    ]


def test_a_policy_that_names_a_file_of_tools_is_recognized(kvguard, keys, server):
    Path("tools.json").write_text('[{"type": "function", "function": {"name": "f"}}]')
    with open("kvguard.toml", "a") as file:
        file.write('\n[[public_prefixes]]\nname = "p"\nsystem = "s"\ntools_file = "tools.json"\n')
    server.answers["/kvguard/status"] = status(Policy.load("kvguard.toml").fingerprint)
    assert kvguard("status", "--url", server.url).code == 0
    Path("tools.json").write_text('[{"type": "function", "function": {"name": "g"}}]')
    assert "lags" in kvguard("status", "--url", server.url).out


def test_a_receipt_names_every_server_and_every_list_that_was_missed(kvguard, server):
    server.answers["/one/kvguard/purge"] = {"replicas": [{}]}
    result = kvguard(
        "purge", "acme", listing(server, "one@0", "one@1", "gone"), f"--router={server.url}/none"
    )
    assert (result.code, result.json()["missed"]) == (1, [f"{server.url}/gone", f"{server.url}/none"])
    assert [path for path, _, _ in server.seen].count("/one/kvguard/purge") == 1
    assert [key for path, key, _ in server.seen if path.endswith("/workers")] == [None, None]


@pytest.mark.parametrize("workers", [[], [{"url": "grpc://127.0.0.1:1"}], [7], None])
def test_a_router_that_lists_no_usable_server_is_no_success(kvguard, server, workers):
    server.answers["/workers"] = {"workers": workers}
    result = kvguard("purge", "acme", f"--router={server.url}")
    assert (result.code, result.json()["missed"]) == (1, [server.url])


def test_every_address_of_a_name_is_asked(kvguard, server, monkeypatch):
    server.answers["/kvguard/purge"], resolve = {"replicas": [{}]}, socket.getaddrinfo
    with ThreadingHTTPServer(("127.0.0.2", server.server_port), Handler) as second:
        second.seen, second.answers = [], {}
        threading.Thread(target=second.handle_request, daemon=True).start()

        def two_addresses(host, *arguments, **options):
            hosts = ("127.0.0.1", "127.0.0.2") if host == "replicas.test" else (host,)
            return [entry for one in hosts for entry in resolve(one, *arguments, **options)]

        monkeypatch.setattr(socket, "getaddrinfo", two_addresses)
        receipt = kvguard("purge", "acme", f"--dns=http://replicas.test:{server.server_port}").json()
    assert [one["ok"] for one in receipt["servers"]] == [True, False]
    assert receipt["missed"] == [f"http://127.0.0.2:{server.server_port}"]


def test_a_call_that_names_no_server_is_wrong(kvguard, server):
    for command in (["status"], ["purge", "acme"], ["status", "--dns=replicas:1"]):
        assert kvguard(*command).code == 2


def test_register_adds_only_the_replicas_that_are_up_and_not_listed(kvguard, server):
    server.answers["/new/model_info"] = {}
    urls = [f"--url={server.url}/{name}" for name in ("listed", "down", "new")]
    result = kvguard("register", listing(server, "listed"), *urls)
    assert (result.code, "/down" in result.err, KEY in result.err) == (1, True, False)
    assert [body for _, _, body in server.seen if body] == [{"url": f"{server.url}/new", "api_key": KEY}]
    assert kvguard("register", listing(server, "listed", "down", "new"), *urls).code == 0
