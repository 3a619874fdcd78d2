"""A hook for LiteLLM's proxy that names each request's tenant to kvguard: the team of the caller's key.

Put this file beside LiteLLM's config.yaml. docs/customers.md has the settings for both sides.

LiteLLM lets a client add headers to the upstream request, in several places of its body. Without this hook, a
customer could therefore name any tenant, under the proxy's gateway key.
"""

from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

TENANT, USER, PLAN = "X-Tenant-Id", "X-User-Id", "X-Tenant-Plan"
PLAN_IN_TEAM_METADATA = "kvguard_plan"

_OURS = {name.lower() for name in (TENANT, USER, PLAN)}
_HEADER_FIELDS = {"headers", "extra_headers", "default_headers", "provider_specific_header"}
_NEVER_PARAMETERS = {
    *("messages", "input", "prompt", "system", "tools", "functions", "response_format", "text"),  # content
    *("metadata", "litellm_metadata", "proxy_server_request", "secret_fields"),  # LiteLLM's own records
}


class NameTheTenant(CustomLogger):
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict, call_type: Any
    ) -> dict:
        caller = user_api_key_dict
        if not caller.team_id:
            raise HTTPException(403, "this key belongs to no team")
        for field in data.keys() - _NEVER_PARAMETERS:
            if field in _HEADER_FIELDS:
                data[field] = _without_ours(data[field])
            elif _holds_headers(data[field]):  # as a fallback may, whose parameters replace the request's
                raise HTTPException(400, "headers may be set only in the request's own extra_headers")
        named = {
            TENANT: caller.team_id,
            USER: caller.user_id,
            PLAN: (caller.team_metadata or {}).get(PLAN_IN_TEAM_METADATA),
        }
        ours = {name: str(value) for name, value in named.items() if value}
        data["extra_headers"] = (data.get("extra_headers") or {}) | ours
        return data


def _without_ours(headers: Any) -> Any:
    if isinstance(headers, dict):
        return {n: _without_ours(value) for n, value in headers.items() if n.strip().lower() not in _OURS}
    if isinstance(headers, list):
        if any(isinstance(item, list) for item in headers):
            raise HTTPException(400, "headers must be an object of names and values")
        return [_without_ours(item) for item in headers]
    return headers


def _holds_headers(value: Any) -> bool:
    if isinstance(value, dict):
        return not _HEADER_FIELDS.isdisjoint(value) or any(map(_holds_headers, value.values()))
    return isinstance(value, list) and any(map(_holds_headers, value))


hook = NameTheTenant()
