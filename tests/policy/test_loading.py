import codecs
import os
import re
import shutil
import unicodedata
from pathlib import Path

import pytest

from kvguard import Policy, PolicyError
from kvguard.policy import Caller, generate_key, key_digest

FORMAT1 = Path(__file__).parent / "format1"
DIGEST = key_digest("key")
TENANT = "[tenants.a]\nkeys = []\n"

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "upper-case digests": lambda text: re.sub(r"(sha256:)?\w{64}", lambda m: m[0].upper(), text).encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, save):
    for name in ("policy.toml", "policy.secret"):
        (tmp_path / name).write_bytes(save((FORMAT1 / name).read_text(encoding="utf-8")))
    clean, saved = Policy.load(FORMAT1 / "policy.toml"), Policy.load(tmp_path / "policy.toml")
    assert (saved.tenants, saved.keys) == (clean.tenants, clean.keys)
    assert saved.public_prefixes == clean.public_prefixes
    assert saved.namespace("café") == clean.namespace("café")


BAD = [
    (TENANT + "idle_tll = '1m'", "tenants.a.idle_tll: unknown setting; did you mean idle_ttl?"),
    ("[tenant.a]\nkeys = []", "tenant: unknown setting; did you mean tenants?"),
    (
        "[guard]\ncolour = 1",
        "guard.colour: unknown setting; the choices here are check_bytes, check_pages, on_violation, scrub",
    ),
    ("[guard]\nadmin_keys = []", "guard.admin_keys: unknown setting here; it belongs at the top"),
    (f"admin_keys = [{{digest = '{DIGEST}', expire = 2030-01-01}}]", "did you mean expires?"),
    (f"admin_keys = [{{digest = '{DIGEST}', expires = 2030-01-01T00:00:00}}]", "needs a time zone"),
    (f"admin_keys = [{{digest = '{DIGEST}', expires = '01/02/2030'}}]", "expires: must be a date"),
    ("[tenants.a]", "tenants.a.keys: is required"),
    (f"[tenants.a]\nkeys = '{DIGEST}'", "tenants.a.keys: must be a list"),
    ("[tenants.a]\nkeys = ['hunter2']", "tenants.a.keys[0]: looks like a key in clear"),
    ("[tenants.a]\nkeys = ['sha256:12']", "64 hex digits"),
    (f"admin_keys = ['{key_digest('')}']", "admin_keys: holds the digest of an empty key"),
    (
        f"admin_keys = ['{DIGEST}']\n[tenants.a]\nkeys = ['{DIGEST.upper()}']",
        "tenants.a.keys: repeats a key of admin_keys",
    ),
    (TENANT + "[tenants.A]\nkeys = []", "tenants.A: this name differs only by case or Unicode form"),
    ('[tenants."\\u00e9"]\nkeys = []\n[tenants."e\\u0301"]\nkeys = []', "only by case or Unicode form"),
    (TENANT + "[groups.a]", "tenants.a: this name is also that of groups.a"),
    (TENANT + "[tenants.b]\nkeys = []\nid = 'a'", "tenants.b.id: is also the id of tenants.a"),
    ("[groups.a]\n[groups.b]\nid = 'a'", "groups.b.id: is also the id of groups.a"),
    (f"[tenants.{'x' * 129}]\nkeys = []", "1 to 128 characters"),
    ('[tenants."a\\nb"]\nkeys = []', 'tenants."a\\nb": a name cannot hold control characters'),
    ('[tenants."kvguard/system"]\nkeys = []', "reserved"),
    ("[tenants.café]\nkeys = []", "needs quotes"),
    (TENANT + "group = 'g'", "tenants.a.group: there is no [groups.g]"),
    ("[groups.g]\n" + TENANT + "group = 'g'\nscope = 'user'", "tenants.a.scope: a member takes this from"),
    ("[groups.g]\n" + TENANT + "group = 'g'\nepoch = 1", "tenants.a.epoch: a member takes this from"),
    (TENANT + "scope = 'users'", "tenants.a.scope: must be 'tenant', 'user' or 'request'"),
    (TENANT + "suspended = 'false'", "tenants.a.suspended: must be true or false"),
    (TENANT + "epoch = -1", "tenants.a.epoch: must be greater than or equal to 0"),
    (TENANT + "epoch = true", "tenants.a.epoch: must be a whole number"),
    (TENANT + "weight = 0", "tenants.a.weight: must be greater than or equal to 0.001"),
    (TENANT + "weight = nan", "tenants.a.weight: must be"),
    (TENANT + "weight = '2'", "tenants.a.weight: must be a number"),
    (TENANT + "max_running_tokens = 0", "max_running_tokens: must be greater than or equal to 1"),
    (TENANT + "max_sessions = -1", "max_sessions: must be greater than or equal to 0"),
    ("[limits]\nmax_body_bytes = '1MB'", "limits.max_body_bytes: must be a whole number"),
    ("[limits]\nmedia = ['cdn.example.com']", 'limits.media: must be "any", "inline" or a list'),
    (TENANT + "idle_ttl = 'soon'", "tenants.a.idle_ttl: must be a duration"),
    (TENANT + "idle_ttl = '1M'", "tenants.a.idle_ttl: must be a duration"),
    (TENANT + "idle_ttl = nan", "tenants.a.idle_ttl: must be above zero"),
    ("[defaults]\nmax_cached_tokens = 5\n" + TENANT + "reserved_tokens = 6", "6 is above max_cached_tokens"),
    (
        "[defaults]\nreserved_tokens = 1\n[gateway]\nunlisted_tenants = 'defaults'",
        "reserved_tokens: must be 0",
    ),
    ("[gateway]\nidentity_hook = 'auth.py'", 'gateway.identity_hook: must have the form "module:function"'),
    ("[[public_prefixes]]\nname = 'p'", "public_prefixes[0]: needs exactly one of"),
    ("[[public_prefixes]]\nname = 'p'\ntext = 'a'\nsystem = 'b'", "needs exactly one of"),
    ("[[public_prefixes]]\nname = 'p'\ntoken_ids = []", "public_prefixes[0].token_ids: cannot be empty"),
    ("[[public_prefixes]]\nname = 'p'\ntext = 'a'\n" * 2, "an earlier prefix has this name"),
    ("event_log =\u00a0'a'", "line 3, column 12); that is a no-break space"),
    ("event_log = \u201ca\u201d", "that is a left double quotation mark"),
    (TENANT + TENANT, "line 5"),
    ("a = " + "[" * 5000, "not valid TOML"),
    ("".join(f"[tenants.t{n}]\n" for n in range(50)), "and 40 more problems"),
]


@pytest.mark.parametrize(("tables", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_policy_is_refused_with_file_setting_and_cause(write, tables, message):
    path = write(tables)
    with pytest.raises(PolicyError, match=re.escape(message)) as caught:
        Policy.load(path)
    assert str(caught.value).startswith(f"{path}: ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "version = 1"),
        (b"version = true", "version = 1"),
        (b"version = 2\nnew_setting = 1", "version: later than 1"),
        (b"version = 1", "secret_file: is required unless KVGUARD_SECRET is set"),
        (b"version = 1\nsecret_file = 'gone'", "secret_file: .*gone: No such file"),
        ("version = 1\n# café".encode("latin-1"), "line 2 is not valid UTF-8"),
    ],
)
def test_a_bad_head_is_refused(tmp_path, content, message):
    with pytest.raises(PolicyError, match=message):
        Policy.from_bytes(content, tmp_path / "kvguard.toml")


@pytest.mark.parametrize(
    ("secret", "cause"), [("5e" * 31, "too short"), ("", "too short"), ("5e5ez" * 20, "hex")]
)
def test_a_bad_secret_is_refused_and_not_shown(write, monkeypatch, secret, cause):
    path = write("")
    path.with_suffix(".secret").write_text(secret)
    with pytest.raises(PolicyError, match=f"secret_file: .*{cause}") as from_file:
        Policy.load(path)
    path.with_suffix(".secret").write_text("ab" * 32)
    monkeypatch.setenv("KVGUARD_SECRET", secret)
    with pytest.raises(PolicyError, match=f"KVGUARD_SECRET: .*{cause}") as from_environment:
        Policy.load(path)
    assert "5e5e" not in f"{from_file.value}{from_environment.value}"


@pytest.mark.parametrize("secret", [generate_key(), "5e" * 32], ids=["key", "secret"])
@pytest.mark.parametrize(
    "line", ["admin_keys = ['{}']", "admin_keys = {}", "secret_file = '{}'", "secret = '{}'", "{} = 1", "{}"]
)
def test_a_misplaced_secret_is_not_repeated_in_the_error(tmp_path, line, secret):
    with pytest.raises(PolicyError) as caught:
        Policy.from_bytes(f"version = 1\n{line.format(secret)}".encode(), tmp_path / "kvguard.toml")
    assert secret[8:24] not in str(caught.value)


def test_the_environments_secret_replaces_the_file(tmp_path, monkeypatch):
    expected = Policy.load(FORMAT1 / "policy.toml").namespace("café")
    monkeypatch.setenv("KVGUARD_SECRET", (FORMAT1 / "policy.secret").read_text())
    assert Policy.load(shutil.copy(FORMAT1 / "policy.toml", tmp_path)).namespace("café") == expected


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "not a regular file"), ("", "not a regular file"), ("gone", "No such file")]:
        with pytest.raises(PolicyError, match=cause):
            Policy.load(tmp_path / name)


def test_a_file_above_32_mib_is_refused(write):
    path = write("")
    os.truncate(path, 32 * 2**20 + 1)
    with pytest.raises(PolicyError, match="limit of 32 MiB"):
        Policy.load(path)


def test_more_than_100000_tenants_are_refused(load):
    with pytest.raises(PolicyError, match="100,001 are listed, and the limit is 100,000"):
        load("".join(f"[tenants.t{n}]\nkeys = []\n" for n in range(100_001)))


@pytest.mark.long
def test_100000_tenants_load_and_one_more_does_not_in_any_spelling(load):
    tables = "[tenants]\n" + "".join(f"t{n}.keys = ['{key_digest(str(n))}']\n" for n in range(100_000))
    assert load(tables).authenticate("99999") == Caller("tenant", "t99999")
    with pytest.raises(PolicyError, match="limit is 100,000"):
        load(tables + "last.keys = []")


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("'90s'", 90), ("'1h 30m'", 5400), ("'0.5d'", 43200), ("'250ms'", 0.25), ("7", 7)],
)
def test_durations(load, written, seconds):
    assert load(f"{TENANT}idle_ttl = {written}").tenant("a").settings.idle_ttl == seconds


@pytest.mark.parametrize("written", ["2030-01-01", "'2030-01-01'", "2030-01-01T02:00:00+02:00"])
def test_expiry_times(load, written):
    policy = load(f"admin_keys = [{{digest = '{DIGEST}', expires = {written}}}]")
    assert policy.keys[DIGEST] == (Caller("admin"), 1893456000)


def test_service_settings_come_from_the_tenant_then_the_defaults(load):
    def settings(tenant):
        return tenant.weight, tenant.max_running_tokens, tenant.max_sessions

    plain = load(TENANT)
    assert settings(plain.tenant("a")) == (1, None, 1000)
    assert dict(plain.limits) == {"max_body_bytes": 134217728, "media": "any"}
    policy = load(
        "[defaults]\nweight = 2\nmax_running_tokens = 500\nmax_sessions = 3\n"
        "[gateway]\nunlisted_tenants = 'defaults'\n"
        "[limits]\nmax_body_bytes = 2048\nmedia = ['https://cdn.example.com/a']\n"
        f"{TENANT}[groups.g]\n"
        "[tenants.b]\nkeys = []\ngroup = 'g'\nweight = 0.5\nmax_running_tokens = 9\nmax_sessions = 0\n"
    )
    assert settings(policy.tenant("a")) == settings(policy.tenant("walk-in")) == (2, 500, 3)
    assert settings(policy.tenant("b")) == (0.5, 9, 0)
    assert dict(policy.limits) == {"max_body_bytes": 2048, "media": ("https://cdn.example.com/a",)}
