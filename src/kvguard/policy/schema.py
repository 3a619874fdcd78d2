"""The tables of a policy file, format version 1. Rules that span tables are in `tenants` and `keys`."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from kvguard.policy.namespace import Scope
from kvguard.policy.values import read_digest, read_duration, read_moment, read_name

VERSION = 1
MAX_TENANTS = 100_000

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


Name = Annotated[str, AfterValidator(read_name)]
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


class GroupTable(CacheTable):
    id: Name | None = None
    epoch: Count = 0


class TenantTable(GroupTable, DefaultsTable):
    keys: Keys
    group: Name | None = None
    suspended: bool = False


class GatewayTable(Table):
    keys: Keys = []
    unlisted_tenants: Literal["refuse", "defaults"] = "refuse"
    epoch: Count = 0
    identity_hook: Annotated[str, AfterValidator(_read_hook)] | None = None


class PrefixTable(Table):
    name: Name
    system: Text | None = None
    text: Text | None = None
    token_ids: TokenIds | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.system, self.text, self.token_ids].count(None) != 2:
            raise ValueError("needs exactly one of system, text and token_ids")
        return self


class GuardTable(Table):
    check_pages: bool = True
    scrub: bool = True
    check_bytes: bool = False

    @model_validator(mode="after")
    def _bytes_need_pages(self) -> Self:
        if self.check_bytes and not self.check_pages:
            raise ValueError("check_bytes needs check_pages = true")
        return self


class LimitsTable(Table):
    max_body_bytes: Annotated[int, Field(ge=1024, lt=2**63)] = 128 * 2**20
    media: Annotated[Literal["any", "inline"] | tuple[str, ...], PlainValidator(_read_media)] = "any"


class Document(Table):
    version: int
    secret_file: FilePath | None = None
    event_log: FilePath | None = None
    admin_keys: Keys = []
    metrics_keys: Keys = []
    router_keys: Keys = []
    defaults: DefaultsTable = DefaultsTable()
    tenants: dict[str, TenantTable] = {}
    groups: dict[str, GroupTable] = {}
    gateway: GatewayTable = GatewayTable()
    public_prefixes: list[PrefixTable] = []
    guard: GuardTable = GuardTable()
    limits: LimitsTable = LimitsTable()
