"""Known answers. Each is checked against kvguard, and against the construction written out with `hmac`."""

import hmac
import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvguard.policy import CacheSettings, Caller, Policy, PublicPrefix
from kvguard.policy.cipher import PageCipher

FOLDER = Path(__file__).parent / "format1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
SECRET = bytes.fromhex((FOLDER / "policy.secret").read_text())


def hkdf(secret: bytes, salt: bytes, info: bytes) -> bytes:
    return hmac.digest(hmac.digest(salt, secret, "sha256"), info + b"\x01", "sha256")


def keyed(purpose: str, *fields: str, tail: str = "") -> bytes:
    encoded = [field.encode() for field in ("kvguard/v1", *fields)]
    message = b"".join(len(field).to_bytes(8, "big") + field for field in encoded) + tail.encode()
    return hmac.digest(hkdf(SECRET, b"kvguard/v1", purpose.encode()), message, "sha256")


def namespace_fields(share: str, user: str | None = None, cache_salt: str | None = None) -> list[str]:
    return ["share", share, "user", user or "", "cache_salt", cache_salt or "", "nonce", ""]


@pytest.fixture(scope="module")
def policy() -> Policy:
    return Policy.load(FOLDER / "policy.toml")


@pytest.mark.parametrize("vector", EXPECTED["namespaces"], ids=lambda vector: vector["tenant"])
def test_salts_and_owner_tags_are_pinned(policy, vector):
    namespace = policy.namespace(vector["tenant"], vector["user"], vector["cache_salt"])
    fields = namespace_fields(vector["share"], vector["user"], vector["cache_salt"])
    assert namespace.share == vector["share"]
    assert namespace.salt == vector["salt"] == keyed("salt", *fields).hex()
    owner = int.from_bytes(keyed("owner", *fields)[:8], "big", signed=True)
    assert namespace.owner == vector["owner"] == owner


def test_the_public_salt_is_pinned(policy):
    by_hand = keyed("salt", *namespace_fields("kvguard/public")).hex()
    assert policy.keyring.public_namespace().salt == EXPECTED["public_salt"] == by_hand


def test_the_ticket_is_pinned(policy):
    namespace = policy.namespace("acme", "u1")
    body, _, mac = EXPECTED["ticket"].rpartition(".")
    assert policy.keyring.issue_ticket(namespace) == EXPECTED["ticket"]
    assert policy.keyring.open_ticket(EXPECTED["ticket"]) == namespace
    assert mac == keyed("ticket", tail=body).hex()


def test_handles_are_pinned(policy):
    handle = policy.keyring.handle(policy.handle_holder("acme", "u1"), "request", "job-1")
    by_hand = keyed("ids", "handle", "7531/tenant/7f3c", "request", "job-1")[:16].hex()
    assert handle == EXPECTED["handle"] == by_hand


def test_a_stored_page_keeps_opening(policy):
    key, stored = policy.keyring.storage_key(), bytes.fromhex(EXPECTED["stored_page"])
    assert key.hex() == EXPECTED["storage_key"] == hkdf(SECRET, b"kvguard/v1", b"storage").hex()
    page = bytearray(15)
    PageCipher(key, b"model").decrypt("page-1", stored, page)
    page_key = hmac.digest(hkdf(key + b"model", b"kvguard/v1/page", b""), stored[:25] + b"page-1", "sha256")
    assert page == b"keys and values" == AESGCM(page_key).decrypt(bytes(12), stored[25:], None)


def test_every_setting_keeps_its_meaning(policy):
    assert dict(policy.shares) == {
        "group/1/c0de": CacheSettings("tenant", 5400.0, 100, None),
        "tenant/3/7f3c": CacheSettings("user", 600.0, 2000, 4000),
        "tenant/0/café": CacheSettings("tenant", None, 0, None),
        "tenant/0/forgetful": CacheSettings("request", 5400.0, 0, None),
        "tenant/0/late": CacheSettings("tenant", 5400.0, 0, None),
    }
    assert policy.unlisted_settings == CacheSettings("tenant", 5400.0, 0, None)
    acme, staging = policy.tenant("acme"), policy.tenant("staging")
    assert (acme.max_running_requests, acme.lora_adapters) == (2, {"sql"})
    assert (staging.max_running_requests, staging.lora_adapters, staging.group) == (8, set(), "corp")
    assert [name for name, tenant in policy.tenants.items() if tenant.suspended] == ["late"]
    assert policy.share_of("corp") == policy.share_of("staging") == "group/1/c0de"
    assert policy.members("group/1/c0de") == ["staging", "production"]
    assert policy.members(policy.share_of("walk/in")) == ["walk/in"]
    assert policy.public_prefixes == (
        PublicPrefix("support", system="You are a helpful support agent."),
        PublicPrefix("terms", text="Terms of use.\nSecond line."),
        PublicPrefix("tokens", token_ids=(1, 2, 3)),
    )
    assert (policy.guard.check_pages, policy.guard.scrub) == (True, False)
    assert (policy.identity_hook, policy.event_log) == ("company.auth:identify", FOLDER / "events.jsonl")


def test_each_key_has_its_role_and_no_other_text_is_a_key(policy):
    for role in ("admin", "metrics", "gateway"):
        assert policy.authenticate(role) == Caller(role)
    for name in ("acme", "café", "late"):
        assert policy.authenticate(name) == Caller("tenant", name)
    for wrong in ("", "ACME", "acme ", "\ud800", *policy.keys):
        assert policy.authenticate(wrong) is None


def test_keys_overlap_until_one_expires(policy):
    expiry = 1896091200
    assert policy.authenticate("acme-old", now=expiry - 1) == Caller("tenant", "acme")
    assert policy.authenticate("acme-old", now=expiry) is None
    assert policy.authenticate("acme", now=expiry) == Caller("tenant", "acme")
