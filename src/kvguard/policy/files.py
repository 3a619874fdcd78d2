"""Creating a policy and its secret."""

import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from kvguard.errors import PolicyError
from kvguard.policy.keyring import MIN_SECRET_BYTES
from kvguard.policy.keys import generate_key, key_digest
from kvguard.policy.parsing import parse
from kvguard.policy.reading import blame
from kvguard.policy.schema import VERSION

DEFAULT_NAME = "kvguard.toml"

_HEAD = """\
# kvguard policy. A running server takes changes within 5 seconds; `kvguard check` tries them first.
version = {version}
secret_file = {secret_file}
admin_keys = ["{admin}"]
metrics_keys = ["{metrics}"]

[defaults]
scope = "tenant"  # who shares a cache: "tenant", "user" or "request"

[limits]
media = "inline"  # the server fetches no URL that a tenant names; or "any", or a list of URL prefixes
"""
_TENANT = """
[tenants.{name}]
id = "{id}"
keys = ["{digest}"]
"""


@dataclass(frozen=True, slots=True)
class Created:
    """The keys are in clear, and this is their only copy."""

    path: Path
    secret_path: Path
    tenant_keys: dict[str, str] = field(repr=False)
    admin_key: str = field(repr=False)
    metrics_key: str = field(repr=False)


def generate_id() -> str:
    return secrets.token_hex(16)


def create(path: str | os.PathLike[str], tenants: Iterable[str]) -> Created:
    """Writes a policy at `path`, or in it if it is a folder, with a secret beside it. Overwrites nothing."""
    path = Path(path)
    with blame(path):
        if path.is_dir():
            path /= DEFAULT_NAME
        secret_path = path.with_suffix(".secret")
    created = Created(path, secret_path, {}, generate_key(), generate_key())
    with blame(path):
        text = _HEAD.format(
            version=VERSION,
            secret_file=tomlkit.string(secret_path.name).as_string(),
            admin=key_digest(created.admin_key),
            metrics=key_digest(created.metrics_key),
        )
        for name in tenants:
            if name in created.tenant_keys:
                raise ValueError(f"the tenant {name!r} is named twice")
            key = created.tenant_keys[name] = generate_key()
            text += _TENANT.format(
                name=tomlkit.key(name).as_string(), id=generate_id(), digest=key_digest(key)
            )
        parse(text)
        content = text.encode()
    _write_new(secret_path, f"{secrets.token_hex(MIN_SECRET_BYTES)}\n".encode(), 0o600)
    try:
        _write_new(path, content, 0o644)
    except PolicyError:
        secret_path.unlink()
        raise
    return created


def _write_new(path: Path, content: bytes, mode: int) -> None:
    with blame(path):
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            raise ValueError("already exists, and is left as it is") from None
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
        except OSError:
            path.unlink()
            raise
