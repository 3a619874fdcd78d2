"""The tables of a policy file, format version 1. Rules that span tables are in `tenants` and `keys`."""

import ipaddress
import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from kvguard.policy.namespace import Scope
from kvguard.policy.values import read_digest, read_duration, read_moment, read_name

VERSION = 1
MAX_TENANTS = 100_000
MAX_PLANS = 100

_URL_PREFIX = re.compile(r"https?://[^/\s]|file:///")


def _read_ttl(value: object) -> float | None:
    return None if value == "never" else read_duration(value)


def _read_hook(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", text):
        raise ValueError('must have the form "module:function"')
    return text


def _read_path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("must be the path of a file")
    return text


def _read_media(value: object) -> object:
    if value in ("any", "inline"):
        return value
    if isinstance(value, list) and all(isinstance(url, str) and _URL_PREFIX.match(url) for url in value):
        return tuple(value)
    raise ValueError('must be "any", "inline" or a list of URL prefixes such as "https://cdn.example.com/"')


def _read_header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise ValueError('must be the name of a header, such as "X-Consumer-Custom-ID"')
    if name.lower() in ("authorization", "x-api-key"):
        raise ValueError("that header carries the key")
    return name


def _read_key_url(text: str) -> str:
    """Whoever can change the keys on their way can sign in as anyone."""
    try:
        url = urlsplit(text)
        host, _ = url.hostname or "", url.port
        protected = url.scheme == "https" or host == "localhost" or ipaddress.ip_address(host).is_loopback
        if host and protected and url.scheme in ("http", "https") and "@" not in url.netloc:
            return text
    except ValueError:
        pass
    raise ValueError("must be an https URL with no password in it; http is for this machine only")


Name = Annotated[str, AfterValidator(read_name)]
Header = Annotated[str, AfterValidator(_read_header)]
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
"""Signatures only. With a shared secret, whoever can check a token can also make one."""
ListedTenants = Literal["any", "external"]
FilePath = Annotated[str, AfterValidator(_read_path)]
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Limit = Annotated[int, Field(ge=1, lt=2**63)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, hide_input_in_errors=True)


class Key(Table):
    digest: Annotated[str, AfterValidator(read_digest)]
    expires: Annotated[float | None, BeforeValidator(read_moment)] = None


Keys = list[Annotated[Key, BeforeValidator(lambda key: {"digest": key} if isinstance(key, str) else key)]]


class CacheTable(Table):
    scope: Scope = "tenant"
    idle_ttl: Annotated[float | None, BeforeValidator(_read_ttl)] = None
    reserved_tokens: Count = 0
    max_cached_tokens: Limit | None = None


class DefaultsTable(CacheTable):
    max_running_requests: Limit | None = None
    max_running_tokens: Limit | None = None
    max_sessions: Count | None = None
    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] | None = None
    lora_adapters: list[Text] | None = None


class PlanTable(DefaultsTable):
    @field_validator("reserved_tokens")
    @classmethod
    def _reserves_nothing(cls, tokens: int) -> int:
        if tokens:
            raise ValueError("must be 0, since a plan may have any number of tenants; set it for one tenant")
        return tokens


class GroupTable(CacheTable):
    id: Name | None = None
    epoch: Count = 0


class TenantTable(GroupTable, DefaultsTable):
    keys: Keys
    group: Name | None = None
    suspended: bool = False
    external: bool = False
    plan: Name | None = None


class GatewayTable(Table):
    keys: Keys = []
    unlisted_tenants: Literal["refuse", "defaults"] = "refuse"
    epoch: Count = 0
    identity_hook: Annotated[str, AfterValidator(_read_hook)] | None = None
    listed_tenants: ListedTenants = "any"
    tenant_header: Header = "X-Tenant-Id"
    user_header: Header = "X-User-Id"
    plan_header: Header | None = None
    """No default: a gateway that has not been told of this header would let customers pick their plan."""

    @model_validator(mode="after")
    def _headers_differ(self) -> Self:
        names = [name.lower() for name in (self.tenant_header, self.user_header, self.plan_header) if name]
        if len(set(names)) < len(names):
            raise ValueError("tenant_header, user_header and plan_header must differ")
        return self


class JwtTable(Table):
    issuer: Text
    audience: Annotated[
        list[Text], Field(min_length=1), BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
    ]
    jwks_file: FilePath | None = None
    jwks_url: Annotated[str, AfterValidator(_read_key_url)] | None = None
    algorithms: Annotated[list[Algorithm], Field(min_length=1)] = ["RS256", "ES256", "EdDSA"]
    tenant_claim: Text
    user_claim: Text | None = None
    plan_claim: Text | None = None
    listed_tenants: ListedTenants = "external"


def _has_one_key_source(table: JwtTable) -> JwtTable:
    if (table.jwks_file is None) == (table.jwks_url is None):
        raise ValueError("needs exactly one of jwks_file and jwks_url")
    return table


class PrefixTable(Table):
    name: Name
    system: Text | None = None
    text: Text | None = None
    token_ids: TokenIds | None = None
    tools_file: FilePath | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.system or self.tools_file, self.text, self.token_ids].count(None) != 2:
            raise ValueError("needs exactly one of system, text and token_ids; tools_file goes with system")
        return self


class GuardTable(Table):
    check_pages: bool = True
    scrub: bool = True
    check_bytes: bool = False
    on_violation: Literal["abort", "log"] = "abort"

    @model_validator(mode="after")
    def _bytes_need_pages(self) -> Self:
        if self.check_bytes and not self.check_pages:
            raise ValueError("check_bytes needs check_pages = true")
        if self.on_violation == "log" and not self.check_pages:
            raise ValueError('on_violation = "log" needs check_pages = true')
        return self


class LimitsTable(Table):
    max_body_bytes: Annotated[int, Field(ge=1024, lt=2**63)] = 128 * 2**20
    media: Annotated[Literal["any", "inline"] | tuple[str, ...], PlainValidator(_read_media)] = "any"


class Document(Table):
    version: int
    secret_file: FilePath | None = None
    event_log: FilePath | None = None
    usage_log: FilePath | None = None
    anonymous_tenant: Name | None = None
    admin_keys: Keys = []
    metrics_keys: Keys = []
    router_keys: Keys = []
    defaults: DefaultsTable = DefaultsTable()
    tenants: dict[str, TenantTable] = {}
    groups: dict[str, GroupTable] = {}
    plans: Annotated[dict[str, PlanTable], Field(max_length=MAX_PLANS)] = {}
    gateway: GatewayTable = GatewayTable()
    jwt: Annotated[JwtTable, AfterValidator(_has_one_key_source)] | None = None
    public_prefixes: list[PrefixTable] = []
    guard: GuardTable = GuardTable()
    limits: LimitsTable = LimitsTable()
