import pytest

from kvguard import Policy
from kvguard.policy import generate_key, key_digest

TENANTS = {
    "acme": "",
    "globex": "",
    "by-user": 'scope = "user"',
    "keeps-nothing": 'scope = "request"',
    "reserving": "reserved_tokens = 24",
    "capped": "reserved_tokens = 16\nmax_cached_tokens = 16",
    "expiring": 'idle_ttl = "10s"',
    "left": 'group = "corp"',
    "right": 'group = "corp"',
}


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    (folder / "secret").write_text("5e" * 32)
    (folder / "secret").chmod(0o600)
    tables = [f'[tenants.{n}]\nkeys = ["{key_digest(generate_key())}"]\n{s}\n' for n, s in TENANTS.items()]
    head = 'version = 1\nsecret_file = "secret"\nevent_log = "events.jsonl"\n[groups.corp]\n'
    (folder / "kvguard.toml").write_text(head + "".join(tables))
    return Policy.load(folder / "kvguard.toml")
