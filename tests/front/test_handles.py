import pytest

from kvguard.sglang.versions import IS_1_0
from kvguard.testing.server import greedy


def last(events):
    return list(events)[-1]


def test_two_tenants_use_one_request_id_and_each_aborts_only_its_own(site):
    with site.stream("acme", rid="job-1") as theirs, site.stream("globex", rid="job-1") as mine:
        assert next(theirs)["meta_info"]["id"] == next(mine)["meta_info"]["id"] == "job-1"
        site.post("/abort_request", "globex", {"rid": "job-1"}).raise_for_status()
        assert last(mine)["meta_info"]["finish_reason"]["type"] == "abort"
        assert site.goes_on(theirs)


def test_no_id_or_prefix_aborts_anothers_request(site):
    with site.stream("acme", rid="job-30") as theirs:
        # Two ids, because SGLang aborts a stream's id once more, two seconds after it has ended.
        for rid, headers, fields in (
            ("job-3", {}, {"rid": "job-3"}),
            ("job-", {"x-override-rid": "job-"}, {}),
        ):
            with site.stream("globex", headers, **fields) as hung_up:
                assert next(hung_up)["meta_info"]["id"] == rid
            site.until(lambda: site.status()["tenants"]["globex"]["running"] == 0)
            site.until(lambda rid=rid: site.ask("globex", "hello", rid=rid).is_success)
        for rid in ("job-30", "job-3", ""):
            assert site.post("/abort_request", "globex", {"rid": rid}).status_code == 200
        assert site.post("/abort_request", "globex", {"abort_all": True}).status_code == 403
        assert site.goes_on(theirs)


def test_a_request_can_be_aborted_by_the_id_that_the_server_chose(site):
    with site.stream("acme") as events:
        site.post("/abort_request", "acme", {"rid": next(events)["meta_info"]["id"]})
        assert last(events)["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_repeated_id_is_an_error_to_its_own_tenant_alone(site):
    with site.stream("acme", rid="busy"):
        assert site.ask("acme", "hello", rid="busy").json()["error"]["message"].endswith(": busy")
        assert site.ask("globex", "hello", rid="busy").json()["meta_info"]["id"] == "busy"


def test_a_refusal_at_the_limit_spares_the_running_request_whose_id_it_repeats(site):
    site.until(lambda: site.status()["tenants"]["small"]["running"] == 0)
    with site.stream("small", rid="retried") as running:
        assert site.ask("small", "", text=["one", "two"], rid=["retried", "new"]).status_code == 429
        assert site.goes_on(running)
    site.until(lambda: site.status()["tenants"]["small"]["running"] == 0)


def test_a_batchs_ids_are_echoed(site):
    for rid, echoed in (("b", ["b_0", "b_1"]), (["x", "y"], ["x", "y"])):
        outputs = site.ask("acme", "", text=["one", "two"], rid=rid).json()
        assert [output["meta_info"]["id"] for output in outputs] == echoed


def test_a_client_cannot_pose_as_a_health_check(site):
    with site.stream("acme"):  # a busy scheduler drops health checks
        answer = site.ask("globex", "hello", rid="HEALTH_CHECK_1")
        if IS_1_0:
            assert (answer.status_code, "reserved prefix" in answer.text) == (400, True)
        else:
            assert answer.json()["meta_info"]["id"] == "HEALTH_CHECK_1"


def begin_session(site, who, name, **headers):
    opened = site.post("/open_session", who, {"capacity_of_str_len": 1000, "session_id": name}, **headers)
    assert opened.json() == name
    site.ask(who, site.prompt(), headers, rid="turn-1", session_params={"id": name}).raise_for_status()


def continue_session(site, who, name, **headers):
    return site.ask(who, " and", headers, session_params={"id": name, "rid": "turn-1"})


@pytest.mark.parametrize(
    ("owner", "other", "name"),
    [
        (("acme", {}), ("globex", {}), "s1"),
        (("prod", {}), ("staging", {}), "s2"),
        (("peruser", {"X_User_Id": "ann"}), ("peruser", {"X_User_Id": "bob"}), "s3"),
    ],
)
def test_anothers_session_is_an_unknown_session(site, owner, other, name):
    unknown = continue_session(site, other[0], name, **other[1])
    begin_session(site, owner[0], name, **owner[1])
    known = continue_session(site, other[0], name, **other[1])
    assert (known.status_code, known.text) == (400, unknown.text)
    assert f"session id {name} does not exist" in known.text
    begin_session(site, other[0], name, **other[1])
    site.post("/close_session", other[0], {"session_id": name}, **other[1]).raise_for_status()
    assert continue_session(site, other[0], name, **other[1]).status_code == 400
    meta = continue_session(site, owner[0], name, **owner[1]).json()["meta_info"]
    assert meta["prompt_tokens"] > meta["cached_tokens"] > 50


def store(site, who, name, **fields):
    body = {"model": "tiny", "input": site.prompt(), "max_output_tokens": 16, "request_id": name} | fields
    return site.post("/v1/responses", who, body)


def test_anothers_stored_response_is_an_unknown_response(site):
    def attempts():
        return [
            (response.status_code, response.text)
            for response in (
                site.get("/v1/responses/resp_1", "globex"),
                site.post("/v1/responses/resp_1/cancel", "globex"),
                store(site, "globex", "resp_2", previous_response_id="resp_1"),
            )
        ]

    unknown = attempts()
    first = store(site, "acme", "resp_1").json()
    assert attempts() == unknown
    assert [status for status, _ in unknown] == [404] * 3
    assert store(site, "globex", "resp_1").json()["id"] == "resp_1"
    assert site.get("/v1/responses/resp_1", "acme").json()["output"] == first["output"]
    second = store(site, "acme", "resp_2", previous_response_id="resp_1").json()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] + 50


def running(site, who):
    return site.status()["tenants"][who]["running"]


LASTING = {"background": True, "max_output_tokens": 8000, "temperature": 0}


def test_only_its_owner_cancels_a_background_response(site):
    site.until(lambda: running(site, "acme") == 0)
    store(site, "acme", "resp_slow", **LASTING).raise_for_status()
    site.until(lambda: running(site, "acme") == 1)
    assert site.post("/v1/responses/resp_slow/cancel", "globex").status_code == 404
    assert site.get("/v1/responses/resp_slow", "acme").json()["status"] == "in_progress"
    assert site.post("/v1/responses/resp_slow/cancel", "acme").json()["status"] == "cancelled"
    site.until(lambda: running(site, "acme") == 0, seconds=10)


@pytest.mark.parametrize(("kind", "name", "who"), [("tenant", "acme", "acme"), ("group", "corp", "staging")])
def test_a_purge_erases_one_tenant_under_load_and_no_other(site, kind, name, who):
    def holdings(tenant):
        return [
            site.hit(tenant, prompt) > 50,
            continue_session(site, tenant, name).is_success,
            site.get(f"/v1/responses/resp_{name}", tenant).is_success,
        ]

    prompt = site.prompt()
    for tenant in (who, "globex"):
        site.hit(tenant, prompt)
        begin_session(site, tenant, name)
        store(site, tenant, f"resp_{name}").raise_for_status()
    assert holdings(who) == [True] * 3
    store(site, who, "resp_running", **LASTING).raise_for_status()
    with site.stream(who) as purged, site.stream("globex") as bystander:
        receipt = site.post("/kvguard/purge", "admin", {kind: name}).raise_for_status().json()
        assert "purged" in last(purged)["error"]["message"]
        assert site.goes_on(bystander)
    assert receipt[kind] == name
    assert who in receipt["front"]["tenants"]
    assert receipt["replicas"][0]["tiers"]
    site.until(lambda: running(site, who) == 0)
    assert site.status()["tenants"][who]["cache_tokens"] == 0
    assert site.get("/v1/responses/resp_running", who).status_code == 404
    assert holdings(who) == [False] * 3
    assert holdings("globex") == [True] * 3


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"tenant": "nobody"}, 404),
        ({"tenant": "corp"}, 404),
        ({"group": "acme"}, 404),
        ({"tenant": "acme", "group": "corp"}, 400),
        ({"tenant": 7}, 400),
        ([], 400),
        (None, 400),
    ],
)
def test_a_bad_purge_erases_nothing(site, body, status):
    prompt = site.prompt()
    site.hit("acme", prompt)
    assert site.post("/kvguard/purge", "admin", body).status_code == status
    assert site.hit("acme", prompt) > 50


def test_a_tenant_at_its_limit_is_told_to_retry_and_others_are_served(site):
    with site.stream("small", rid="first") as first, site.stream("small"):
        for path, body in (
            ("/generate", greedy("hello", 2)),
            ("/v1/responses", {"input": "a", "stream": True}),
        ):
            response = site.post(path, "small", body)
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert site.ask("globex", "hello").status_code == 200
        site.post("/abort_request", "small", {"rid": "first"})
        last(first)
        assert site.ask("small", "", text=["one", "two"], stream=True).status_code == 429
        assert site.ask("small", "hello").status_code == 200
    site.until(lambda: running(site, "small") == 0)
    assert site.ask("small", "", text=["one", "two"]).status_code == 200
    too_many = site.ask("small", "hello", sampling_params={"n": 3})
    assert (too_many.status_code, "at most 2" in too_many.text) == (400, True)
