"""Whole audits of a toy server. No assertion here depends on a time being short."""

import asyncio
import contextlib
import itertools

import pytest

from kvguard.audit import Verdict, client, handles, run_audit
from kvguard.audit.client import Client, ProbeError
from kvguard.audit.routes import Route

ROUTE = "/v1/completions"


def by_check(report):
    return {finding.check: finding for finding in report.findings}


def using(toy, probe, **changes):
    async def run():
        async with contextlib.aclosing(Client(toy.settings(**changes))) as http:
            return await probe(http)

    return asyncio.run(run())


def ask(toy, **changes):
    return using(toy, lambda http: Route(ROUTE, None).ask(http, http.settings.a, "a"), **changes)


def test_a_shared_cache_is_a_leak_and_the_audit_stays_within_its_bounds(toy):
    report = run_audit(toy.settings(max_trials=25))
    assert report.verdict is Verdict.LEAK
    assert "A 25, B 25" in by_check(report)[ROUTE].evidence
    assert report.requests == len(toy.requests) <= (4 + 7 + 8) * 25 + 120
    assert not any("flush" in request.path for request in toy.requests)


def test_a_server_without_a_cache_is_never_isolated(toy):
    toy.caches = False
    report = run_audit(toy.settings(max_trials=25, alpha=1e-9))
    assert report.verdict is Verdict.INCONCLUSIVE
    assert "control did not fire" in by_check(report)[ROUTE].evidence
    assert by_check(report)[ROUTE].advice


def test_a_leak_that_counts_showed_stands_when_the_server_then_fails(toy):
    toy.override = lambda request: (503, {"error": "overloaded"}, {}) if len(toy.requests) > 60 else None
    found = by_check(run_audit(toy.settings(prompt_tokens=600)))
    assert found[ROUTE].verdict is Verdict.LEAK
    assert {found[name].verdict for name in ("response order", "no key", "operator routes")} == {
        Verdict.INCONCLUSIVE
    }


def test_a_route_that_serves_one_caller_only_is_inconclusive_and_open_doors_are_leaks(toy):
    def override(request):
        one_sided = request.path == "/v1/embeddings" and request.key == toy.key_a
        if one_sided or request.path == "/server_info" or not request.key:
            return 200, {"admin_api_key": "the-admin-key"}, {}

    toy.override = override
    report = run_audit(toy.settings(max_trials=25))
    found = by_check(report)
    assert found["/v1/embeddings"].verdict is Verdict.INCONCLUSIVE
    assert found["no key"].verdict is found["operator routes"].verdict is Verdict.LEAK
    assert "the-admin-key" not in report.to_json()


@pytest.mark.parametrize(
    ("b_gets", "a_gets", "expected"),
    [(404, 200, "isolated"), (200, 200, "leak"), (403, 200, "leak"), (404, 404, "skipped")],
)
def test_anothers_stored_response_must_act_like_an_unknown_one(toy, b_gets, a_gets, expected):
    stored = "../../flush_cache?resp_0123456789abcdef"

    def override(request):
        if request.body and request.body.get("store"):
            return 200, {"id": stored}, {}
        if request.method == "GET" and request.path.endswith(stored[-16:]):
            return (a_gets if request.key == toy.key_a else b_gets), {}, {}

    toy.override = override
    finding = using(toy, lambda http: handles.check_stored_response(http, Route("/v1/responses", None), "x"))
    assert finding.verdict == expected
    assert all(r.path.startswith("/v1/responses") and "../" not in r.path for r in toy.requests)


def test_a_session_that_its_owner_cannot_continue_is_not_isolated(toy):
    answers = {"/open_session": "s1", "/generate": {"meta_info": {"prompt_tokens": 1}}}
    toy.override = lambda request: (200, answers.get(request.path), {})
    finding = using(toy, lambda http: handles.check_session(http, Route("/generate", None), handles.SESSION))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert (toy.requests[-1].path, toy.requests[-1].body) == ("/close_session", {"session_id": "s1"})


def test_429_is_retried_after_the_wait_that_the_server_asks_for(toy, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)
    toy.override = lambda request: (429, {}, {"Retry-After": "0.3"}) if len(toy.requests) == 1 else None
    reply = ask(toy)
    assert reply.ok
    assert toy.requests[1].at - toy.requests[0].at >= 0.29


@pytest.mark.parametrize("retry_after", ["", "nan", "Fri, 25 Dec 2026 07:00:00 GMT"])
def test_endless_429_backs_off_and_then_gives_up(toy, monkeypatch, retry_after):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0.002)
    toy.override = lambda request: (429, {}, {"Retry-After": retry_after})
    with pytest.raises(ProbeError, match="429"):
        ask(toy)
    gaps = [later.at - earlier.at for earlier, later in itertools.pairwise(toy.requests)]
    assert len(gaps) == client.MAX_ATTEMPTS - 1
    assert all(gap >= 0.0019 * 2**attempt for attempt, gap in enumerate(gaps))


def test_redirects_and_proxy_variables_send_nothing_elsewhere(toy, start_toy, monkeypatch):
    elsewhere = start_toy()
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    toy.override = lambda request: (307, {}, {"Location": elsewhere.url + ROUTE})
    with pytest.raises(ProbeError, match="307"):
        ask(toy)
    assert (len(toy.requests), elsewhere.requests) == (1, [])


def test_one_callers_cookie_is_not_sent_for_the_other(toy):
    toy.override = lambda request: (200, {}, {"Set-Cookie": "login=a"})

    async def both(http):
        await http.post(http.settings.a, ROUTE, {})
        await http.post(http.settings.b, ROUTE, {})

    using(toy, both)
    assert "Cookie" not in toy.requests[1].headers


def test_an_oversized_reply_is_refused(toy, monkeypatch):
    monkeypatch.setattr(client, "_MAX_BYTES", 1000)
    toy.override = lambda request: (200, b"x" * 2000, {})
    with pytest.raises(ProbeError, match="longer than"):
        ask(toy)
