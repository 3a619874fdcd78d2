"""Every request passes `TokenizerManager.generate_request`, where it gets its tenant's namespace.

The salt and the ticket go on the tokenized request alone. SGLang logs, dumps and exports the request
as it was before tokenizing, so none of those can hold them.
"""

import asyncio
import functools
import hashlib
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from typing import Any

from starlette.exceptions import HTTPException

from kvguard.errors import type_and_place
from kvguard.policy.keyring import utf8
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http.costs import Costs, check_options
from kvguard.sglang.http.fields import name_the_field, screen
from kvguard.sglang.http.handles import Handles, current_visit, key_room
from kvguard.sglang.http.identity import ACTING_FOR, Named, Visit
from kvguard.sglang.http.limits import Lease
from kvguard.sglang.http.ranges import Ranges, check_token_ids
from kvguard.sglang.http.refusals import Refusal
from kvguard.sglang.http.state import Front
from kvguard.sglang.http.usage import label
from kvguard.sglang.names import TICKET, VIOLATION

_ADMISSION: ContextVar["Admission | None"] = ContextVar("kvguard_admission", default=None)
_TURN_SECONDS = 0.005
_MISREADINGS = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError)
"""What SGLang raises, in place of a ValueError, for fields that are each in range but do not fit together."""

_ranges = functools.cache(Ranges)
logger = logging.getLogger(__name__)


class Admission:
    """One call of `generate_request`, with all its batch items and samples."""

    def __init__(self, front: Front, visit: Visit, obj: Any) -> None:
        self.front, self.visit, self.obj = front, visit, obj
        self.handles = Handles(front, visit)
        self._label = "" if visit.tenant is None else label(visit.tenant)
        self._rids: list[str] = []
        self._lease: Lease | None = None
        self._costs = Costs()
        self._busy_since = time.monotonic()

    def check(self) -> None:
        self.proceed()
        if (tenant := self.visit.tenant) is None:
            return
        manager, route = self.front.manager, self.visit.route
        disaggregated = manager.disaggregation_mode.value != "null"
        screen(self.obj, raw=route is not None and route.raw, disaggregated=disaggregated)
        check_options(self.obj, _ranges(manager.model_config.vocab_size).check(self.obj))
        if hasattr(self.obj, "stream") and not manager.is_generation:
            raise Refusal("bad_request", "this is an embedding model, which cannot generate")
        adapters = self.obj.lora_path
        for adapter in adapters if isinstance(adapters, list) else [adapters or None]:
            # SGLang's own error for an unknown adapter lists everybody's.
            if adapter is not None and not (
                isinstance(adapter, str)
                and adapter in tenant.lora_adapters
                and adapter in manager.lora_ref_cache
            ):
                raise Refusal("adapter_refused", "this tenant has no such LoRA adapter")

    def proceed(self) -> None:
        self.front.follow_purges()
        if (refusal := self.visit.refusal) is not None:
            raise Refusal(refusal.reason, str(refusal), refusal.status_code)

    def enter(self) -> None:
        """Once SGLang has expanded the batch and given each item an id."""
        if (tenant := self.visit.tenant) is None:
            return
        obj = self.obj
        rids = [self.name(rid) for rid in ([obj.rid] if obj.is_single else obj.rid)]
        obj.rid = rids[0] if obj.is_single else rids
        count = obj.batch_size * getattr(obj, "parallel_sample_num", 1)
        self._lease = self.front.limits.take(tenant, count, rids)
        self.front.usage.counts["requests", self._label] += count
        self.front.usage.counts["running", self._label] += count

    def name(self, client_rid: object) -> str:
        rid = self.handles.request(client_rid)
        self._rids.append(rid)
        self.visit.rids.add(rid)
        return rid

    def stamp(self, item: Any, tokenized: Any) -> None:
        self.proceed()
        keyring = self.front.policy.keyring
        client_salt = getattr(item, "cache_salt", None) or self.visit.cache_salt
        salt, ticket = self.front.tickets.issue(self.visit.tenant, self.visit.user, client_salt)
        params = tokenized.sampling_params
        params.custom_params = {**(params.custom_params or {}), TICKET: ticket}
        generates = hasattr(tokenized, "cache_salt")
        if generates:
            tokenized.cache_salt = salt
        if self.visit.tenant is None:
            return
        _require_prompt(tokenized)
        samples = getattr(self.obj, "parallel_sample_num", 1)
        self._costs.add(tokenized, samples, self.front.manager.model_config.context_len)
        # A tokenizer may know more tokens than its model. Media processors add markers beyond both.
        if item.input_ids is None and not tokenized.mm_inputs:
            check_token_ids(tokenized.input_ids, self.front.manager.model_config.vocab_size)
        if not generates:
            return
        self.handles.key_session(tokenized)
        if tokenized.extra_key:
            # SGLang appends the adapter's id to this, so free text could pose as an adapter.
            tokenized.extra_key = hashlib.sha256(utf8(tokenized.extra_key)).hexdigest()
        if tokenized.routing_key:
            tokenized.routing_key = keyring.handle(self.visit.holder, "routing", str(tokenized.routing_key))
        if tokenized.bootstrap_room is not None:
            room = tokenized.bootstrap_room
            tokenized.bootstrap_room = key_room(keyring, self.visit, client_salt, room)

    async def take_turns(self) -> None:
        """SGLang tokenizes and sends a whole batch without once letting the event loop run."""
        if time.monotonic() - self._busy_since > _TURN_SECONDS:
            await asyncio.sleep(0)
            self._busy_since = time.monotonic()
            self.proceed()

    def deliver(self, output: dict[str, Any]) -> None:
        """Give an output the client's own ids back, and count it."""
        if self.visit.tenant is None:
            return
        meta = output["meta_info"]
        meta["id"] = self.handles.client_ids.get(meta["id"], meta["id"])
        if (finish := meta.get("finish_reason")) is None:
            return
        counts = self.front.usage.counts
        counts["prompt_tokens", self._label] += meta.get("prompt_tokens") or 0
        counts["cached_tokens", self._label] += meta.get("cached_tokens") or 0
        if finish.get("type") == "abort":
            finish["message"] = self.handles.restore(finish.get("message") or "")
            if self.visit.route is not None and (finish.get("status_code") or 0) >= 400:
                raise _aborted(finish["message"], finish["status_code"])

    def leave(self) -> None:
        self.visit.rids.difference_update(self._rids)
        self._rids.clear()
        if (lease := self._lease) is not None:
            self._lease = None
            self.front.limits.give_back(lease)
            self.front.usage.counts["running", self._label] -= lease.count

    def explain(self, error: Exception) -> Exception:
        """Routes hide, reword or drop errors. A refusal is put on the visit, and so gets past them."""
        route = self.visit.route
        if self.visit.tenant is None:
            return error
        if isinstance(error, HTTPException) and route is not None:
            error = _aborted(self.handles.restore(str(error.detail)), error.status_code)
        elif type(error) is ValueError:
            error.args = (self.handles.restore(str(error)),)
            if route is not None and route.dialect == "ollama":
                error = Refusal("bad_request", str(error))
        if isinstance(error, Refusal):
            self.front.end(self.visit, error)
            if route is None:
                self.front.usage.refused(error, self.visit.tenant, "(engine)", None)
        return error


def generate_request(original: Callable[..., Any], manager: Any, obj: Any, request: Any = None) -> Any:
    # Not a generator itself: the tenant is read now, while the caller's `as_tenant` still holds.
    return _generate(original, manager, obj, request, ACTING_FOR.get())


async def _generate(
    original: Callable[..., Any], manager: Any, obj: Any, request: Any, who: Named | Visit | None
) -> AsyncGenerator[Any, None]:
    visit = who if isinstance(who, Visit) else await current_visit(manager, who)
    admission = Admission(manager.kvguard_front, visit, obj)
    outputs = original(manager, obj, request)
    streams = getattr(obj, "stream", False)
    # Ollama's streams drop the text of the last output, which under load holds several steps' tokens.
    drops_last_text = visit.route is not None and visit.route.dialect == "ollama"
    try:
        admission.check()
        # All tokenizing comes before the first output.
        _ADMISSION.set(admission)
        try:
            output = await anext(outputs, None)
        except _MISREADINGS as error:
            raise _misread(error, visit) from None
        finally:
            _ADMISSION.set(None)
        while output is not None:
            if visit.refusal is not None:
                admission.proceed()
            for item in output if isinstance(output, list) else [output]:
                admission.deliver(item)
            if not streams:
                # Callers take this one output and drop the generator.
                admission.leave()
            elif drops_last_text and output["meta_info"].get("finish_reason") is not None:
                yield output | {"meta_info": output["meta_info"] | {"finish_reason": None}}
            yield output
            output = await anext(outputs, None)
    except Exception as error:
        raise admission.explain(error)  # noqa: B904
    finally:
        admission.leave()
        await outputs.aclose()


def init_req_state(original: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if obj is (admission := _admission()).obj:
        admission.enter()
    return original(manager, obj, *args, **kwargs)


def regenerate_rid(original: Callable[..., Any], obj: Any) -> Any:
    """With n > 1 each sample gets a new id, which its client sees and may abort."""
    admission = _admission()
    admission.proceed()
    rid = original(obj)
    if admission.visit.tenant is not None:
        obj.rid = admission.name(rid)
    return obj.rid


def create_tokenized_object(
    original: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    tokenized = original(manager, obj, *args, **kwargs)
    _admission().stamp(obj, tokenized)
    return tokenized


async def take_turns(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    await _admission().take_turns()
    return await original(manager, *args, **kwargs)


def _require_prompt(tokenized: Any) -> None:
    """Only tokenizing tells, since some tokenizers begin with a token of their own.

    A session's history may be the whole prompt, so there the scheduler decides.
    """
    session = getattr(tokenized, "session_params", None)
    if not tokenized.input_ids and (session is None or session.id is None):
        raise Refusal("field_refused", "the prompt is empty: text or input_ids must hold at least one token")


def _misread(error: Exception, visit: Visit) -> Exception:
    if visit.route is None or visit.tenant is None:
        return error
    logger.error("kvguard: a request was ended by %s", type_and_place(error))
    return Refusal("bad_request", f"the server could not read this request ({type(error).__name__})")


def _admission() -> Admission:
    if (admission := _ADMISSION.get()) is None:
        raise Refusal("route_closed", "this request did not pass kvguard's admission")
    return admission


def _aborted(message: str, status: int) -> Refusal:
    return Refusal("violation" if VIOLATION in message else "aborted", message, status)


_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
HOOKS: dict[str, Hook] = {
    "sglang.srt.entrypoints.api_contract.generate_contract_error": name_the_field,
    f"{_MANAGER}._tokenize_one_request": take_turns,
    f"{_MANAGER}._send_one_request": take_turns,
}
