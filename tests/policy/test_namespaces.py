import itertools
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvguard import IdentityError, Policy
from kvguard.policy import Keyring, key_digest
from kvguard.policy import keyring as keyring_module

FORMAT1 = Path(__file__).parent / "format1" / "policy.toml"

# Ids and names that are each other's prefixes, or look like the inside of a share.
CONFUSABLE = """
[defaults]
scope = "user"
[gateway]
unlisted_tenants = "defaults"
[groups.g]
id = "a"
[tenants]
a = { keys = [] }
aa = { keys = [] }
"0/a" = { keys = [] }
"a/a" = { keys = [] }
b = { keys = [], id = "0", epoch = 1 }
c = { keys = [], id = "/" }
m = { keys = [], group = "g" }
n = { keys = [], group = "g" }
"""


@pytest.fixture(scope="module")
def policy() -> Policy:
    return Policy.load(FORMAT1)


@pytest.fixture(scope="module")
def confusable() -> Policy:
    return Policy.from_bytes(f'version = 1\nsecret_file = "policy.secret"{CONFUSABLE}'.encode(), FORMAT1)


def assert_all_apart(policy: Policy, identities: set[tuple[str, str, str]]) -> None:
    namespaces = [policy.namespace(*identity) for identity in identities]
    assert len({namespace.salt for namespace in namespaces}) == len(identities)
    assert len({namespace.owner for namespace in namespaces} - {0, 1}) == len(identities)
    users = {identity[:2] for identity in identities}
    assert len({policy.handle_holder(*user) for user in users}) == len(users)


def test_no_way_of_cutting_one_string_into_fields_joins_two_identities(confusable):
    pieces = ["a", "aa", "0", "/", "\0", "user", "cache_salt", "acache_salt", "\ud800", "\udc00", "?"]
    names = ["a", "aa", "0/a", "a/a", "b", "c", "m", "0", "/", "aaa", "tenant/0/a", "group/0/a"]
    assert_all_apart(confusable, set(itertools.product(names, pieces, ["", *pieces])))


TEXT = st.text(st.characters(), max_size=6) | st.text("a0/\0", max_size=3)
NAMES = st.sampled_from(["a", "aa", "b", "c", "m"]) | st.text("a0/é1", min_size=1, max_size=4)


@given(st.sets(st.tuples(NAMES, TEXT.filter(bool), TEXT), min_size=2, max_size=40))
def test_different_identities_never_derive_one_namespace(confusable, identities):
    assert_all_apart(confusable, identities)


def test_members_of_a_group_share_a_cache_but_no_handles(policy):
    staging, production = policy.namespace("staging"), policy.namespace("production")
    assert (staging.salt, staging.owner) == (production.salt, production.owner)
    assert policy.handle_holder("staging") != policy.handle_holder("production")


def test_a_client_cannot_reach_another_namespace_by_sending_its_salt(policy):
    victim = policy.namespace("café")
    assert policy.namespace("café") == policy.namespace("café", cache_salt="") == victim
    assert policy.namespace("staging", cache_salt=victim.salt).salt != victim.salt


def test_the_user_counts_under_user_scope_only_and_is_then_required(policy):
    assert policy.namespace("café", user="u1") == policy.namespace("café", user="u2")
    assert policy.handle_holder("café", "u1") == policy.handle_holder("café")
    assert policy.namespace("acme", user="u1").salt != policy.namespace("acme", user="U1").salt
    for call, missing in itertools.product((policy.namespace, policy.handle_holder), (None, "")):
        with pytest.raises(IdentityError, match="X-User-Id"):
            call("acme", missing)


def test_request_scope_never_repeats_a_namespace(policy):
    namespaces = [policy.namespace("forgetful", cache_salt="same") for _ in range(50)]
    namespaces += [policy.keyring.system_namespace() for _ in range(50)]
    assert len({n.salt for n in namespaces}) == len({n.owner for n in namespaces}) == 100


def test_a_key_change_or_a_rename_keeps_the_cache_and_an_epoch_or_id_change_does_not(load):
    def salt(name="acme", key="one", id="x", epoch=0):
        table = f'[tenants.{name}]\nkeys = ["{key_digest(key)}"]\nid = "{id}"\nepoch = {epoch}'
        return load(table).namespace(name).salt

    assert salt() == salt(key="two") == salt(name="renamed")
    assert len({salt(), salt(epoch=1), salt(id="y")}) == 3


def test_another_secret_gives_other_namespaces(policy, monkeypatch):
    monkeypatch.setenv("KVGUARD_SECRET", "ab" * 32)
    other = Policy.load(FORMAT1)
    assert other.namespace("café").salt != policy.namespace("café").salt
    assert other.fingerprint == policy.fingerprint


def test_a_removed_tenants_cache_is_not_reachable_as_an_unlisted_name(load):
    gateway = '[gateway]\nunlisted_tenants = "defaults"\n'
    listed = load(gateway + "[tenants.acme]\nkeys = []").namespace("acme")
    assert load(gateway).namespace("acme").salt != listed.salt


def test_unknown_and_suspended_tenants_have_no_namespace(load):
    policy = load("[tenants.late]\nkeys = []\nsuspended = true")
    with pytest.raises(IdentityError, match="suspended"):
        policy.namespace("late")
    for call in (policy.namespace, policy.share_of, policy.tenant):
        with pytest.raises(IdentityError, match="unknown"):
            call("stranger")


@pytest.mark.parametrize(
    "name",
    [
        "LATE",
        "ｌate",
        "late ",
        "corp",
        "kvguard/system",
        "kvguard/public",
        "",
        "a\nb",
        "\ud800",
        "x" * 129,
        None,
        [],
    ],
    ids=ascii,
)
def test_a_gateway_cannot_name_a_reserved_tenant_or_respell_a_listed_one(policy, name):
    assert policy.namespace("x" * 128).share == "unlisted/2/" + "x" * 128
    with pytest.raises(IdentityError):
        policy.namespace(name)


def test_a_name_in_another_unicode_form_is_the_same_tenant(policy):
    assert policy.namespace(unicodedata.normalize("NFD", "café")) == policy.namespace("café")


@pytest.mark.parametrize("field", ["user", "cache_salt"])
def test_client_fields_are_limited_to_1024_bytes_of_text(policy, field):
    assert policy.namespace("acme", **{"user": "u", field: "é" * 512}).tenant == "acme"
    for value, cause in [("é" * 512 + "x", "1,024 bytes"), ("x" * 10**7, "1,024 bytes"), (["a"], "text")]:
        with pytest.raises(IdentityError, match=cause):
            policy.namespace("acme", **{"user": "u", field: value})


@pytest.mark.parametrize("reserved", [0, 1])
def test_a_tenant_never_gets_the_free_or_the_public_owner_tag(monkeypatch, reserved):
    monkeypatch.setattr(keyring_module, "_digest", lambda *_: reserved.to_bytes(8, "big") * 4)
    assert Keyring(bytes(32)).derive("a", "tenant/0/a", "tenant").owner not in (0, 1)


def test_no_repr_shows_a_secret(policy):
    namespace = policy.namespace("café")
    shown = repr((policy, policy.keyring, namespace))
    assert "café" in shown
    for secret in (namespace.salt, str(namespace.owner), "000102030405", "\\x01\\x02", "sha256:"):
        assert secret not in shown
