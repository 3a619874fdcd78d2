"""Which of two values of a setting allows less."""

from collections.abc import Callable, Collection
from typing import Any

from kvguard.policy import schema
from kvguard.policy.tenants import DEFAULT_MAX_SESSIONS, DEFAULT_WEIGHT

Media = str | tuple[str, ...]

BUILT_IN: dict[str, Any] = {
    **vars(schema.GatewayTable()),
    **vars(schema.LimitsTable()),
    **vars(schema.GuardTable()),
    **vars(schema.TenantTable(keys=[])),
    "max_sessions": DEFAULT_MAX_SESSIONS,
    "weight": DEFAULT_WEIGHT,
    "lora_adapters": frozenset(),
}
"""Each setting's value where no table writes it."""

JWT_BUILT_IN: dict[str, Any] = {name: field.default for name, field in schema.JwtTable.model_fields.items()}
"""The same for [jwt], whose `listed_tenants` has another default than the gateway's."""


def _lower(one: int | None, other: int | None) -> int | None:
    return min((limit for limit in (one, other) if limit is not None), default=None)


def _common(one: Collection[str], other: Collection[str]) -> frozenset[str]:
    return frozenset(one).intersection(other)


def _common_media(one: Media, other: Media) -> Media:
    if "any" in (one, other):
        return other if one == "any" else one
    if "inline" in (one, other):
        return "inline"
    within = (
        url
        for urls, prefixes in ((one, other), (other, one))
        for url in urls
        if any(url == prefix or url.startswith(prefix.rstrip("/") + "/") for prefix in prefixes)
    )
    return tuple(dict.fromkeys(within)) or "inline"


STRICTER: dict[str, Callable[[Any, Any], Any]] = {
    "suspended": max,
    "scope": lambda one, other: max(one, other, key=("tenant", "user", "request").index),
    "lora_adapters": _common,
    "max_running_requests": _lower,
    "max_running_tokens": _lower,
    "max_sessions": _lower,
    "max_body_bytes": _lower,
    "media": _common_media,
    "unlisted_tenants": lambda one, other: "refuse" if "refuse" in (one, other) else one,
    "listed_tenants": lambda one, other: "external" if "external" in (one, other) else one,
    "on_violation": lambda one, other: "abort" if "abort" in (one, other) else one,
}
"""For each setting, a function that gives the value which allows only what both of two values allow.

Epochs and cache budgets are left out, since applying those from a refused file would erase data.
"""
