"""The routing check and the report's record, against a toy router before two replicas with salted caches."""

import asyncio
import contextlib
import json
import os
import random

import pytest

from kvguard.audit import AuditError, Caller, Verdict, run_audit
from kvguard.audit.client import Client
from kvguard.audit.page import render_page
from kvguard.audit.reuse import Trials, judge
from kvguard.audit.routes import Route
from kvguard.audit.routing import check_first, check_routing, routes_to_check
from kvguard.audit.statistics import Plan


def shared_words(prompt, earlier):
    return max((os.path.commonprefix([prompt, other]).count(" ") for other in earlier[-8:]), default=0)  # noqa: RUF071


def router(rule, counts=True):
    routed, cached, busy = ([], []), {}, [None]
    draw = random.Random(0)

    def answer(request):
        prompt = request.body.get("prompt") or request.body["text"]
        matches = [shared_words(prompt, earlier) for earlier in routed]
        if rule == "by prompt" and max(matches) > 0.3 * prompt.count(" "):
            replica = matches.index(max(matches))
        elif rule == "by key":
            replica = 0
        else:
            replica = draw.randrange(2) if busy[0] is None or rule == "at random" else 1 - busy[0]
        busy[0] = replica if request.body.get("stream") else None
        own = cached.setdefault((replica, request.key), [])
        details = {"cached_tokens": shared_words(prompt, own) * (counts or request.path == "/generate")}
        own.append(prompt)
        routed[replica].append(prompt)
        return 200, {"usage": {"prompt_tokens_details": details}}, {}

    return answer


@pytest.mark.parametrize(
    ("rule", "counts", "verdict"),
    [
        ("by prompt", True, Verdict.LEAK),
        ("by key", True, Verdict.ISOLATED),
        ("by load", True, Verdict.ISOLATED),
        ("at random", True, Verdict.ISOLATED),
        ("by prompt", False, Verdict.SKIPPED),
    ],
)
def test_only_a_router_that_goes_by_anothers_prompt_leaks(toy, rule, counts, verdict):
    toy.override, settings = router(rule, counts), toy.settings(alpha=1e-7)

    async def check():
        async with contextlib.aclosing(Client(settings)) as client:
            route = Route("/v1/completions", None)
            return await check_routing(client, route, "routing", Plan.of(settings, 1), lambda: None)

    finding = asyncio.run(check())
    assert finding.verdict is verdict, finding.evidence
    assert (finding.advice is not None) == (verdict is Verdict.SKIPPED)


@pytest.mark.parametrize(("rule", "verdict"), [("by prompt", Verdict.LEAK), ("by key", Verdict.ISOLATED)])
def test_without_a_cache_report_the_native_route_stands_in(toy, rule, verdict):
    toy.override, settings = router(rule, counts=False), toy.settings(alpha=1e-7)
    (routes,) = routes_to_check([Route("/generate", None), Route("/v1/completions", None)]).values()

    async def check():
        async with contextlib.aclosing(Client(settings)) as client:
            return await check_first(client, routes, "routing", Plan.of(settings, 1), lambda: None)

    finding = asyncio.run(check())
    assert (finding.verdict, finding.evidence.startswith("On /generate")) == (verdict, True), finding.evidence


def test_the_report_records_what_was_audited_and_never_the_metrics_key(toy, start_toy):
    key, replica = "kvg_metrics0123456789", start_toy()
    status = {
        "kvguard": "9",
        "sglang": "8",
        "policy": {"fingerprint": "f00d"},
        "guarded": ["<b>"],
        "given_up": [key],
    }
    replica.override = lambda request: (200, status, {}) if request.key == key else None
    report = run_audit(toy.settings(max_trials=25, operator=Caller(key), status_urls=(replica.url, toy.url)))
    parsed, page = json.loads(report.to_json()), render_page(report)
    assert parsed["kvguard"] and parsed["started"] <= parsed["finished"]
    assert parsed["servers"][0].items() >= {"policy": "f00d", "sglang": "8", "guarded": ["<b>"]}.items()
    assert "HTTP 401" in parsed["servers"][1]["error"]
    assert "f00d" in page and "&lt;b&gt;" in page
    assert key not in page + report.to_json()
    assert [request.path for request in toy.requests if request.key == key] == ["/kvguard/status"]


def test_only_the_routes_that_were_asked_for_get_prompts_and_the_summary_says_so(toy):
    report = run_audit(toy.settings(max_trials=25, routes=("/v1/completions",)))
    assert {request.path for request in toy.requests if request.body} == {"/v1/completions"}
    assert "Only the routes that were asked for" in report.summary
    with pytest.raises(AuditError, match="a route must be one of"):
        run_audit(toy.settings(routes=("/v1/nothing",)))


def test_a_stray_count_on_a_passing_row_is_explained(toy):
    trials, draw = Trials(), random.Random(0)
    for number in range(200):
        for name in ("a_first", "a_repeat", "b_same", "b_fresh"):
            getattr(trials.seconds, name).append(draw.random() + (name != "a_repeat"))
            stray = (name, number) == ("b_same", 7)
            getattr(trials.cached_tokens, name).append(600 if name == "a_repeat" else 2 * stray)
    finding, _ = judge("route", trials, Plan.of(toy.settings(), 1))
    assert finding.verdict is Verdict.ISOLATED
    assert "B 1." in finding.evidence and "at most 2 tokens" in finding.evidence
