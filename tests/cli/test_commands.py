import contextlib
import io
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvguard import Policy, PolicyError
from kvguard.policy import Caller, PolicyWatcher, key_digest

POLICY, SECRET = Path("kvguard.toml"), Path("kvguard.secret")


def whose(key: str, later: float = 0) -> Caller | None:
    return Policy.load(POLICY).authenticate(key.strip(), now=time.time() + later)


def test_init_prints_each_key_once_and_stores_none(kvguard):
    result = kvguard("init", "--tenant", "acme", "--tenant", "[red]größe")
    printed = re.findall(r"kvg_\S+", result.out + result.err)
    tenants = [Caller("tenant", "acme"), Caller("tenant", "[red]größe")]
    assert [whose(key) for key in printed] == [*tenants, Caller("admin"), Caller("metrics")]
    assert "[red]größe" in result.out
    assert "kvg_" not in POLICY.read_text()
    assert SECRET.stat().st_mode & 0o777 == 0o600
    assert SECRET.read_text().strip() not in result.out + result.err


@pytest.mark.parametrize("present", [POLICY, SECRET])
def test_init_overwrites_nothing(kvguard, present):
    present.write_text("mine")
    result = kvguard("init", "--tenant", "acme")
    assert (result.code, result.out) == (2, "")
    assert f"{present}: already exists" in result.err
    assert {file: file.read_text() for file in Path().iterdir()} == {present: "mine"}


@pytest.mark.parametrize("name", ["acme", "ACME", "", "x" * 129, "a\nb", "\udcff"], ids=ascii)
def test_init_with_a_bad_name_writes_nothing(kvguard, name):
    result = kvguard("init", "--tenant", "acme", "--tenant", name)
    assert (result.code, "name" in result.err) == (2, True)
    assert list(Path().iterdir()) == []


def test_check_shows_the_effective_policy_and_no_secret(kvguard, keys):
    POLICY.write_text(POLICY.read_text().replace("[defaults]", "[defaults]\nidle_ttl = '10m'"))
    text, report = kvguard("check", str(POLICY)), kvguard("check", "--json").json()
    assert (text.code, text.err) == (0, "")
    assert re.search(r"globex +1 +tenant +0 +600\b", text.out)
    assert SECRET.read_text().strip() not in text.out
    assert report["fingerprint"] == Policy.load(POLICY).fingerprint
    assert [row["idle_ttl_seconds"] for row in report["tenants"]] == [600, 600]


def test_check_exits_with_2_and_does_not_repeat_a_key_in_clear(kvguard, keys):
    key = keys["tenants"]["acme"]
    POLICY.write_text(POLICY.read_text().replace(key_digest(key), key) + "scpoe = 'user'\n")
    result = kvguard("check")
    assert (result.code, result.out) == (2, "")
    assert "kvguard.toml: tenants.acme.keys[0]: looks like a key in clear" in result.err
    assert "kvguard.toml: tenants.globex.scpoe: unknown setting; did you mean scope?" in result.err
    assert key not in result.err


def test_check_warns_of_what_weakens_the_guard(kvguard, keys):
    SECRET.chmod(0o644)
    POLICY.write_text(POLICY.read_text() + "[guard]\ncheck_pages = false\nscrub = false\n")
    result = kvguard("check")
    assert result.code == 0
    assert re.findall("warning: .*(chmod|check_pages|scrub)", result.err) == ["chmod", "check_pages", "scrub"]


def test_a_tenants_life(kvguard, keys):
    def listed():
        return {row["tenant"]: row for row in kvguard("tenant", "list", "--json").json()}

    key = kvguard("tenant", "add", "initech", "--scope", "user", "--reserved-tokens", "50").out
    assert whose(key) == Caller("tenant", "initech")
    assert (listed()["initech"]["scope"], listed()["initech"]["reserved_tokens"]) == ("user", 50)
    for command, suspended in [("suspend", True), ("suspend", True), ("resume", False)]:
        assert kvguard("tenant", command, "initech").code == 0
        assert listed()["initech"]["suspended"] is suspended
    assert kvguard("tenant", "remove", "initech").code == 0
    assert (whose(key), list(listed())) == (None, ["acme", "globex"])
    assert kvguard("tenant", "remove", "initech").code == 2


def test_rotating_a_key_with_an_overlap_keeps_the_cache_warm(kvguard, keys):
    old, before = keys["tenants"]["acme"], Policy.load(POLICY).namespace("acme")
    (old_id,) = [row["id"] for row in kvguard("key", "list", "--json").json() if row["tenant"] == "acme"]
    new = kvguard("key", "add", "acme", "--expires", "30d").out
    assert kvguard("key", "revoke", old_id, "--after", "1h").code == 0
    assert whose(old) == whose(new) == whose(new, later=3700) == Caller("tenant", "acme")
    assert whose(old, later=3700) is whose(new, later=31 * 86400) is None
    assert Policy.load(POLICY).namespace("acme") == before


def test_a_leaked_key_is_revoked_from_standard_input_and_not_from_an_argument(kvguard, keys, monkeypatch):
    refused = kvguard("key", "revoke", keys["admin"])
    assert (refused.code, whose(keys["admin"])) == (2, Caller("admin"))
    assert keys["admin"] not in refused.err
    monkeypatch.setattr(sys, "stdin", io.StringIO(keys["admin"] + "\r\n"))
    assert kvguard("key", "revoke", "-").code == 0
    assert whose(keys["admin"]) is None


@pytest.mark.parametrize(
    "wrong",
    [[], ["acme", "--admin"], ["nobody"], ["acme", "--expires", "2001-01-01"], ["acme", "--expires", "x"]],
    ids=" ".join,
)
def test_a_wrong_key_command_changes_nothing(kvguard, keys, wrong):
    before = POLICY.read_bytes()
    assert kvguard("key", "add", *wrong)[:2] == (2, "")
    assert POLICY.read_bytes() == before


def test_editing_needs_no_secret_and_finds_the_policy_by_the_environment(kvguard, keys, monkeypatch):
    SECRET.unlink()
    monkeypatch.setenv("KVGUARD_POLICY", str(POLICY.rename("other.toml")))
    key = kvguard("key", "add", "--gateway").out.strip()
    assert key_digest(key) in Path("other.toml").read_text()


def test_an_internal_error_shows_no_key_and_is_not_taken_for_a_leak(kvguard, keys, monkeypatch):
    def fail(_path):
        raise RuntimeError(f"lost {keys['admin']}")

    monkeypatch.setattr(Policy, "load", fail)
    result = kvguard("check")
    assert result.code == 70
    assert "RuntimeError: lost <hidden>" in result.err


@pytest.mark.parametrize(
    ("arguments", "needed", "unwanted"),
    [
        (["-c", "import kvguard"], "kvguard", {"pydantic", "cryptography"}),
        (["-m", "kvguard.cli", "--help"], "typer", {"scipy", "matplotlib"}),
        (["-m", "kvguard.cli", "check"], "pydantic", {"scipy", "matplotlib"}),
    ],
    ids=["import", "help", "check"],
)
def test_nothing_heavy_is_imported(keys, arguments, needed, unwanted):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert needed in imported
    assert not imported & {"torch", "sglang", *unwanted}


def test_service_settings_are_written_and_shown(kvguard, keys):
    options = ["--weight", "2.5", "--max-running-tokens", "4000", "--max-sessions", "0"]
    assert kvguard("tenant", "add", "initech", *options).code == 0
    report = kvguard("check", "--json").json()
    assert report["limits"] == {"max_body_bytes": 134217728, "media": "inline"}
    assert report["tenants"] == kvguard("tenant", "list", "--json").json()
    shown = [(row["weight"], row["max_running_tokens"], row["max_sessions"]) for row in report["tenants"]]
    assert shown == [(1, None, 1000), (1, None, 1000), (2.5, 4000, 0)]
    POLICY.write_text(POLICY.read_text().replace('"inline"', '["https://a.example/Cats"]', 1))
    assert "media=https://a.example/Cats" in kvguard("check").out
    assert "weight: must be greater" in kvguard("tenant", "add", "idle", "--weight", "0").err


@pytest.mark.parametrize(
    "mistake",
    ["scpoe = 'user'", "group = 'none'", "[tenants.twin]\nkeys = ['DIGEST']", "[tenants.half]\nkeys = 7"],
)
def test_revoking_and_suspending_work_despite_an_unrelated_mistake(kvguard, keys, mistake):
    key, watcher = keys["tenants"]["acme"], PolicyWatcher(Policy.load(POLICY), settle=0)
    POLICY.write_text(f"{POLICY.read_text()}{mistake.replace('DIGEST', key_digest(key))}\n")
    assert kvguard("tenant", "resume", "globex").code == 2
    suspended, revoked = kvguard("tenant", "suspend", "globex"), kvguard("key", "revoke", key_digest(key))
    assert (suspended.code, revoked.code) == (0, 0)
    assert "none will start until" in suspended.err
    assert key_digest(key) not in POLICY.read_text()
    with contextlib.suppress(PolicyError):
        watcher.poll()
    assert watcher.policy.authenticate(key) is None
    assert watcher.policy.tenant("globex").suspended
    assert watcher.policy.authenticate(keys["admin"])


@pytest.mark.parametrize("mistake", ["[tenants.half", "old_keys = ['DIGEST']"])
def test_a_revocation_that_cannot_be_written_fails_loudly(kvguard, keys, mistake):
    digest = key_digest(keys["tenants"]["acme"])
    POLICY.write_text(before := f"{POLICY.read_text()}{mistake.replace('DIGEST', digest)}\n")
    result = kvguard("key", "revoke", digest)
    assert (result.code, POLICY.read_text()) == (2, before)
    assert "Revoked" not in result.err and "by hand" in result.err
