"""Plans, external tenants, [jwt] and a rollout: what they mean, and what a reload takes of them."""

import contextlib
import json

import pytest

from kvguard import IdentityError, Policy, PolicyError
from kvguard.cache.shares import Shares
from kvguard.policy import PolicyWatcher, key_digest
from kvguard.policy.cuts import END_LINE
from kvguard.serving.fairness.quotas import Quotas

JWT = """\
[jwt]
issuer = "https://id.example.com"
audience = ["inference", "batch"]
jwks_url = "https://id.example.com/keys"
tenant_claim = "org"
"""
POLICY = f"""\
admin_keys = ["{key_digest("admin")}"]
anonymous_tenant = "legacy"

[defaults]
max_sessions = 7

[tenants.legacy]
keys = []

[guard]
on_violation = "log"

{JWT}algorithms = ["ES256", "RS256"]
plan_claim = "plan"
user_claim = "sub"
listed_tenants = "any"

[gateway]
keys = ["{key_digest("gateway")}"]
listed_tenants = "external"
plan_header = "X-Plan"

[plans.free]
weight = 0.5
scope = "user"
max_running_requests = 2
max_cached_tokens = 100

[plans.pro]
idle_ttl = "1h"
max_running_requests = 20

[tenants.fixed]
keys = ["{key_digest("fixed")}"]
plan = "free"

[tenants.big]
keys = []
external = true
reserved_tokens = 500
max_running_tokens = 900

[tenants.barred]
keys = []
external = true
suspended = true
"""


def limits(policy, name, plan=None):
    tenant = policy.tenant(name, plan)
    return tenant.max_running_requests, tenant.max_running_tokens, tenant.max_sessions


def test_settings_come_from_the_tenant_then_its_plan_then_the_defaults(load):
    policy = load(POLICY)
    assert [limits(policy, "walk-in", plan) for plan in (None, "free", "pro")] == [
        (None, None, 7),
        (2, None, 7),
        (20, None, 7),
    ]
    assert limits(policy, "big", "pro") == (20, 900, 7)
    assert limits(policy, "fixed", "pro") == limits(policy, "fixed") == (2, None, 7)
    assert limits(policy, "legacy", "pro") == (None, None, 7)
    assert policy.tenant("barred", "pro").suspended
    with pytest.raises(IdentityError, match="no such plan"):
        policy.tenant("walk-in", "gold")


def test_neither_a_plan_nor_being_listed_as_external_moves_a_customer(load):
    before = load("[gateway]\nunlisted_tenants = 'defaults'\n")
    policy = load(POLICY)
    for name in ("walk-in", "big"):
        namespace = policy.namespace(name, plan="pro")
        assert (namespace.salt, namespace.owner) == (
            before.namespace(name).salt,
            before.namespace(name).owner,
        )
        assert policy.handle_holder(name, plan="pro") == before.handle_holder(name)
        assert policy.keyring.open_ticket(policy.keyring.issue_ticket(namespace)) == namespace
        assert namespace.plan == "pro"
    own = load(f"{JWT}[tenants.a]\nkeys = []\nexternal = true\nid = 'a'").namespace("a")
    assert own == load("[tenants.a]\nkeys = []").namespace("a")


def test_the_schedulers_get_each_plans_quota_and_cache_settings(load):
    policy, shares = load(POLICY), Shares(8000, 1)
    quotas = Quotas(**json.loads(json.dumps(Quotas.of(policy).plain())))
    asked = [("walk-in", None), ("walk-in", "free"), ("big", "free"), ("big", "pro"), ("fixed", None)]
    assert [quotas.on_plan(*one) for one in asked] == [
        (1, None),
        (0.5, None),
        (0.5, 900),
        (1, 900),
        (0.5, None),
    ]
    shares.configure(policy.shares, policy.unlisted_settings, 0, policy.plan_settings())
    small, big = shares.open("unlisted/0/walk-in", "free"), shares.open("unlisted/0/big", "free")
    assert [(share.reserved, share.cap) for share in (small, big)] == [(0, 100), (500, 500)]
    shares.follow_plan(small.name, "pro")
    assert (small.cap, small.idle_ttl, shares.longest_ttl) == (None, 3600, 3600)
    # Without its plan a share keeps what it had. One that is no longer listed is erased.
    assert shares.configure({}, policy.unlisted_settings, 0) == [big.name]
    assert (small.idle_ttl, shares.longest_ttl) == (3600, 3600)


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (
            JWT.replace("https://id.example.com/keys", "http://id.example.com/keys"),
            "jwks_url: must be an https",
        ),
        (JWT.replace("https://id.example.com/keys", "https://a:b@id.example.com/"), "no password"),
        (JWT + "jwks_file = 'keys.json'", "jwt: needs exactly one of jwks_file and jwks_url"),
        (JWT + "algorithms = ['HS256']", r"jwt.algorithms\[0\]: must be 'RS256'"),
        (JWT + "plan_clam = 'plan'", "did you mean plan_claim"),
        ("[jwt]\nissuer = 'a'", "jwt.audience: is required"),
        (JWT + "[defaults]\nreserved_tokens = 1", r"must be 0 with \[jwt\]"),
        ("[plans.free]\nreserved_tokens = 1", "plans.free.reserved_tokens: must be 0"),
        ("[plans.free]\n[plans.Free]", "differs only by case"),
        ("[plans.free]\nsuspended = true", "plans.free.suspended: unknown setting"),
        ("".join(f"[plans.p{n}]\n" for n in range(101)), "the limit is 100 plans"),
        ("[tenants.a]\nkeys = []\nplan = 'gold'", r"tenants.a.plan: there is no \[plans.gold\]"),
        ("[tenants.a]\nkeys = []\nexternal = true\nepoch = 1", r"takes this from \[gateway\]"),
        ("anonymous_tenant = 'legacy'", r"there is no \[tenants.legacy\]"),
        ("[gateway]\ntenant_header = 'X Tenant'", "must be the name of a header"),
        ("[gateway]\nuser_header = 'Authorization'", "carries the key"),
        ("[gateway]\nplan_header = 'x-user-id'", "must differ"),
        ("[guard]\non_violation = 'log'\ncheck_pages = false", "needs check_pages"),
        ("[[public_prefixes]]\nname = 'p'\ntext = 'a'\ntools_file = 't'", "tools_file goes with system"),
        (
            "[[public_prefixes]]\nname = 'p'\ntools_file = 't'",
            r"public_prefixes\[0\].tools_file: .*No such file",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_setting_is_named(load, tables, cause):
    with pytest.raises(PolicyError, match=cause):
        load(tables)


def put(watcher, text):
    """Returns the alert, if the file raises one."""
    scratch = watcher.policy.path.with_name("next")
    scratch.write_text(text)
    scratch.replace(watcher.policy.path)
    try:
        watcher.poll()
    except PolicyError as error:
        return str(error)
    return None


def edited(policy, *changes):
    text = policy.content.decode()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    return text


def serves(policy, name, plan=None):
    with contextlib.suppress(IdentityError):
        return not policy.tenant(name, plan).suspended
    return False


MISTAKES = {
    "restart": ("[guard]\n", "[guard]\nscrub = false\n"),
    "stray line": ("[tenants.legacy]", ":wq\n[tenants.legacy]"),
    "unknown setting": ("[defaults]", "colour = 1\n[defaults]"),
}
HIDING = {
    "misspelt [jwt]": ("[jwt]", "[jtw]"),
    "misspelt issuer": ("issuer", "isuer"),
    "issuer lost": ('issuer = "https://id.example.com"\n', ""),
    "misspelt plans": ("[plans.pro]", "[plan.pro]"),
    "plan's header unclosed": ("[plans.pro]", "[plans.pro"),
    "misspelt plan's name": ('plan = "free"', 'plan = "fre"'),
    "misspelt external": ("external = true\nres", "extrenal = true\nres"),
    "misspelt anonymous": ("anonymous_tenant", "anonymus_tenant"),
    "misspelt on_violation": ('on_violation = "log"', 'on_violation = "lgo"'),
}
LOOSENINGS = [
    ("requests = 2\n", "requests = 3\n"),
    ('scope = "user"', 'scope = "tenant"'),
    ('"batch"]', '"batch", "more"]'),
    ('listed_tenants = "external"', 'listed_tenants = "any"'),
    ("[tenants.fixed]\n", "[plans.gold]\n[tenants.fixed]\nexternal = true\n"),
    ("suspended = true", "suspended = false"),
    ("[defaults]", "usage_log = 'elsewhere'\n[defaults]"),
]
TIGHTENINGS = {
    "no anonymous tenant": ('anonymous_tenant = "legacy"', "", lambda p: p.anonymous_tenant is None),
    "another anonymous tenant": ('= "legacy"', '= "fixed"', lambda p: p.anonymous_tenant is None),
    "enforced": ('on_violation = "log"', "", lambda p: p.guard.on_violation == "abort"),
    "no tokens": (
        POLICY[POLICY.index("[jwt]") : POLICY.index("[gateway]")],
        "",
        lambda p: p.jwt is None and not serves(p, "walk-in"),
    ),
    "another issuer": ('com"\naud', 'org"\naud', lambda p: p.jwt is None),
    "audience": ('"inference", "batch"', '"batch", "new"', lambda p: p.jwt.audience == ["batch"]),
    "algorithms": ('"ES256", "RS256"', '"ES256", "PS256"', lambda p: p.jwt.algorithms == ["ES256"]),
    "listed tenants": ('listed_tenants = "any"', "", lambda p: p.jwt.listed_tenants == "external"),
    "not external": ("external = true\nres", "res", lambda p: not p.tenant("big", "pro").external),
    "plan removed": (
        '[plans.pro]\nidle_ttl = "1h"\nmax_running_requests = 20\n',
        "",
        lambda p: not serves(p, "walk-in", "pro") and serves(p, "walk-in", "free"),
    ),
    "plan's limit": (
        "requests = 2\n",
        "requests = 1\n",
        lambda p: {limits(p, name, "free")[0] for name in ("walk-in", "big", "fixed")} == {1},
    ),
    "default under a plan": ("sessions = 7", "sessions = 1", lambda p: limits(p, "big", "pro")[2] == 1),
    "between two plans": (
        "tokens = 900",
        "tokens = 900\nmax_running_requests = 5",
        lambda p: [limits(p, "big", plan)[0] for plan in (None, "free", "pro")] == [5, 2, 5],
    ),
    "put on a plan": (
        "tokens = 900",
        "tokens = 900\nplan = 'free'",
        lambda p: limits(p, "big", "pro")[0] == 2 and p.tenant("big", "pro").has_users,
    ),
    "unlisted limited": (
        "[tenants.big]",
        "[tenants.walk-in]\nkeys = []\nexternal = true\nmax_running_requests = 5\n[tenants.big]",
        lambda p: [limits(p, "walk-in", plan)[0] for plan in (None, "free", "pro")] == [5, 2, 5],
    ),
    "unlisted suspended": (
        "[tenants.big]",
        "[tenants.walk-in]\nkeys = []\nexternal = true\nsuspended = true\n[tenants.big]",
        lambda p: not serves(p, "walk-in", "pro") and serves(p, "other", "pro"),
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES | HIDING)
def test_a_mistake_locks_no_customer_out_and_loosens_nothing(load, mistake):
    watcher = PolicyWatcher(before := load(POLICY), settle=0)
    assert put(watcher, edited(before, *LOOSENINGS, (MISTAKES | HIDING)[mistake]))
    assert watcher.policy is before


@pytest.mark.parametrize("tightening", TIGHTENINGS)
def test_a_tightening_lands_from_a_refused_file_and_lasts_until_it_is_restored(load, tightening):
    old, new, has_landed = TIGHTENINGS[tightening]
    watcher = PolicyWatcher(before := load(POLICY), settle=0)
    assert not has_landed(before)
    for name, mistake in MISTAKES.items():
        for changes in ([(old, new), mistake], [mistake]):
            assert put(watcher, edited(before, *changes)), name
            assert has_landed(watcher.policy), name
        assert watcher.policy.shares == before.shares
        assert (put(watcher, before.content.decode()), watcher.policy) == (None, before)


@pytest.mark.parametrize("edit", [False, True], ids=["as in force", "edited"])
def test_no_cut_loosens_a_plan_a_token_or_a_bar_and_none_erases(load, edit):
    watcher = PolicyWatcher(before := load(POLICY), settle=0)
    whole = "# edited\n" * edit + before.content.decode()
    ends = [at for at, character in enumerate(whole) if character == "\n"]
    for number, length in enumerate(end + step for end in ends[:-1] for step in (-1, 0, 1)):
        if number % 2:  # Every other cut follows the last one, as when a slow writer stalls twice.
            assert put(watcher, before.content.decode()) is None
        put(watcher, whole[:length])
        now = watcher.policy
        assert not any(serves(now, "barred", plan) for plan in (None, "pro")), length
        for name in ("walk-in", "big", "fixed"):
            if serves(now, name, "free"):
                assert now.tenant(name, "free").has_users and limits(now, name, "free")[0] == 2, length
        assert now.jwt is None or (now.jwt.plan_claim, now.jwt.user_claim) == ("plan", "sub"), length
        if now.authenticate("gateway"):
            assert (now.gateway.listed_tenants, now.gateway.plan_header) == ("external", "X-Plan"), length
        kept = watcher.departures.for_schedulers(now)
        assert kept.shares.keys() >= before.shares.keys() and kept.unlisted_settings is not None, length
        assert watcher.departures.reused_by(before) == ([], set()), length


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ("[plans.free]\n", "max_running_requests = 2\n"),
        (JWT, "plan_claim = 'plan'\n"),
        (f"[gateway]\nkeys = ['{key_digest('gateway')}']\n", "listed_tenants = 'external'\n"),
    ],
    ids=["plan", "jwt", "gateway"],
)
def test_a_table_that_was_cut_off_cannot_come_back_half(load, table, line):
    before = load(f"[tenants.a]\nkeys = []\n{table}{line}")
    watcher, half = PolicyWatcher(before, settle=0), edited(before, (line, ""))
    assert put(watcher, edited(before, (table + line, ""))) is None
    assert line.split()[0] in put(watcher, half)
    assert put(watcher, f"{half}{END_LINE}\n") is None


def test_an_external_tenant_that_is_removed_is_erased_like_any_other(load):
    before = load(f"[tenants.a]\nexternal = true\nkeys = ['{key_digest('a')}']\n{JWT}")
    watcher = PolicyWatcher(before, settle=0)
    assert put(watcher, before.content.decode().partition("[tenants.a]")[0] + JWT) is None
    assert watcher.departures.reused_by(before) == ([], set())
    newcomer = Policy.from_bytes(edited(before, (key_digest("a"), key_digest("b"))).encode(), before.path)
    assert watcher.departures.reused_by(newcomer) == (["unlisted/a"], {"unlisted/0/a"})


def test_a_tools_file_is_part_of_the_policy(load, tmp_path):
    path, tools = tmp_path / "tools.json", [{"type": "function", "function": {"name": "é", "strict": True}}]
    path.write_text(json.dumps(tools))
    watcher = PolicyWatcher(before := load("[[public_prefixes]]\nname = 'p'\ntools_file = 'tools.json'\n"), 0)

    def save(text, encoding="utf-8"):
        path.with_name("new").write_text(text, encoding, newline="\r\n")
        path.with_name("new").replace(path)
        return watcher.poll()

    assert save(json.dumps({"tools": tools}, indent=4, ensure_ascii=False), "utf-16") is None
    for text, cause in (
        ("[{", "not valid JSON"),
        ("[]", "a list of tools"),
        ('[{"name": "a"}]', "tool 1 is not"),
    ):
        with pytest.raises(PolicyError, match=cause):
            save(text)
        assert watcher.policy is before
    reordered = save(json.dumps([{"type": "function", "function": {"strict": True, "name": "é"}}]))
    assert reordered.public_prefixes != before.public_prefixes
    assert (reordered.fingerprint != before.fingerprint, watcher.failing) == (True, False)
