import json
from pathlib import Path

import pytest

from kvguard import Policy
from kvguard.policy import Caller, PolicyWatcher, key_digest

POLICY = Path("kvguard.toml")
GATEWAY = "[gateway]\nunlisted_tenants = 'defaults'\n"
JWT = "[jwt]\nissuer = 'i'\naudience = 'a'\njwks_url = 'https://id.example.com/'\ntenant_claim = 'org'\n"
PLANS = "[plans.free]\nmax_running_requests = 2\n"


@pytest.fixture
def edit(kvguard, keys):
    """Adds tables to the policy. Returns a function that runs a command, whose result a server must take."""

    def begin(tables=""):
        POLICY.write_text(POLICY.read_text() + tables)
        watcher = PolicyWatcher(Policy.load(POLICY), settle=0)

        def run(line):
            result = kvguard(*line.split())
            assert result.code == 0, result.err
            watcher.poll()
            assert watcher.policy.content == POLICY.read_bytes()
            run.err = result.err
            return watcher.policy

        return run, watcher.policy

    return begin


def test_set_changes_any_setting_and_unset_restores_the_default(edit):
    run, before = edit(PLANS)
    options = "--scope user --idle-ttl 10m --weight 2 --max-sessions 0 --lora-adapter a --lora-adapter b"
    tenant = run(f"tenant set globex --max-running-requests 16 {options}").tenant("globex")
    assert (tenant.max_running_requests, tenant.weight, tenant.max_sessions) == (16, 2, 0)
    assert (tenant.settings.scope, tenant.settings.idle_ttl, tenant.lora_adapters) == (
        "user",
        600,
        {"a", "b"},
    )
    tenant = run("tenant set globex --plan free --unset max-running-requests --unset scope").tenant("globex")
    assert (tenant.max_running_requests, tenant.settings.scope) == (2, "tenant")
    assert run("tenant set globex --external").namespace("globex") == before.namespace("globex")
    assert run("tenant set globex --epoch 1").namespace("globex") != before.namespace("globex")
    joined = run("tenant set acme --group corp").groups["corp"]
    assert run("tenant set acme --unset group").groups["corp"] != joined
    assert "Raised the epoch of corp" in run.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("acme", "give a setting"),
        ("acmee --weight 2", "did you mean acme"),
        ("acme --weight 0", "weight: must be greater"),
        ("acme --plan gold", "there is no [plans.gold]"),
        ("acme --unset keys", "no setting that can be unset"),
        ("acme --weight 2 --unset weight", "both set and unset"),
    ],
)
def test_a_wrong_set_changes_nothing(kvguard, keys, line, cause):
    before, result = POLICY.read_bytes(), kvguard("tenant", "set", *line.split())
    assert (result.code, POLICY.read_bytes()) == (2, before)
    assert cause in result.err


@pytest.mark.parametrize("admitted_by", [GATEWAY, JWT], ids=["gateway", "token"])
def test_an_unlisted_customer_is_limited_suspended_and_barred_by_name(kvguard, edit, admitted_by):
    run, before = edit(admitted_by + PLANS)
    assert run("tenant suspend org-1").tenant("org-1", "free").suspended
    assert run("tenant resume org-1").namespace("org-1", plan="free") == before.namespace(
        "org-1", plan="free"
    )
    policy = run("tenant set org-2 --weight 3")
    assert (policy.tenant("org-2", "free").weight, policy.tenant("org-2", "free").max_running_requests) == (
        3,
        2,
    )
    assert policy.namespace("org-2") == before.namespace("org-2")
    assert run("tenant add org-3 --external").namespace("org-3") == before.namespace("org-3")
    for name in ("org-3", "org-4", "acme"):
        policy = run(f"tenant remove {name} --bar")
        assert policy.tenant(name).suspended
        assert Caller("tenant", name) not in [caller for caller, _ in policy.keys.values()]
    assert not run("tenant remove org-4").tenant("org-4").suspended
    assert "now served as an unlisted tenant" in run.err
    assert "too like that of globex" in kvguard("tenant", "suspend", "GLOBEX").err


def test_adding_keeps_a_gateways_customer_warm_and_keeps_tokens_out(edit):
    run, before = edit(GATEWAY)
    assert run("tenant add walk-in").namespace("walk-in") == before.namespace("walk-in")
    assert not run("tenant add inside --no-external").tenant("inside").external
    run, before = edit(JWT)
    policy = run("tenant add staff")
    assert policy.namespace("staff") != before.namespace("staff") and not policy.tenant("staff").external
    assert "--external" in run.err


def test_a_script_gets_each_new_key_as_json(kvguard, keys):
    added = kvguard("tenant", "add", "initech", "--json").json()
    second = kvguard("key", "add", "initech", "--expires", "2100-01-01", "--json").json()
    admin = kvguard("key", "add", "--admin", "--json").json()
    policy, listed = Policy.load(POLICY), kvguard("key", "list", "--json").json()
    assert [policy.authenticate(one["key"]) for one in (added, second, admin)] == [
        *[Caller("tenant", "initech")] * 2,
        Caller("admin"),
    ]
    assert (added["tenant"], second["expires"], admin["role"]) == ("initech", "2100-01-01T00:00:00Z", "admin")
    assert {one["id"] for one in (added, second, admin)} < {row["id"] for row in listed}
    assert key_digest(added["key"]).startswith(f"sha256:{added['id']}")


@pytest.mark.parametrize(
    ("top", "tables", "cause"),
    [
        ("", "[gateway]\nidentity_hook = 'json:identfy'\n", "cannot import json:identfy"),
        ("", JWT.replace("jwks_url = 'https://id.example.com/'", "jwks_file = 'gone.json'"), "jwt.jwks_file"),
        ("usage_log = 'no/such/usage.jsonl'\n", "", "usage_log"),
    ],
)
def test_check_and_edits_warn_of_what_a_server_would_refuse(kvguard, keys, top, tables, cause, monkeypatch):
    monkeypatch.setattr("kvguard.cli.preflight.would_start", lambda *_: True)
    assert "warning" not in kvguard("key", "add", "acme").err
    POLICY.write_text(top + POLICY.read_text() + tables)
    for line in (
        "check",
        "check -- --model-path m",
        "key add acme",
        "tenant add new",
        "tenant set acme --weight 2",
        "tenant suspend acme",
    ):
        result = kvguard(*line.split())
        assert result.code == 0 and "would refuse" in result.err and cause in result.err


def test_an_edit_warns_of_a_fallen_epoch_a_reservation_and_missing_tools(kvguard, keys):
    assert "warning" not in kvguard("tenant", "set", "acme", "--epoch", "5").err
    assert "the epoch fell from 5 to 0" in kvguard("tenant", "set", "acme", "--unset", "epoch").err
    assert "add up to 9,000 tokens" in kvguard("tenant", "set", "acme", "--reserved-tokens", "9000").err
    POLICY.write_text("public_prefixes = [{name = 'p', tools_file = 'gone.json'}]\n" + POLICY.read_text())
    assert "tools_file" in kvguard("key", "add", "acme").err


def test_check_shows_plans_and_warns_of_a_rollout(kvguard, keys):
    guard = "[guard]\non_violation = 'log'\n"
    POLICY.write_text(f"anonymous_tenant = 'acme'\n{POLICY.read_text()}{JWT}{PLANS}{guard}")
    text, report = kvguard("check"), json.loads(kvguard("check", "--json").out)
    assert "plans.free" in text.out and report["plans"]["free"]["max_running_requests"] == 2
    assert (report["jwt"]["audience"], report["anonymous_tenant"]) == (["a"], "acme")
    assert "warning: on_violation" in text.err and "warning: anonymous_tenant" in text.err


def test_the_next_edit_removes_what_a_killed_one_left(kvguard, keys):
    left, mine = Path(".kvguard-x7_k2m9q"), Path(".kvguard-notes")
    left.touch(), mine.touch()
    kvguard("key", "add", "acme")
    assert (left.exists(), mine.exists()) == (False, True)
