import json
import socket
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from kvguard.cli import app

HOSTILE = '<script>alert(1)</script><img src=//x onerror=1>"[red]{{7*7}}\x1b[2J\u202e\ud800'


def audit(toy, *flags, url=None, **env):
    keys = {"KVGUARD_KEY_A": toy.key_a, "KVGUARD_KEY_B": toy.key_b + "\r\n", "COLUMNS": "400"}
    flags = ["audit", "--url", url or toy.url, "--max-trials", "25", *map(str, flags)]
    return CliRunner().invoke(app, flags, env=keys | env)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_server_text_stays_text_and_echoed_keys_are_hidden_in_every_output(toy, tmp_path):
    def override(request):
        if request.path == "/api/chat":
            return 500, {"error": f"{HOSTILE} {request.key} or {toy.key_b[:20]}..."}, {}
        if request.path == "/api/generate":
            return 400, b"x" * 190 + request.key.encode(), {}

    toy.override, toy.model = override, HOSTILE + toy.key_a
    result = audit(toy, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html", url=toy.url + "/v1/")
    assert result.exit_code == 1, result.output
    report, html = (tmp_path / "r.json").read_text(), (tmp_path / "r.html").read_text()
    page = Page(html)
    assert "script" not in page.tags
    assert [link.split(",")[0] for link in page.links] == ["data:image/svg+xml;base64"]
    for text in (page.text, result.stdout, json.loads(report)["model"]):
        assert '<script>alert(1)</script><img src=//x onerror=1>"[red]{{7*7}}[2J' in text
    for text in (html, report, result.output):
        assert "***" in text
        assert "\u202e" not in text
        assert not any(key[i : i + 8] in text for key in (toy.key_a, toy.key_b) for i in range(len(key) - 7))
    parsed = json.loads(report)
    assert (parsed["version"], parsed["verdict"]) == (1, "leak")
    assert len(parsed["findings"][0]["measurement"]["seconds"]["b_same"]) == 25


def test_a_dead_control_exits_3_and_says_what_would_settle_it(toy):
    toy.caches = False
    result = audit(toy, "--alpha", "1e-9", "--user-a", "ann", "--tenant-b", "globex")
    assert result.exit_code == 3, result.output
    assert "To settle it" in result.stdout
    sent = {(r.key, r.headers.get("X-User-Id"), r.headers.get("X-Tenant-Id")) for r in toy.requests}
    assert sent == {(toy.key_a, "ann", None), (toy.key_b, None, "globex"), ("", None, None)}


@pytest.mark.parametrize(
    ("flags", "changes", "cause"),
    [
        ([], {"KVGUARD_KEY_A": None}, "set KVGUARD_KEY_A"),
        ([], {"KVGUARD_KEY_B": "two\nsecret lines"}, "caller B: a key must be"),
        ([], {"url": "127.0.0.1:1"}, "http://"),
        ([], {"url": "http://127.0.0.1:99999"}, "port"),
        ([], {"url": "http://me:secret@127.0.0.1:1"}, "no user, password"),
        (["--effect", "nan"], {}, "effect must be between"),
        (["--max-trials", "1000000000"], {}, "max-trials must be between"),
        (["--html", "missing/r.html"], {}, "cannot write"),
        (["--json", "."], {}, "is a folder"),
        (["--json", "r", "--html", "./r"], {}, "same file"),
    ],
)
def test_a_wrong_call_exits_2_before_any_request(toy, tmp_path, monkeypatch, flags, changes, cause):
    monkeypatch.chdir(tmp_path)
    result = audit(toy, *flags, **changes)
    assert (result.exit_code, toy.requests) == (2, [])
    assert cause in result.stderr
    assert "secret" not in result.output


def test_a_key_that_the_server_refuses_exits_2(toy):
    result = audit(toy, KVGUARD_KEY_B="not-a-known-key")
    assert result.exit_code == 2
    assert "B got HTTP 401" in result.stderr


def test_a_server_that_does_not_answer_exits_2(toy):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        result = audit(toy, url=f"http://127.0.0.1:{unanswered.getsockname()[1]}")
    assert result.exit_code == 2
    assert "no answer from the server" in result.stderr
