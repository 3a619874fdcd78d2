"""API keys. A policy holds only their digests."""

import hashlib
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvguard.policy.keyring import utf8
from kvguard.policy.schema import Document, Key
from kvguard.policy.values import SettingError, setting_path

Role = Literal["tenant", "gateway", "admin", "metrics", "router"]


@dataclass(frozen=True, slots=True)
class Caller:
    """Whose key a request carries. `tenant` is set for the role "tenant" only."""

    role: Role
    tenant: str | None = None


def generate_key() -> str:
    """256 random bits, behind a prefix that secret scanners can look for."""
    return "kvg_" + secrets.token_urlsafe(32)


def key_digest(key: str) -> str:
    return "sha256:" + hashlib.sha256(utf8(key)).hexdigest()


def key_id(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def key_path(caller: Caller) -> tuple[str, ...]:
    """Where a policy file lists this caller's keys."""
    if caller.tenant is not None:
        return ("tenants", caller.tenant, "keys")
    return ("gateway", "keys") if caller.role == "gateway" else (f"{caller.role}_keys",)


def index_keys(document: Document) -> dict[str, tuple[Caller, float]]:
    """Maps each digest to its caller and the time at which it expires."""
    index: dict[str, tuple[Caller, float]] = {}
    empty = key_digest("")
    for caller, keys in key_lists(document):
        for key in keys:
            if key.digest == empty:
                raise SettingError(key_path(caller), "holds the digest of an empty key")
            if key.digest in index:
                first = setting_path(key_path(index[key.digest][0]))
                raise SettingError(key_path(caller), f"repeats a key of {first}; a key has one place")
            index[key.digest] = (caller, math.inf if key.expires is None else key.expires)
    return index


def key_lists(document: Document) -> Iterator[tuple[Caller, list[Key]]]:
    yield Caller("admin"), document.admin_keys
    yield Caller("metrics"), document.metrics_keys
    yield Caller("router"), document.router_keys
    yield Caller("gateway"), document.gateway.keys
    for name, table in document.tenants.items():
        yield Caller("tenant", name), table.keys
