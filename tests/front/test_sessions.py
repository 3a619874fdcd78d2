import inspect
import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvguard.serving.bounds import histories
from kvguard.serving.bounds.histories import Histories
from kvguard.sglang.versions import IS_1_0
from kvguard.testing.server import greedy

NAMES = (f"session-{number}" for number in itertools.count())


def open_session(site, who, **fields):
    return site.post("/open_session", who, {"capacity_of_str_len": 1000, "session_id": next(NAMES)} | fields)


def turn(site, session, ids, rid=None, params=None, **fields):
    body = greedy(ids, 2) | {"rid": rid, "session_params": {"id": session, **(params or {})}} | fields
    return site.post("/generate", "acme", body)


@pytest.fixture
def session(site):
    name = open_session(site, "acme").raise_for_status().json()
    yield name
    site.post("/close_session", "acme", {"session_id": name})


def test_a_tenant_has_so_many_sessions_and_each_that_ends_frees_its_place(site):
    who = site.add_tenant(max_sessions=2)
    first, _ = (open_session(site, who).raise_for_status().json() for _ in range(2))
    refused = open_session(site, who)
    assert (refused.status_code, "at most 2 sessions" in refused.text) == (429, True)
    assert open_session(site, "globex").status_code == 200
    site.post("/close_session", who, {"session_id": first})
    assert open_session(site, who, timeout=0).status_code == 200
    site.until(lambda: open_session(site, who).is_success)
    assert open_session(site, who).status_code == 429
    site.post("/kvguard/purge", "admin", {"tenant": who}).raise_for_status()
    assert [open_session(site, who).status_code for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize(
    ("name", "value"),
    [("timeout", "nan"), ("timeout", -1), ("capacity_of_str_len", 2**63), ("session_id", 7)],
)
def test_a_session_field_out_of_range_is_named(site, name, value):
    response = open_session(site, "acme", **{name: value})
    assert (response.status_code, name in response.text) == (400, True)


TURNS = st.fixed_dictionaries(
    {"new": st.lists(st.integers(10, 999), min_size=1, max_size=3), "own": st.sampled_from("abc")},
    optional={
        "rid": st.sampled_from("abc"),
        "offset": st.sampled_from([0, 1, 3, -1, -99, 99]),
        "replace": st.booleans(),
        "drop_previous_output": st.booleans(),
    },
)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(steps=st.lists(TURNS, min_size=4, max_size=8))
def test_each_turn_equals_its_history_sent_alone(site, steps):
    name, known = open_session(site, "acme").json(), {}
    for step in steps:
        new, own, params = (
            step["new"],
            step["own"],
            {k: v for k, v in step.items() if k not in ("new", "own")},
        )
        response = turn(site, name, new, own, params)
        if response.status_code == 400:
            # An unknown turn, or one that a replacement may have dropped.
            assert "rid" in params and not known.get(params["rid"], (0, 0, False))[2]
            continue
        prompt, output, _ = known[params["rid"]] if "rid" in params else ([], [], True)
        history = prompt if params.get("drop_previous_output") else prompt + output
        whole = history[: params.get("offset") or None] + new
        alone = site.post("/generate", "acme", greedy(whole, 2)).json()
        assert response.json()["output_ids"] == alone["output_ids"]
        assert response.json()["meta_info"]["prompt_tokens"] == len(whole)
        if params.get("replace"):
            known = {rid: (*kept[:2], rid == params.get("rid")) for rid, kept in known.items()}
        known[own] = (whole, alone["output_ids"], True)
    site.post("/close_session", "acme", {"session_id": name})


@pytest.mark.skipif(IS_1_0, reason="SGLang 1.0 refuses every replacement")
def test_stock_raises_in_its_scheduler_on_replacing_everything():
    from sglang.srt.managers.io_struct import SessionParams
    from sglang.srt.session.session_controller import Session, SessionReqNode

    stock = Session(1000)
    stock.req_nodes["first"] = SessionReqNode(SimpleNamespace(rid="first", finished_reason="length"))
    second = SimpleNamespace(session_params=SessionParams(replace=True))
    with pytest.raises(RuntimeError, match="changed size"):
        inspect.unwrap(Session.create_req)(stock, second, None, 100)


def test_replacing_everything_ends_the_running_turn_and_forgets_the_rest(site, session):
    turn(site, session, [11, 12], "first").raise_for_status()
    with site.stream("acme", rid="second", session_params={"id": session, "rid": "first"}) as running:
        assert turn(site, session, [13], params={"rid": "second"}).status_code == 400
        replacing = turn(site, session, [13], params={"replace": True}).raise_for_status()
        assert list(running)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert replacing.json()["meta_info"]["prompt_tokens"] == 1
    assert turn(site, session, [13], params={"rid": "first"}).status_code == 400


def test_replacing_drops_only_the_turns_that_follow(site, session):
    for rid, parent in (("root", None), ("child", "root"), ("grandchild", "child"), ("other", None)):
        turn(site, session, [11], rid, {"rid": parent}).raise_for_status()
    turn(site, session, [12], params={"rid": "root", "replace": True}).raise_for_status()
    kept = [
        turn(site, session, [13], params={"rid": rid}) for rid in ("root", "child", "grandchild", "other")
    ]
    assert [response.status_code for response in kept] == [200, 400, 400, 200]


def test_a_refused_turn_cannot_be_continued(site, session):
    turn(site, session, [11] * 400, "first").raise_for_status()
    assert turn(site, session, [12] * 16_200, "long", {"rid": "first"}).status_code == 400
    assert turn(site, session, [13], params={"rid": "long"}).status_code == 400
    assert turn(site, session, [13], params={"rid": "first"}).status_code == 200


def test_samples_branch_from_one_turn_but_cannot_replace_each_other(site, session):
    turn(site, session, [11, 12], "first").raise_for_status()
    three = {"sampling_params": {"n": 3, "max_new_tokens": 2, "temperature": 0}}
    samples = turn(site, session, [13], params={"rid": "first"}, **three).json()
    assert [sample["meta_info"]["prompt_tokens"] for sample in samples] == [5] * 3
    assert turn(site, session, [13], params={"rid": "first", "replace": True}, **three).status_code == 400


def test_a_turn_outlives_the_closing_of_its_session(site, session):
    with site.stream("acme", session_params={"id": session}) as running:
        site.post("/close_session", "acme", {"session_id": session}).raise_for_status()
        assert site.goes_on(running)
    assert open_session(site, "acme", session_id=session).status_code == 200


def test_the_oldest_turns_make_room_in_any_of_the_tenants_sessions():
    kept, quarter = Histories(), histories.MAX_HISTORY_TOKENS // 4
    for name in "ab":
        kept.open(name)
    dropped = [kept.add("ab"[number % 2], str(number), None, quarter) for number in range(6)]
    assert dropped == [[], [], [], [], [("a", "0")], [("b", "1")]]
    assert kept.add("a", "4", "2", quarter) == []
    kept.close("b")
    assert kept.add("a", "6", "4", 2 * quarter) == []
    assert kept.forget_after("a", "2") == ["4", "6"]
