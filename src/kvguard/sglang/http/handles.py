"""Hooks on the calls that take a client's id: aborts and sessions. Each id is keyed by its holder (G8).

The scheduler's half of sessions is `kvguard.sglang.scheduler.sessions`.
"""

import secrets
from typing import Any

from kvguard.policy.tenants import DEFAULT_MAX_SESSIONS
from kvguard.serving.identity.context import ACTING_FOR, RequestContext, tenant_context
from kvguard.serving.identity.handles import Handles
from kvguard.serving.refusals import Refusal
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http.generate import open_context
from kvguard.sglang.http.objects import OpenSessionInput, TokenizerManager


def abort_request(original: Hook, manager: TokenizerManager, rid: str = "", abort_all: bool = False) -> Any:
    """Only a tenant's abort routes pass a client's id. SGLang itself and the operator pass server ids."""
    context = tenant_context()
    if context is None or context.route is None or not context.route.aborts:
        return original(manager, rid, abort_all)
    try:
        if abort_all:
            raise Refusal("route_closed", "abort_all is for the operator; abort each request by its id")
        rid = _handles(manager, context).request(rid)
    except Refusal as refusal:
        context.refusal = refusal
        return None
    return original(manager, rid, False)


async def open_session(original: Hook, manager: TokenizerManager, obj: Any, request: object = None) -> Any:
    context = await open_context(manager, ACTING_FOR.get())
    if context.refusal is not None:
        raise context.refusal
    client_id = secrets.token_hex(16) if obj.session_id is None else obj.session_id
    try:
        _check_session_fields(obj)
        obj.session_id = _handles(manager, context).session(client_id)
        # SGLang does not use this message's `rid`, so it takes the tenant's limit to the scheduler.
        obj.rid = str(DEFAULT_MAX_SESSIONS if context.tenant is None else context.tenant.max_sessions)
        obj.http_worker_ipc = None
        if context.tenant is not None:
            manager.kvguard_tenancy.note_stored(context.tenant.identity)
        return None if await original(manager, obj, request) is None else client_id
    except Refusal as refusal:
        manager.kvguard_tenancy.end(context, refusal)
        raise


def handle_opened_session(original: Hook, manager: Any, output: Any) -> None:
    """The scheduler sets `rid`, to the limit, only if the tenant has too many sessions."""
    future = manager.session_futures.get(output.session_id)
    if output.rid is not None and future is not None and not future.done():
        message = f"this tenant may have at most {output.rid} sessions open (max_sessions); close one first"
        future.set_exception(Refusal("too_many_sessions", message))
    original(manager, output)


async def close_session(original: Hook, manager: TokenizerManager, obj: Any, request: object = None) -> Any:
    context = await open_context(manager, ACTING_FOR.get())
    obj.session_id = _handles(manager, context).session(obj.session_id)
    obj.rid = obj.http_worker_ipc = None
    return await original(manager, obj, request)


def handle_batch(original: Hook, manager: TokenizerManager, obj: Any, *args: Any, **kwargs: Any) -> Any:
    params = getattr(obj, "session_params", None) or {}
    replaces = params.get("id") is not None and params.get("replace")
    if replaces and obj.batch_size * obj.parallel_sample_num > 1:
        raise Refusal(
            "field_refused", "session_params.replace takes one sequence: each would replace the one before"
        )
    return original(manager, obj, *args, **kwargs)


def get_all_adapters(original: Hook, registry: object) -> Any:
    """A tenant sees only its own LoRA adapters, in `/v1/models` and where a model's name is checked."""
    adapters = original(registry)
    if (context := tenant_context()) is None or context.tenant is None:
        return adapters
    return {name: adapter for name, adapter in adapters.items() if name in context.tenant.lora_adapters}


def _handles(manager: TokenizerManager, context: RequestContext) -> Handles:
    return Handles(manager.kvguard_tenancy.policy.keyring, context)


def _check_session_fields(obj: OpenSessionInput) -> None:
    if type(obj.capacity_of_str_len) is not int or not 0 <= obj.capacity_of_str_len < 2**63:
        raise Refusal("field_refused", "capacity_of_str_len must be a whole number from 0 to 2^63 - 1")
    if not isinstance(obj.streaming, bool | None):
        raise Refusal("field_refused", "streaming must be true or false")
    if obj.timeout is not None and not (type(obj.timeout) in (int, float) and 0 <= obj.timeout < 2**63):
        raise Refusal("field_refused", "timeout must be a number of seconds from 0 to 2^63 - 1")
