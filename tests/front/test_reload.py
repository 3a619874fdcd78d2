import contextlib
import signal
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
import tomlkit

from kvguard.policy import key_digest


def metric(site, name):
    [line] = (
        line for line in site.get("/metrics", "metrics").text.splitlines() if line.startswith(name + " ")
    )
    return float(line.split()[1])


def test_keys_overlap_and_expire_while_the_cache_stays_warm(site):
    name, prompt = site.add_tenant(), site.prompt()
    site.hit(name, prompt)
    keys = site.document["tenants"][name]["keys"]
    keys[0] = {"digest": keys[0], "expires": datetime.now(UTC) + timedelta(seconds=6)}
    keys.append(key_digest(site.keys[f"{name}-new"]))
    site.reload()
    assert site.hit(name, prompt) > 50
    site.until(lambda: site.ask(name, "hello").status_code == 401)
    assert site.hit(f"{name}-new", prompt) > 50


CHANGES = {
    "suspended": (lambda tenants, name: tenants[name].update(suspended=True), 403),
    "removed": (lambda tenants, name: tenants.pop(name), 401),
    "key revoked": (lambda tenants, name: tenants[name].update(keys=[key_digest(name)]), 401),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_revocation_ends_the_tenants_streams_within_five_seconds(site, change):
    edit, status = CHANGES[change]
    name = site.add_tenant()
    with site.stream(name) as revoked, site.stream("globex") as bystander:
        edit(site.document["tenants"], name)
        site.save()
        began = time.monotonic()
        assert list(revoked)[-1]["error"]["code"] in (401, 403)
        assert time.monotonic() - began < 5
        assert site.goes_on(bystander)
    assert site.ask(name, "hello").status_code == status
    site.until(
        lambda: sum(load["num_running_reqs"] for load in site.get("/v1/loads", "admin").json()["loads"]) == 0
    )


@contextlib.contextmanager
def stuck_scheduler(site):
    children = psutil.Process(site.server.process.pid).children(recursive=True)
    [scheduler] = (child for child in children if "scheduler" in " ".join(child.cmdline()))
    scheduler.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        scheduler.send_signal(signal.SIGCONT)


def test_a_stuck_scheduler_delays_no_revocation(site):
    name = site.add_tenant()
    with site.stream(name) as revoked, stuck_scheduler(site):
        site.document["tenants"][name]["suspended"] = True
        site.save()
        began = time.monotonic()
        assert list(revoked)[-1]["error"]["code"] == 403
        assert time.monotonic() - began < 5
        assert site.ask(name, "hello").status_code == 403
        assert metric(site, "kvguard_guard_active") == 0
    assert metric(site, "kvguard_guard_active") == 1


def test_a_removed_tenants_name_comes_back_empty(site):
    name = site.add_tenant()
    stored = site.post(
        "/v1/responses", name, {"model": "tiny", "input": "hello", "max_output_tokens": 16}
    ).json()["id"]
    assert site.get(f"/v1/responses/{stored}", name).status_code == 200
    table = site.document["tenants"].pop(name)
    site.reload()
    site.document["tenants"][name] = table
    site.reload()
    assert site.get(f"/v1/responses/{stored}", name).status_code == 404


def changed(document, table, **settings):
    return tomlkit.dumps(document | {table: document[table] | settings})


BAD = {
    "half written": (lambda document: tomlkit.dumps(document)[:-9], "kvguard.toml"),
    "hook missing": (lambda document: changed(document, "gateway", identity_hook="gone:f"), "identity_hook"),
    "reserves too much": (
        lambda document: changed(document, "groups", corp={"reserved_tokens": 10**6}),
        "reserv",
    ),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_keeps_the_last_good_policy_and_raises_the_alarm(site, fault):
    text, cause = BAD[fault]
    failures, before = metric(site, "kvguard_policy_reload_failures_total"), site.status()["policy"]
    site.write(text(site.document))
    try:
        site.until(lambda: metric(site, "kvguard_policy_failing") == 1)
        assert metric(site, "kvguard_policy_reload_failures_total") == failures + 1
        assert site.status()["policy"]["fingerprint"] == before["fingerprint"]
        assert site.events()[-1]["event"] == "reload_failed"
        assert cause in site.events()[-1]["error"]
        assert site.ask("prod", "hello").status_code == 200
    finally:
        site.reload()
    assert metric(site, "kvguard_policy_failing") == 0
    assert site.events()[-1]["event"] == "reload"


def test_a_raised_epoch_takes_effect_on_the_next_request(site):
    name, prompt = site.add_tenant(), site.prompt()
    site.hit(name, prompt)
    assert site.hit(name, prompt) > 50
    site.document["tenants"][name]["epoch"] = 1
    site.reload()
    assert [site.hit(name, prompt) > 50 for _ in range(2)] == [False, True]
