"""Request and session ids belong to their holder: inside the server each is a keyed hash of fixed length.

So two tenants can use one id, another's id is an unknown id, and no id is a prefix of another, which
matters because the scheduler aborts by prefix.
"""

import math
import re
import secrets
from collections.abc import Callable
from typing import Any

from kvguard.policy import Keyring
from kvguard.policy.keyring import utf8
from kvguard.policy.tenants import DEFAULT_MAX_SESSIONS
from kvguard.serving.text import one_line
from kvguard.sglang.http.identity import ACTING_FOR, Named, Visit, tenant_visit
from kvguard.sglang.http.refusals import Refusal
from kvguard.sglang.http.state import ALL_SESSIONS, Front

MAX_ID_LENGTH = 1024
SESSION_PREFIX_LENGTH = 32
"""All of a tenant's session ids begin alike."""

_SERVER_ID = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}")
# Routers choose a replica by the room modulo their number, so the key keeps that for the usual numbers.
_ROOM_MODULUS = math.lcm(*range(1, 11), 256)


class Handles:
    """Translates one visit's ids, and remembers the way back."""

    __slots__ = ("_front", "_visit", "client_ids")

    def __init__(self, front: Front, visit: Visit) -> None:
        self._front, self._visit = front, visit
        self.client_ids: dict[str, str] = {}

    def request(self, client_id: object) -> str:
        return self._key("", "request", client_id)

    def session(self, client_id: object) -> str:
        identity = "" if self._visit.tenant is None else self._visit.tenant.identity
        return self._key(self._front.session_prefix(identity), "session", client_id)

    def key_session(self, tokenized: Any) -> None:
        if tokenized.session_id is not None:
            tokenized.session_id = self.session(tokenized.session_id)
        if (params := tokenized.session_params) is not None:
            params.id = None if params.id is None else self.session(params.id)
            params.rid = None if params.rid is None else self.request(params.rid)

    def restore(self, message: str) -> str:
        """SGLang logs the errors that it hands to a client."""
        return _SERVER_ID.sub(lambda found: one_line(self.client_ids.get(found[0], found[0])), message)

    def _key(self, prefix: str, kind: str, client_id: object) -> str:
        if not isinstance(client_id, str) or len(client_id) > MAX_ID_LENGTH:
            raise Refusal("field_refused", f"a {kind} id is text of at most {MAX_ID_LENGTH:,} characters")
        server_id = prefix + self._front.policy.keyring.handle(self._visit.holder, kind, client_id)
        self.client_ids[server_id] = client_id
        return server_id


def key_room(keyring: Keyring, visit: Visit, client_salt: str | None, room: object) -> int:
    """The room in which a prefill and a decode server meet. They agree only within one namespace.

    It hashes what the namespace comes from, not the salt: under request scope each server draws its own.
    """
    if type(room) is not int or visit.tenant is None:
        raise Refusal("field_refused", "bootstrap_room must be an integer")
    fields = (visit.tenant.share, visit.holder, client_salt or "", str(room))
    keyed = int.from_bytes(keyring.mac("room", *map(utf8, fields))[:8]) % (2**63 - _ROOM_MODULUS)
    return keyed - keyed % _ROOM_MODULUS + room % _ROOM_MODULUS


async def current_visit(manager: Any, who: Named | Visit | None) -> Visit:
    """Raise Refusal unless the caller came through the HTTP door or is inside `as_tenant`."""
    if isinstance(who, Visit):
        return who
    front: Front = manager.kvguard_front
    await manager.kvguard_reloader.catch_up()
    try:
        if who is None:
            raise Refusal("no_key", "this request has no tenant: send it inside kvguard.as_tenant(...)")
        return front.admit(who)
    except Refusal as refusal:
        front.usage.refused(refusal, refusal.tenant, "(engine)", None)
        raise


def abort_request(original: Callable[..., Any], manager: Any, rid: str = "", abort_all: bool = False) -> Any:
    """SGLang also calls this with the server's own ids, and the operator with any."""
    visit = tenant_visit()
    if visit is None or visit.route is None or not visit.route.aborts:
        return original(manager, rid, abort_all)
    try:
        if abort_all:
            raise Refusal("route_closed", "abort_all is for the operator; abort each request by its id")
        rid = Handles(manager.kvguard_front, visit).request(rid)
    except Refusal as refusal:
        visit.refusal = refusal
        return None
    return original(manager, rid, False)


async def open_session(original: Callable[..., Any], manager: Any, obj: Any, request: Any = None) -> Any:
    visit = await current_visit(manager, ACTING_FOR.get())
    if visit.refusal is not None:
        raise visit.refusal
    client_id = secrets.token_hex(16) if obj.session_id is None else obj.session_id
    try:
        _check_session_fields(obj)
        obj.session_id = Handles(manager.kvguard_front, visit).session(client_id)
        obj.rid = str(DEFAULT_MAX_SESSIONS if visit.tenant is None else visit.tenant.max_sessions)
        obj.http_worker_ipc = None
        return None if await original(manager, obj, request) is None else client_id
    except Refusal as refusal:
        manager.kvguard_front.end(visit, refusal)
        raise


def _check_session_fields(obj: Any) -> None:
    if type(obj.capacity_of_str_len) is not int or not 0 <= obj.capacity_of_str_len < 2**63:
        raise Refusal("field_refused", "capacity_of_str_len must be a whole number from 0 to 2^63 - 1")
    if not isinstance(obj.streaming, bool | None):
        raise Refusal("field_refused", "streaming must be true or false")
    if obj.timeout is not None and not (type(obj.timeout) in (int, float) and 0 <= obj.timeout < 2**63):
        raise Refusal("field_refused", "timeout must be a number of seconds from 0 to 2^63 - 1")


async def close_session(original: Callable[..., Any], manager: Any, obj: Any, request: Any = None) -> Any:
    visit = await current_visit(manager, ACTING_FOR.get())
    obj.session_id = Handles(manager.kvguard_front, visit).session(obj.session_id)
    obj.rid = obj.http_worker_ipc = None
    return await original(manager, obj, request)


def close_sessions(original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
    """In the scheduler, which alone knows the sessions that all workers have opened."""
    if not recv_req.session_id.endswith(ALL_SESSIONS):
        return original(scheduler, recv_req)
    prefix = recv_req.session_id.removesuffix(ALL_SESSIONS)
    for session_id in [known for known in scheduler.session_controller.sessions if known.startswith(prefix)]:
        original(scheduler, type(recv_req)(session_id=session_id))
    # Compiled grammars hold a tenant's text too, and are not kept by tenant.
    scheduler.grammar_manager.clear()
    return None


def get_all_adapters(original: Callable[..., Any], registry: Any) -> Any:
    """Feeds `/v1/models` and the check of a model's name."""
    adapters = original(registry)
    if (visit := tenant_visit()) is None or visit.tenant is None:
        return adapters
    return {name: adapter for name, adapter in adapters.items() if name in visit.tenant.lora_adapters}
