"""A loaded policy: authenticates keys and derives namespaces."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Self

import xxhash

from kvguard.errors import IdentityError
from kvguard.policy.keyring import Keyring, utf8
from kvguard.policy.keys import Caller, index_keys, key_digest
from kvguard.policy.namespace import Namespace
from kvguard.policy.parsing import parse
from kvguard.policy.reading import blame, collector_paused, decode, read_bytes, read_secret
from kvguard.policy.schema import DefaultsTable, Document, GuardTable, LimitsTable
from kvguard.policy.tenants import CacheSettings, Roster, Tenant, split_share
from kvguard.policy.values import SettingError, fold, read_name

MAX_FIELD_BYTES = 1024


@dataclass(frozen=True, slots=True)
class PublicPrefix:
    """Exactly one of `system`, `text` and `token_ids` is set."""

    name: str
    system: str | None = None
    text: str | None = None
    token_ids: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    """One version of a policy file, immutable. Make one with `Policy.load`."""

    path: Path
    fingerprint: str
    content: bytes = field(repr=False)
    secret_path: Path | None = field(repr=False)
    event_log: Path | None = field(repr=False)
    identity_hook: str | None = field(repr=False)
    public_prefixes: tuple[PublicPrefix, ...] = field(repr=False)
    guard: GuardTable = field(repr=False)
    limits: LimitsTable = field(repr=False)
    keyring: Keyring = field(repr=False)
    roster: Roster = field(repr=False)
    _keys: dict[str, tuple[Caller, float]] = field(repr=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises PolicyError, which names the file, the setting and the cause."""
        # Not resolved: a reload must follow a symlink to wherever it points by then.
        path = Path(path).absolute()
        with blame(path):
            content = read_bytes(path)
        return cls.from_bytes(content, path)

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> Self:
        """Reads `content` as if it were the file at `path`."""
        with blame(path), collector_paused():
            document = parse(decode(content))
            secret_path = path.parent / document.secret_file if document.secret_file else None
            return cls(
                path=path,
                fingerprint=fingerprint(content),
                content=content,
                secret_path=secret_path,
                event_log=path.parent / document.event_log if document.event_log else None,
                identity_hook=document.gateway.identity_hook,
                public_prefixes=_public_prefixes(document),
                guard=document.guard,
                limits=document.limits,
                roster=Roster(document),
                _keys=index_keys(document),
                keyring=Keyring(read_secret(secret_path)),
            )

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        return MappingProxyType(self.roster.tenants)

    @property
    def groups(self) -> Mapping[str, str]:
        """Each group's share."""
        return MappingProxyType(self.roster.group_shares)

    @property
    def shares(self) -> Mapping[str, CacheSettings]:
        """Every listed share, those of suspended tenants and empty groups too."""
        return MappingProxyType(self.roster.shares)

    @property
    def keys(self) -> Mapping[str, tuple[Caller, float]]:
        """Each key's digest, with its caller and the time at which it expires."""
        return MappingProxyType(self._keys)

    @property
    def unlisted_settings(self) -> CacheSettings | None:
        """None unless the gateway may name tenants that the policy does not list."""
        return self.roster.unlisted_settings

    @property
    def defaults(self) -> DefaultsTable:
        """As written: what it leaves out is None. These are the settings of unlisted tenants."""
        return self.roster.defaults

    def authenticate(self, key: str, now: float | None = None) -> Caller | None:
        """None for an unknown or expired key. A suspended tenant's key is still recognised."""
        # The look-up is by digest. Its timing could at most reveal a digest, which does not give the key.
        caller, expires = self._keys.get(key_digest(key), (None, 0.0))
        return caller if (time.time() if now is None else now) < expires else None

    def tenant(self, name: str) -> Tenant:
        """Raises IdentityError for a name that is neither listed nor admitted as unlisted."""
        return self.roster.find(name)

    def namespace(self, tenant: str, user: str | None = None, cache_salt: str | None = None) -> Namespace:
        """`user` counts under user scope only. `cache_salt` is the client's own, and can only narrow."""
        found = self.tenant(tenant)
        if found.suspended:
            raise IdentityError("the tenant is suspended")
        client_salt = _client_field("cache_salt", cache_salt)
        scoped_user = _scoped_user(user, found.settings.scope == "user")
        return self.keyring.derive(found.name, found.share, found.settings.scope, scoped_user, client_salt)

    def handle_holder(self, tenant: str, user: str | None = None) -> str:
        """Whom request, session and response ids belong to: the first argument of `Keyring.handle`."""
        found = self.tenant(tenant)
        return f"{_scoped_user(user, found.has_users).hex()}/{found.identity}"

    def share_of(self, name: str) -> str:
        """The share of a tenant or a group. Raises IdentityError for an unknown name."""
        try:
            return self.roster.group_shares[read_name(name)]
        except (KeyError, TypeError, ValueError):
            return self.tenant(name).share

    def members(self, share: str) -> list[str]:
        """The names of the tenants that use a share."""
        if share.startswith("unlisted/"):
            return [split_share(share)[2]]
        return list(self.roster.members.get(share, ()))


def fingerprint(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _client_field(name: str, value: object) -> bytes:
    if value is None:
        return b""
    if not isinstance(value, str):
        raise IdentityError(f"{name} must be text")
    if len(value) > MAX_FIELD_BYTES or len(encoded := utf8(value)) > MAX_FIELD_BYTES:
        raise IdentityError(f"{name} is longer than the limit of {MAX_FIELD_BYTES:,} bytes")
    return encoded


def _scoped_user(user: str | None, counts: bool) -> bytes:
    encoded = _client_field("the user id", user)
    if not counts:
        return b""
    if not encoded:
        raise IdentityError("this tenant's cache is per user, so a user id (X-User-Id) is required")
    return encoded


def _public_prefixes(document: Document) -> tuple[PublicPrefix, ...]:
    prefixes: dict[str, PublicPrefix] = {}
    for index, table in enumerate(document.public_prefixes):
        if fold(table.name) in prefixes:
            raise SettingError(("public_prefixes", index, "name"), "an earlier prefix has this name")
        token_ids = None if table.token_ids is None else tuple(table.token_ids)
        prefixes[fold(table.name)] = PublicPrefix(table.name, table.system, table.text, token_ids)
    return tuple(prefixes.values())
