"""What is taken from a file that has a mistake in it, or was cut short."""

import contextlib
import re

import pytest

from kvguard import IdentityError, PolicyError
from kvguard.policy import Caller, PolicyWatcher, edits, key_digest
from kvguard.policy.cuts import END_LINE
from kvguard.policy.strictness import STRICTER

KEYS = ("admin", "metrics", "gateway", "a", "a2", "b", "c", "d", "e")
D = {key: key_digest(key) for key in KEYS}
POLICY = f'''\
admin_keys = ["{D["admin"]}"]
metrics_keys = ["{D["metrics"]}"]

[[public_prefixes]]
name = "p"
system = """
[tenants.a]
suspended = true  # only a prompt
"""

[gateway]
keys = ["{D["gateway"]}"]
unlisted_tenants = "defaults"
identity_hook = "auth:identify"

[tenants.a]  # first
keys = [
    "{D["a"]}",
    "{D["a2"]}",  # spare
]
lora_adapters = ["x", "y"]
max_running_requests = 100

[tenants."café"]
keys = []

[tenants.b]
keys = ["{D["b"]}"]
id = "b1"
epoch = 12
scope = "user"
max_cached_tokens = 100000

[groups.g]
scope = "user"

[tenants.c]
keys = ["{D["c"]}"]
group = "g"

[tenants.d]
keys = ["{D["d"]}"]
suspended = true

[tenants.e]
[[tenants.e.keys]]
digest = "{D["e"]}"
expires = 2100-01-01

[defaults]
max_running_requests = 5
max_cached_tokens = 1000

[limits]
media = ["https://cdn.example.com/"]
'''
MISTAKES = {
    "restart": ("[[public_prefixes]]", "[guard]\nscrub = false\n[[public_prefixes]]"),
    "fallen epoch": ("epoch = 12", "epoch = 11"),
    "missing secret": ("kvguard.secret", "gone"),
    "later version": ("version = 1", "version = 2"),
    "misspelt setting": ('scope = "user"\nmax', 'scpoe = "user"\nmax'),
    "misspelt keys": (f'keys = ["{D["b"]}', f'key = ["{D["b"]}'),
    "misspelt table": ("[tenants.b]", "[tenant.b]"),
    "misspelt defaults": ("[defaults]", "[default]"),
    "keyless tenant's header": ('[tenants."café"]', "[tenants.café]"),
    "header unclosed": ("[tenants.d]", "[tenants.d"),
    "header unopened": ("[tenants.d]", "tenants.d]"),
    "header lost": ("[tenants.d]\n", ""),
    "quote lost": (f'{D["b"]}"', D["b"]),
    "bracket lost": (f'{D["b"]}"]', f'{D["b"]}"'),
    "not a list": (f'["{D["b"]}"]', f'"{D["b"]}"'),
    "prefix lost": (D["b"], D["b"][7:]),
    "curly quotes": (f'"{D["b"]}"', f"“{D['b']}”"),
    "long string unclosed": ('[tenants.a]\nsuspended = true  # only a prompt\n"""', "Be brief."),
    "stray line": ('[tenants."café"]', ':wq\n[tenants."café"]'),
    "conflict": ("epoch = 12\n", "<<<<<<< ours\nepoch = 12\n=======\nepoch = 13\n>>>>>>> theirs\n"),
    "repeated table": ("[limits]", "[groups.g]\n[limits]"),
    "unfinished header at the end": ('com/"]\n', 'com/"]\n[guard'),
    "not UTF-8": ("# spare", "# sp\udce4re"),
}


def working(policy, now=None):
    return {key for key in KEYS if policy.authenticate(key, now)}


def admits(policy, name):
    with contextlib.suppress(IdentityError):
        return not policy.tenant(name).suspended
    return False


TIGHTENINGS = {
    **{
        f"{key} revoked": (f'["{D[key]}"]', "[]", lambda p, key=key: working(p) == set(KEYS) - {key})
        for key in ("admin", "metrics", "gateway")
    },
    "key commented out": (f'"{D["a"]}",', f'# "{D["a"]}",', lambda p: working(p) == set(KEYS) - {"a"}),
    "key expires": (
        f'"{D["a"]}"',
        f'{{ digest = "{D["a"]}", expires = 2001-01-01 }}',
        lambda p: working(p, 0) - working(p) == {"a"},
    ),
    "suspended": ("# first\n", "\nsuspended = true\n", lambda p: not admits(p, "a")),
    "suspended in a second table": (
        "[limits]\n",
        "[tenants.a]\nsuspended = true\n[limits]\n",
        lambda p: not admits(p, "a"),
    ),
    "removed": (
        f'[tenants.c]\nkeys = ["{D["c"]}"]\ngroup = "g"\n',
        "",
        lambda p: "c" not in working(p) and not admits(p, "c") and p.members(p.groups["g"]) == [],
    ),
    "left its group": ('group = "g"\n', "", lambda p: p.namespace("c", "u") != p.namespace("c", "u")),
    "narrower": ("# first\n", "\nscope = 'user'\n", lambda p: p.namespace("a", "u") != p.namespace("a", "v")),
    "unlisted refused": ('unlisted_tenants = "defaults"\n', "", lambda p: not admits(p, "walk-in")),
    "unlisted suspended": (
        "[gateway]\n",
        "[tenants.walk-in]\nkeys = []\nsuspended = true\n[gateway]\n",
        lambda p: not admits(p, "walk-in") and admits(p, "other"),
    ),
    "hook removed": ('identity_hook = "auth:identify"\n', "", lambda p: p.identity_hook is None),
    "adapter swapped": ('["x", "y"]', '["y", "z"]', lambda p: p.tenant("a").lora_adapters == {"y"}),
    "lower limit": ("requests = 100", "requests = 7", lambda p: p.tenant("a").max_running_requests == 7),
    "media": ('media = ["https://cdn', 'media = ["https://www', lambda p: p.limits.media == "inline"),
}
LOOSENINGS = [
    ("suspended = true\n\n", "suspended = false\n\n"),
    ('[groups.g]\nscope = "user"', '[groups.g]\nscope = "tenant"'),
    ("requests = 5", "requests = 50"),
    ("2100-01-01", "2200-01-01"),
    ("keys = []", f'keys = ["{key_digest("new")}"]'),
]


@pytest.fixture
def watcher(load):
    return PolicyWatcher(load(POLICY), settle=0)


def put(watcher, content):
    """Returns the alert, if the file raises one."""
    scratch = watcher.policy.path.with_name("next")
    scratch.write_bytes(content)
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
    return text.encode(errors="surrogateescape")


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_locks_nobody_out_and_loosens_nothing(watcher, mistake):
    before = watcher.policy
    assert put(watcher, edited(before, MISTAKES[mistake], *LOOSENINGS))
    assert watcher.policy is before


@pytest.mark.parametrize("tightening", TIGHTENINGS)
def test_a_tightening_lands_beside_any_mistake_until_the_file_is_restored(watcher, tightening):
    old, new, has_landed = TIGHTENINGS[tightening]
    before = watcher.policy
    with contextlib.suppress(IdentityError):
        assert not has_landed(before)
    for name, mistake in MISTAKES.items():
        assert put(watcher, edited(before, mistake, (old, new))), name
        assert has_landed(watcher.policy), name
        assert watcher.policy.shares == before.shares
        assert put(watcher, before.content) is None
        assert (watcher.policy, watcher.failing) == (before, False)


def test_a_second_refused_file_does_not_undo_what_the_first_took(watcher):
    before = watcher.policy
    put(watcher, edited(before, MISTAKES["restart"], TIGHTENINGS["admin revoked"][:2]))
    put(watcher, edited(before, MISTAKES["stray line"]))
    assert "admin" not in working(watcher.policy)


def test_request_scope_from_a_refused_file_does_not_merge_the_ids_of_users(watcher):
    before = watcher.policy
    put(watcher, edited(before, MISTAKES["restart"], ('"user"\nmax', '"request"\nmax')))
    assert watcher.policy.tenant("b").settings.scope == "request"
    assert watcher.policy.handle_holder("b", "u") == before.handle_holder("b", "u")


def test_a_missing_file_changes_nothing(watcher):
    before = watcher.policy
    before.path.unlink()
    with pytest.raises(PolicyError, match="No such file"):
        watcher.poll()
    assert watcher.policy is before


@pytest.mark.parametrize("edit", [False, True], ids=["as in force", "edited"])
def test_no_cut_at_any_byte_loosens_or_erases(watcher, edit):
    before = watcher.policy
    whole = edited(before, ("# first", "# edited")) if edit else before.content
    for length in range(len(whole)):
        if re.fullmatch(rb"[0-9a-f]{6}", whole[length - 3 : length + 3]):
            continue  # The middle of a digest is like its ends.
        # Every other cut follows the last one, as when a slow writer stalls twice.
        if length % 2:
            assert put(watcher, before.content) is None
        put(watcher, whole[:length])
        now = watcher.policy
        assert not admits(now, "d"), length
        assert "e" not in working(now, 5e9), length
        assert now.limits.media != "any", length
        for name in ("b", "c"):
            if admits(now, name):
                assert now.namespace(name, "u").salt != now.namespace(name, "v").salt, length
                assert now.handle_holder(name, "u") == before.handle_holder(name, "u"), length
        kept = watcher.departures.for_schedulers(now)
        assert kept.shares.items() >= before.shares.items(), length
        assert kept.unlisted_settings == before.unlisted_settings, length
        assert watcher.departures.reused_by(before) == ([], set()), length


LAST = f'[tenants.a]\nkeys = []\n\n[tenants.z]\nkeys = ["{D["a"]}"]\n'


@pytest.mark.parametrize(
    ("line", "explicit"),
    [
        ("suspended = true", "suspended = false"),
        ("scope = 'user'", "scope = 'tenant'"),
        ("id = 'z1'", "id = 'z'"),
        ("reserved_tokens = 10", "reserved_tokens = 0"),
        ("max_sessions = 1", "max_sessions = 1000"),
        ("max_running_requests = 1", END_LINE),
        ("[defaults]\nscope = 'user'", "[defaults]\nscope = 'tenant'"),
        ("[limits]\nmedia = 'inline'", END_LINE),
    ],
)
def test_deleting_the_last_line_raises_the_alert_and_its_remedy_works(load, line, explicit):
    before = load(f"{LAST}{line}\n")
    watcher = PolicyWatcher(before, settle=0)
    alert = put(watcher, edited(before, (f"{line}\n", "")))
    assert "write the value that you want" in alert and END_LINE in alert
    assert watcher.policy is before
    assert put(watcher, edited(before, (line, explicit))) is None


@pytest.mark.parametrize(
    ("tables", "deleted"),
    [
        ("[tenants.y]\nkeys = []\nsuspended = true\n" + LAST, "suspended = true\n"),
        ("[tenants]\ny = { keys = [], suspended = true }\n", ", suspended = true"),
        (LAST + "[tenants.y]\nkeys = []\nsuspended = true\n", "[tenants.y]\nkeys = []\nsuspended = true\n"),
        (LAST + "[limits]\nmax_body_bytes = 4096\n", "[limits]\nmax_body_bytes = 4096\n"),
        (LAST + "lora_adapters = ['x']\n", "lora_adapters = ['x']\n"),
        (LAST + f"[gateway]\nkeys = ['{D['gateway']}']\n", f"[gateway]\nkeys = ['{D['gateway']}']\n"),
    ],
)
def test_a_deletion_lands_if_it_is_no_cut_or_does_no_harm(load, tables, deleted):
    before = load(tables)
    watcher = PolicyWatcher(before, settle=0)
    assert put(watcher, edited(before, (deleted, ""))) is None
    assert watcher.policy.fingerprint != before.fingerprint


def test_a_new_group_that_is_cut_short_does_not_merge_its_members_users(load):
    before = load(LAST + "scope = 'user'\n")
    watcher, moved = (
        PolicyWatcher(before, settle=0),
        edited(before, ("scope = 'user'", "group = 'g'\n[groups.g]")),
    )
    assert "groups.g.scope" in put(watcher, moved)
    assert watcher.policy.tenant("z").has_users
    assert put(watcher, moved + b"scope = 'user'\n") is None


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(" = ", " =\u00a0").encode(),
        lambda text: f"```toml\n{text}```\n".encode(),
        lambda text: text.encode("utf-16-le").replace(b"\xe9\0", "é".encode()),
        lambda text: text.encode() + bytes(512),
    ],
    ids=["carriage returns", "no-break spaces", "fenced", "UTF-16 without a mark", "zeros at the end"],
)
def test_a_revocation_lands_from_a_file_that_was_saved_wrongly(watcher, save):
    assert put(watcher, save(edited(watcher.policy, TIGHTENINGS["key commented out"][:2]).decode()))
    assert working(watcher.policy) == set(KEYS) - {"a"}


def test_a_returning_tenants_epoch_may_not_fall_but_a_newcomers_may(load):
    before = load(LAST + "epoch = 12\n")
    watcher = PolicyWatcher(before, settle=0)
    assert put(watcher, before.content.partition(b"[tenants.z]")[0]) is None
    assert "fell from 12 to 1" in put(watcher, before.content[:-2])
    assert "tenant/12/z" in watcher.departures.shares
    assert put(watcher, edited(before, (D["a"], D["b"]), ("epoch = 12\n", ""))) is None
    assert not watcher.departures.shares


def test_the_first_digits_of_a_budget_evict_nothing(load):
    before = load(LAST)
    watcher = PolicyWatcher(before, settle=0)
    assert "end the line" in put(watcher, before.content + b"max_cached_tokens = 5")
    assert put(watcher, before.content + b"max_cached_tokens = 50000\n") is None


def test_an_end_line_in_the_middle_of_the_file_proves_nothing(load):
    before = load(f"{LAST}{END_LINE}\nsuspended = true\n")
    assert put(PolicyWatcher(before, settle=0), edited(before, ("suspended = true\n", "")))


def test_the_commands_edits_land_whole(load):
    before = load(f"[gateway]\nunlisted_tenants = 'defaults'\n{LAST}suspended = true\n")
    watcher, path = PolicyWatcher(before, settle=0), before.path
    assert put(watcher, edited(before, ("suspended = true\n", "")))
    for edit in (
        lambda: edits.set_suspended(path, "z", False),
        lambda: edits.set_suspended(path, "z", True),
        lambda: edits.remove_tenant(path, "z"),
        lambda: edits.add_tenant(path, "z", {"scope": "user"}),
        lambda: edits.add_key(path, Caller("tenant", "z")),
        lambda: edits.remove_tenant(path, "z"),
    ):
        edit()
        assert watcher.poll().content == path.read_bytes()
    assert path.read_text().count(END_LINE) == 1


def test_a_tenant_that_the_command_added_cannot_be_cut_to_a_wider_scope(load):
    before = load(LAST)
    edits.add_tenant(before.path, "new", {"scope": "user"})
    watcher, whole = PolicyWatcher(before, settle=0), before.path.read_bytes()
    for length in range(len(before.content), len(whole) + 1):
        put(watcher, whole[:length])
        assert "new" not in watcher.policy.tenants or watcher.policy.tenant("new").has_users
    assert "new" in watcher.policy.tenants


@pytest.mark.parametrize(
    ("one", "other", "common"),
    [
        ("any", ("https://a/",), ("https://a/",)),
        (("https://a/",), "inline", "inline"),
        (("https://a/x", "https://b/"), ("https://a/x/y", "https://a/xy"), ("https://a/x/y",)),
        (("https://a",), ("https://a.evil/",), "inline"),
    ],
)
def test_two_media_limits_allow_what_both_allow(one, other, common):
    assert STRICTER["media"](one, other) == STRICTER["media"](other, one) == common
