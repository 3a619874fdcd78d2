import contextlib
import signal
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
import tomlkit

from kvguard.policy import edits, key_digest
from kvguard.testing.server import bearer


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


class Belongings:
    """A stored response, a session and a cached prompt."""

    def __init__(self, site, name, **headers):
        self.site, self.prompt = site, site.prompt()
        body = {"model": "tiny", "input": "hello", "max_output_tokens": 16}
        self.response = site.post("/v1/responses", name, body, **headers).json()["id"]
        session = {"capacity_of_str_len": 1000, "session_id": "s"}
        site.post("/open_session", name, session, **headers).raise_for_status()
        site.hit(name, self.prompt, headers)

    def found_by(self, who, **headers):
        site, sent = self.site, {name.replace("_", "-"): value for name, value in headers.items()}
        stored = site.server.http.get(f"/v1/responses/{self.response}", headers=bearer(site.keys[who]) | sent)
        return [
            stored.status_code == 200,
            site.ask(who, "hello", headers, session_params={"id": "s"}).status_code == 200,
            site.hit(who, self.prompt, headers) > 50,
        ]


@contextlib.contextmanager
def alert(site, text):
    """Writes a file in place, which the server must refuse, and then restores the one in force."""
    before = site.path.read_text()
    site.path.write_text(text)
    try:
        yield site.until(lambda: site.status()["policy"]["error"])
    finally:
        site.path.write_text(before)
        site.until(lambda: site.status()["policy"]["error"] is None)


def with_last_tenant(site, name):
    """The policy's text, in which this tenant's table comes last."""
    site.document["tenants"] = site.document.pop("tenants")
    site.document["tenants"][name] = site.document["tenants"].pop(name)
    return tomlkit.dumps(site.document)


def test_a_tenant_that_was_cut_off_gets_its_data_back_and_a_newcomer_to_its_name_none(site):
    name = site.add_tenant()
    kept, text = Belongings(site, name), with_last_tenant(site, name)
    site.path.write_text(text[: text.index(f"[tenants.{name}]")])
    site.until(lambda: site.ask(name, "hello").status_code == 401)
    site.reload()
    assert kept.found_by(name) == [True] * 3
    del site.document["tenants"][name]
    site.reload()
    site.document["tenants"][name] = {"keys": [key_digest(site.keys["newcomer"])]}
    site.reload()
    assert kept.found_by("newcomer") == [False] * 3


def test_a_purge_erases_a_removed_tenant_at_once(site):
    name = site.add_tenant()
    kept, table = Belongings(site, name), site.document["tenants"].pop(name)
    site.reload()
    receipt = site.post("/kvguard/purge", "admin", {"tenant": name}).raise_for_status().json()
    assert receipt["replicas"][0]["tiers"]["device"]["zeroed_tokens"] > 50
    site.document["tenants"][name] = table
    site.reload()
    assert kept.found_by(name) == [False] * 3


def test_a_file_that_ends_early_neither_merges_users_nor_lifts_a_suspension(site):
    name = site.add_tenant(scope="user")
    kept, text = Belongings(site, name, X_User_Id="ann"), with_last_tenant(site, name)
    with alert(site, text[: text.rindex("scope")]) as error:
        assert f"tenants.{name}.scope" in error
        assert kept.found_by(name, X_User_Id="bob") == [False] * 3
        assert kept.found_by(name, X_User_Id="ann") == [True] * 3
    text = with_last_tenant(site, "paused")
    with alert(site, text[: text.rindex("suspended")]):
        assert site.ask("paused", "hello").status_code == 403


def test_a_refused_file_is_no_baseline(site):
    name = site.add_tenant()
    kept, table = Belongings(site, name), site.document["tenants"][name]
    greedy = changed(site.document, "tenants", **{name: table | {"epoch": 1, "reserved_tokens": 10**6}})
    with alert(site, greedy) as error:
        assert "no room" in error
    assert kept.found_by(name) == [True] * 3
    table["keys"] = []
    site.reload()
    assert site.ask(name, "hello").status_code == 401


def test_a_key_is_revoked_from_a_file_that_needs_a_restart(site):
    name = site.add_tenant()
    text = tomlkit.dumps(site.document | {"guard": {"scrub": False}})
    with alert(site, text), site.stream(name) as revoked:
        assert not site.status()["policy_tightened"]
        edits.revoke_key(site.path, key_digest(site.keys[name]))
        assert list(revoked)[-1]["error"]["code"] == site.ask(name, "hello").status_code == 401
        assert site.status()["policy_tightened"]
    assert site.ask(name, "hello").status_code == 200


def test_a_refusal_that_comes_late_has_only_tightened(site):
    name = site.add_tenant()
    table = {"keys": [key_digest(site.keys["premature"])], "reserved_tokens": 10**6}
    try:
        with stuck_scheduler(site):
            site.write(changed(site.document, "tenants", **{name: table}))
            site.until(lambda: site.get("/v1/models", name).status_code == 401)
            assert site.get("/v1/models", "premature").status_code == 401
        assert "no room" in site.until(lambda: site.status()["policy"]["error"])
        assert [site.ask(who, "hello").status_code for who in (name, "premature")] == [401, 401]
    finally:
        site.reload()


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
