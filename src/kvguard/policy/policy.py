"""A loaded policy: authenticates keys and derives namespaces."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Self

import xxhash

from kvguard.errors import IdentityError
from kvguard.policy.keyring import MIN_SECRET_BYTES, Keyring, utf8
from kvguard.policy.keys import Caller, index_keys, key_digest
from kvguard.policy.namespace import Namespace
from kvguard.policy.parsing import parse
from kvguard.policy.prefixes import PublicPrefix, read_prefixes
from kvguard.policy.reading import blame, collector_paused, decode, read_bytes, read_secret
from kvguard.policy.schema import DefaultsTable, GatewayTable, GuardTable, JwtTable, LimitsTable
from kvguard.policy.tenants import CacheSettings, Roster, Tenant, split_share
from kvguard.policy.values import read_name

MAX_FIELD_BYTES = 1024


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
    gateway: GatewayTable = field(repr=False)
    jwt: JwtTable | None = field(repr=False)
    anonymous_tenant: str | None = field(repr=False)
    usage_log: Path | None = field(repr=False)
    tools_files: tuple[Path, ...] = field(repr=False)
    is_tightened: bool = field(default=False, repr=False)
    """Whether a refused file has restricted it, so that it is no longer what `content` says."""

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
        return cls._read(content, path, read_secret)

    @classmethod
    def _read(cls, content: bytes, path: Path, secret_at: Callable[[Path | None], bytes]) -> Self:
        with blame(path), collector_paused():
            document = parse(decode(content))
            secret_path = path.parent / document.secret_file if document.secret_file else None
            prefixes = read_prefixes(document.public_prefixes, path.parent)
            return cls(
                path=path,
                fingerprint=fingerprint_of(content, prefixes),
                content=content,
                secret_path=secret_path,
                event_log=path.parent / document.event_log if document.event_log else None,
                identity_hook=document.gateway.identity_hook,
                public_prefixes=prefixes,
                guard=document.guard,
                limits=document.limits,
                roster=Roster(document),
                _keys=index_keys(document),
                keyring=Keyring(secret_at(secret_path)),
                gateway=document.gateway,
                jwt=document.jwt,
                anonymous_tenant=document.anonymous_tenant,
                usage_log=path.parent / document.usage_log if document.usage_log else None,
                tools_files=tuple(
                    path.parent / p.tools_file for p in document.public_prefixes if p.tools_file
                ),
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
        """None unless a gateway or a token may name tenants that the policy does not list."""
        return self.roster.unlisted_settings

    @property
    def defaults(self) -> DefaultsTable:
        """As written: what it leaves out is None. Unlisted tenants without a plan have these."""
        return self.roster.defaults

    def authenticate(self, key: str, now: float | None = None) -> Caller | None:
        """None for an unknown or expired key. A suspended tenant's key is still recognised."""
        # The look-up is by digest. Its timing could at most reveal a digest, which does not give the key.
        caller, expires = self._keys.get(key_digest(key), (None, 0.0))
        return caller if (time.time() if now is None else now) < expires else None

    def tenant(self, name: str, plan: str | None = None) -> Tenant:
        """Raises IdentityError for an unknown plan, or a name that is neither listed nor admitted."""
        return self.roster.find(name, plan)

    def namespace(
        self, tenant: str, user: str | None = None, cache_salt: str | None = None, plan: str | None = None
    ) -> Namespace:
        """`user` counts under user scope only. `cache_salt` is the client's own, and can only narrow."""
        found = self.tenant(tenant, plan)
        if found.suspended:
            raise IdentityError("the tenant is suspended")
        client_salt = _client_field("cache_salt", cache_salt)
        scoped_user = _scoped_user(user, found.settings.scope == "user")
        plan = found.plan if found.takes_plan else None
        return self.keyring.derive(
            found.name, found.share, found.settings.scope, scoped_user, client_salt, plan
        )

    def handle_holder(self, tenant: str, user: str | None = None, plan: str | None = None) -> str:
        """Whom request, session and response ids belong to: the first argument of `Keyring.handle`."""
        found = self.tenant(tenant, plan)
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

    def concessions(self) -> list[str]:
        """A sentence for each setting that is meant for a first rollout only."""
        found = []
        if self.guard.on_violation == "log":
            found.append(
                'on_violation = "log": a request that fails its page check is reported, but is served'
            )
        if self.anonymous_tenant is not None:
            found.append(
                f"anonymous_tenant is set: anyone is served without a key, as {self.anonymous_tenant}"
            )
        return found

    def plan_settings(self) -> dict[tuple[str, str], CacheSettings]:
        """By share and plan. The empty share stands for all that have no entry of their own."""
        return {(tenant.share, str(tenant.plan)): tenant.settings for tenant in self.roster.on_plans()}


def load_without_secret(path: Path) -> Policy:
    """For looking at a policy's settings only: a random secret stands in for the real one."""
    with blame(path):
        content = read_bytes(path)
    return read_without_secret(content, path)


def read_without_secret(content: bytes, path: Path) -> Policy:
    return Policy._read(content, path.absolute(), lambda _: os.urandom(MIN_SECRET_BYTES))


def fingerprint(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def fingerprint_of(content: bytes, prefixes: Iterable[PublicPrefix]) -> str:
    return fingerprint(content + "".join(prefix.tools or "" for prefix in prefixes).encode())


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
