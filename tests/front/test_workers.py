"""Two tokenizer workers. Each test keeps a connection to each, since either may take a new one."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from kvguard.policy import key_digest
from kvguard.testing import tiny_model

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def site(new_site):
    flags = ("--tokenizer-worker-num", "2", "--enable-metrics", "--enable-response-store")
    site = new_site()
    site.document["usage_log"] = "usage.jsonl"
    site.document["tenants"]["billed"] = {"keys": [key_digest(site.keys["billed"])]}
    site.save()
    with site.running(
        tiny_model(),
        *flags,
        "--served-model-name",
        "tiny",
        "--max-total-tokens",
        "32768",
        SGLANG_TIMEOUT_KEEP_ALIVE="600",
        SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT="300",  # a busy machine starts a worker slowly
    ) as site:
        site.until(lambda: site.server.log().count("fired up") == 2, seconds=300)
        yield site


def answering_process(site, http):
    response = http.get("/ready")
    port = response.extensions["network_stream"].get_extra_info("client_addr")[1]
    for child in psutil.Process(site.server.process.pid).children(recursive=True):
        if any(link.raddr and link.raddr.port == port for link in child.net_connections("tcp")):
            return child.pid


@pytest.fixture
def on(site):
    """`on(n)` is the site as seen over a new connection to worker n."""
    clients, workers = [], []

    def connect(worker):
        for _ in range(300):
            clients.append(httpx.Client(base_url=site.server.url, timeout=60, trust_env=False, limits=limits))
            pid = answering_process(site, clients[-1])
            workers.extend({pid} - set(workers))
            if workers.index(pid) == worker:
                return dataclasses.replace(site, server=dataclasses.replace(site.server, http=clients[-1]))
        pytest.fail("one worker took every connection")

    limits = httpx.Limits(max_connections=1, keepalive_expiry=600)
    yield connect
    for client in clients:
        client.close()


def test_each_worker_authenticates_and_they_agree_on_namespaces(site, on):
    first, second, prompt = on(0), on(1), site.prompt()
    first.hit("acme", prompt)
    assert second.hit("acme", prompt) > 50
    assert second.hit("globex", prompt) == 0
    for worker in (first, second):
        assert worker.ask(None, prompt).status_code == 401
        assert worker.get("/server_info", "acme").status_code == 403
        assert worker.get("/health_generate", None).status_code == 200


def test_ids_and_sessions_are_private_across_workers(on):
    first, second = on(0), on(1)
    with on(0).stream("acme", rid="job-1") as events:
        assert second.ask("globex", "hello", rid="job-1").json()["meta_info"]["id"] == "job-1"
        assert second.ask("acme", "hello", rid="job-1").json()["error"]["message"].endswith(": job-1")
        for rid in ("job-1", "job", "0", "a"):
            second.post("/abort_request", "globex", {"rid": rid})
        assert first.goes_on(events)
        second.post("/abort_request", "acme", {"rid": "job-1"})
        assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    first.post("/open_session", "acme", {"capacity_of_str_len": 100, "session_id": "s"}).raise_for_status()
    assert second.ask("acme", "hello", session_params={"id": "s"}).status_code == 200
    assert second.ask("globex", "hello", session_params={"id": "s"}).status_code == 400


def test_the_limit_and_the_counters_span_both_workers(site, on):
    workers = [on(0), on(1)]
    with on(0).stream("small"), on(1).stream("small"):
        assert [worker.ask("small", "hello").status_code for worker in workers] == [429, 429]
        for worker in workers:
            site.until(lambda worker=worker: worker.status()["tenants"]["small"]["requests"] == 2)
            assert 'kvguard_requests_total{tenant="small"} 2.0' in worker.get("/metrics", "metrics").text
    site.until(lambda: workers[0].ask("small", "", text=["one", "two"]).is_success)


def test_both_workers_log_what_their_clients_were_told_under_load(site, on):
    def send(worker):
        prompt = site.prompt()
        return [worker.ask("billed", prompt + " sky" * extra).json()["meta_info"] for extra in range(10)]

    with ThreadPoolExecutor(8) as pool:
        told = [meta for metas in pool.map(send, [on(n % 2) for n in range(8)]) for meta in metas]
    kinds = ("prompt_tokens", "cached_tokens", "completion_tokens")
    logged = site.usage("billed", 80)
    assert sorted([line[kind] for kind in kinds] for line in logged) == sorted(
        [meta[kind] for kind in kinds] for meta in told
    )
    assert len({line["id"] for line in logged}) == 80


def test_a_receipt_knows_of_what_another_worker_has_stored(site, on):
    def held():
        return on(1).post("/kvguard/purge", "admin", {"tenant": "brief"}).json()["held"]

    assert not held()
    on(0).post("/open_session", "brief", {"capacity_of_str_len": 1}).raise_for_status()
    assert [held(), held()] == [True, False]


def test_a_purge_on_one_worker_reaches_the_other(site, on):
    first, second, prompt = on(0), on(1), site.prompt()
    stored = first.post(
        "/v1/responses", "prod", {"model": "tiny", "input": "hello", "max_output_tokens": 16}
    ).json()["id"]
    first.post("/open_session", "prod", {"capacity_of_str_len": 100, "session_id": "s"}).raise_for_status()
    first.hit("prod", prompt)
    assert first.get(f"/v1/responses/{stored}", "prod").status_code == 200
    assert first.get(f"/v1/responses/{stored}", "globex").status_code == 404
    with on(0).stream("prod") as events:
        second.post("/kvguard/purge", "admin", {"tenant": "prod"}).raise_for_status()
        assert first.get(f"/v1/responses/{stored}", "prod").status_code == 404
        assert "error" in list(events)[-1]
    assert first.ask("prod", "hello", session_params={"id": "s"}).status_code == 400
    assert first.hit("prod", prompt) == 0


def test_a_suspension_ends_streams_on_both_workers(site, on):
    with on(0).stream("odd") as first, on(1).stream("odd") as second:
        site.document["tenants"]['o"dd\\ñame {x}']["suspended"] = True
        site.save()
        assert [list(events)[-1]["error"]["code"] for events in (first, second)] == [403, 403]


def test_sessions_are_counted_over_both_workers(site, on):
    who = site.add_tenant(max_sessions=2)
    first, second = on(0), on(1)
    site.until(lambda: all(worker.get("/v1/models", who).is_success for worker in (first, second)))
    opened = [worker.post("/open_session", who, {"capacity_of_str_len": 1}) for worker in (first, second) * 2]
    assert [response.status_code for response in opened] == [200, 200, 429, 429]
