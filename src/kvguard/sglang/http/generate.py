"""Every request passes `TokenizerManager.generate_request`, where it gets its salt and its ticket (G2).

They go on the tokenized request only. SGLang logs, dumps and exports a request as it was before
tokenizing, so none of those can hold them.
"""

import functools
import hashlib
import itertools
import logging
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from typing import Any

from starlette.exceptions import HTTPException

from kvguard.errors import type_and_place
from kvguard.policy.keyring import utf8
from kvguard.serving.calls import ENGINE_ROUTE, ModelCall
from kvguard.serving.identity.context import ACTING_FOR, Principal, RequestContext
from kvguard.serving.refusals import Refusal
from kvguard.serving.tally import Tokens
from kvguard.sglang.hooks import Hook
from kvguard.sglang.http.costs import Costs, check_options
from kvguard.sglang.http.fields import name_the_field, screen
from kvguard.sglang.http.objects import RequestInput, TokenizedInput, TokenizerManager
from kvguard.sglang.http.placement import Placements
from kvguard.sglang.http.ranges import Ranges, check_token_ids
from kvguard.sglang.names import PUBLIC_TOKENS, TICKET, VIOLATION

_CALL: ContextVar["GenerateCall | None"] = ContextVar("kvguard_call", default=None)
"""Takes the call to the hooks inside `generate_request`, while SGLang tokenizes and sends the request."""
_MISREADINGS = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError)
"""What SGLang raises, in place of a ValueError, for fields that are each in range but do not fit together."""

_calls = itertools.count()
_ranges = functools.cache(Ranges)
logger = logging.getLogger(__name__)


class GenerateCall(ModelCall):
    """One call of `generate_request`. Its steps are `check`, `enter`, `stamp`, `deliver` and `finish`."""

    def __init__(self, manager: TokenizerManager, context: RequestContext, obj: RequestInput) -> None:
        super().__init__(manager.kvguard_tenancy, context)
        self.obj = obj
        self._manager = manager
        self._number = next(_calls)
        self._costs = Costs()
        self._placements = Placements(manager, context)

    def check(self) -> None:
        """Before SGLang reads the request: refuse any field or value that a tenant may not send."""
        self.raise_if_ended()
        if self.context.tenant is None:
            return
        manager, route, obj = self._manager, self.context.route, self.obj
        disaggregated = manager.disaggregation_mode.value != "null"
        screen(obj, raw=route is not None and route.raw, disaggregated=disaggregated)
        check_options(obj, _ranges(manager.model_config.vocab_size).check(obj))
        generates = hasattr(obj, "stream")
        if generates and not manager.is_generation:
            raise Refusal("bad_request", "this is an embedding model, which cannot generate")
        if obj.lora_path:
            # SGLang's own error for an unknown adapter would list every tenant's adapters.
            adapters = obj.lora_path if isinstance(obj.lora_path, list) else [obj.lora_path]
            self.check_adapters([name for name in adapters if name is not None], manager.lora_ref_cache)

    def enter(self) -> None:
        """Once SGLang has expanded the batch and given each item an id: key the ids, and count the items."""
        if (tenant := self.context.tenant) is None:
            return
        obj = self.obj
        sequences = obj.batch_size * getattr(obj, "parallel_sample_num", 1)
        rids = self.begin(tenant, [obj.rid] if obj.is_single else obj.rid, sequences)
        obj.rid = rids[0] if obj.is_single else rids

    def stamp(self, item: RequestInput, tokenized: TokenizedInput) -> None:
        """For each tokenized item: overwrite whatever salt or ticket the client sent with the server's."""
        client_salt = getattr(item, "cache_salt", None) or self.context.cache_salt
        salt, ticket = self.ticket(client_salt)
        params = tokenized.sampling_params
        params.custom_params = {**(params.custom_params or {}), TICKET: ticket}
        generates = hasattr(tokenized, "cache_salt")
        if generates:
            tokenized.cache_salt = salt
        if self.context.tenant is None:
            return
        _require_prompt(tokenized)
        config = self._manager.model_config
        self._costs.add(tokenized, getattr(self.obj, "parallel_sample_num", 1), config.context_len)
        # A tokenizer may know more tokens than its model. A media processor adds placeholders beyond
        # both, so a prompt with media is checked in `media`.
        if item.input_ids is None and not tokenized.mm_inputs:
            check_token_ids(tokenized.input_ids, config.vocab_size)
        if generates:
            self._key_ids(tokenized, client_salt)
        self._placements.place(tokenized, getattr(self.obj, "parallel_sample_num", 1))

    def deliver(self, output: dict[str, Any], index: int) -> None:
        """For each output of the sequence at `index`: give it the client's ids back, and count its tokens."""
        if self.context.tenant is None:
            return
        meta = output["meta_info"]
        meta["id"] = self.handles.client_ids.get(meta["id"], meta["id"])
        self._tally(meta, index)
        if (finish := meta.get("finish_reason")) is None:
            return
        self.count_tokens(meta.get("prompt_tokens") or 0, meta.get("cached_tokens") or 0)
        if finish.get("type") == "abort":
            finish["message"] = self.handles.restore(finish.get("message") or "")
            if self.context.route is not None and (finish.get("status_code") or 0) >= 400:
                raise _aborted(finish["message"], finish["status_code"])

    def finish(self) -> None:
        super().finish()
        self._placements.give_back()

    def _tally(self, meta: dict[str, Any], index: int) -> None:
        """Count what the client is told, and take out of `meta` what only the usage log is to know."""
        public, details = 0, meta.get("cached_tokens_details")
        if details and PUBLIC_TOKENS in details:
            meta["cached_tokens_details"] = details = dict(details)  # a stream's outputs may share one
            public = details.pop(PUBLIC_TOKENS)
        if (tally := self.context.tally) is None:
            return
        tokens = Tokens(completion=meta.get("completion_tokens") or 0)
        # SGLang's own API reports a prompt with each of its samples, and the others with the first alone.
        route, samples = self.context.route, getattr(self.obj, "parallel_sample_num", 1)
        if route is None or route.raw or index % samples == 0:
            cached = meta.get("cached_tokens") or 0
            tokens = Tokens(meta.get("prompt_tokens") or 0, cached, min(public, cached), tokens.completion)
        tally.count((self._number, index), tokens)
        tally.unfinished -= meta.get("finish_reason") is not None

    def explain(self, error: Exception) -> Exception:
        """Return the error to raise, with the client's own ids in its message.

        SGLang's routes hide, reword or drop errors. So a refusal also goes on the request context, from
        where the middleware sends it.
        """
        route = self.context.route
        if self.context.tenant is None:
            return error
        if isinstance(error, HTTPException) and route is not None:
            error = _aborted(self.handles.restore(str(error.detail)), error.status_code)
        elif type(error) is ValueError:
            error.args = (self.handles.restore(str(error)),)
            if route is not None and route.dialect == "ollama":
                error = Refusal("bad_request", str(error))
        if isinstance(error, Refusal):
            self.tenancy.end(self.context, error)
            if route is None:
                self.tenancy.usage.refused(error, self.context.tenant, ENGINE_ROUTE, None)
        self.note_error(error)
        return error

    def _key_ids(self, tokenized: TokenizedInput, client_salt: str | None) -> None:
        handles = self.handles
        if tokenized.session_id is not None:
            tokenized.session_id = handles.session(tokenized.session_id)
        if (session := tokenized.session_params) is not None:
            session.id = None if session.id is None else handles.session(session.id)
            session.rid = None if session.rid is None else handles.request(session.rid)
        if tokenized.extra_key:
            # SGLang appends the LoRA adapter's id to this, so free text could pose as an adapter.
            tokenized.extra_key = hashlib.sha256(utf8(tokenized.extra_key)).hexdigest()
        if tokenized.routing_key:
            tokenized.routing_key = handles.routing_key(tokenized.routing_key)
        if tokenized.bootstrap_room is not None:
            tokenized.bootstrap_room = handles.room(tokenized.bootstrap_room, client_salt)
        elif self._manager.disaggregation_mode.value != "null":
            # SGLang refuses this too, but not for a session's turn, which would wait for ever.
            raise Refusal("field_refused", "a request to a prefill or decode server needs a bootstrap_room")


async def open_context(manager: TokenizerManager, who: Principal | RequestContext | None) -> RequestContext:
    """Raise Refusal unless the caller came through the middleware, or is inside `as_tenant`."""
    if isinstance(who, RequestContext):
        return who
    await manager.kvguard_reloader.catch_up()
    try:
        if who is None:
            raise Refusal("no_key", "this request has no tenant: send it inside kvguard.as_tenant(...)")
        return manager.kvguard_tenancy.open(who)
    except Refusal as refusal:
        manager.kvguard_tenancy.usage.refused(refusal, refusal.tenant, ENGINE_ROUTE, None)
        manager.kvguard_tenancy.usage.log_unserved(refusal.tenant, ENGINE_ROUTE, refusal.status_code)
        raise


def current_call() -> GenerateCall:
    if (call := _CALL.get()) is None:
        raise Refusal("route_closed", "this request did not pass kvguard's checks")
    return call


def generate_request(
    original: Hook, manager: TokenizerManager, obj: RequestInput, request: object = None
) -> AsyncGenerator[object, None]:
    # This is not a generator itself, so the tenant is read while the caller's `as_tenant` still holds.
    return _generate(original, manager, obj, request, ACTING_FOR.get())


async def _generate(
    original: Hook,
    manager: TokenizerManager,
    obj: RequestInput,
    request: object,
    who: Principal | RequestContext | None,
) -> AsyncGenerator[object, None]:
    context = await open_context(manager, who)
    call = GenerateCall(manager, context, obj)
    outputs = original(manager, obj, request)
    streams = getattr(obj, "stream", False)
    # SGLang's Ollama streams drop the text of the last output, which under load holds several steps'
    # tokens. So they get that output twice, the first time as an unfinished one.
    drops_last_text = context.route is not None and context.route.dialect == "ollama"
    try:
        call.check()
        # All tokenizing comes before the first output.
        _CALL.set(call)
        try:
            output = await anext(outputs, None)
        except _MISREADINGS as error:
            raise _misread(error, context) from None
        finally:
            _CALL.set(None)
        while output is not None:
            if context.refusal is not None:
                call.raise_if_ended()
            if isinstance(output, list):
                for index, item in enumerate(output):
                    call.deliver(item, index)
            else:
                call.deliver(output, output.get("index", 0))
            if not streams:
                # Callers take this one output and drop the generator, so `finally` would come too late.
                call.finish()
            elif drops_last_text and output["meta_info"].get("finish_reason") is not None:
                yield output | {"meta_info": output["meta_info"] | {"finish_reason": None}}
            yield output
            output = await anext(outputs, None)
    except Exception as error:
        raise call.explain(error)  # noqa: B904
    finally:
        call.finish()
        await outputs.aclose()


def init_req_state(original: Hook, manager: object, obj: RequestInput, *args: Any, **kwargs: Any) -> Any:
    if obj is (call := current_call()).obj:
        call.enter()
    return original(manager, obj, *args, **kwargs)


def regenerate_rid(original: Hook, obj: RequestInput) -> object:
    """With n > 1 each sample gets a new id, which its client sees and may abort."""
    call = current_call()
    call.raise_if_ended()
    rid = original(obj)
    if call.context.tenant is not None:
        obj.rid = call.add_sample(rid)
    return obj.rid


def create_tokenized_object(
    original: Hook, manager: object, obj: RequestInput, *args: Any, **kwargs: Any
) -> TokenizedInput:
    tokenized: TokenizedInput = original(manager, obj, *args, **kwargs)
    current_call().stamp(obj, tokenized)
    return tokenized


async def take_turns(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """SGLang tokenizes and sends a whole batch without once letting the event loop run."""
    await current_call().take_turns()
    return await original(*args, **kwargs)


def _require_prompt(tokenized: TokenizedInput) -> None:
    """Checked after tokenizing, since some tokenizers give even an empty text a first token.

    In a session the history may be the whole prompt, so there the scheduler decides.
    """
    session = getattr(tokenized, "session_params", None)
    if not tokenized.input_ids and (session is None or session.id is None):
        raise Refusal("field_refused", "the prompt is empty: text or input_ids must hold at least one token")


def _misread(error: Exception, context: RequestContext) -> Exception:
    if context.route is None or context.tenant is None:
        return error
    logger.error("kvguard: a request was ended by %s", type_and_place(error))
    return Refusal("bad_request", f"the server could not read this request ({type(error).__name__})")


def _aborted(message: str, status: int) -> Refusal:
    return Refusal("violation" if VIOLATION in message else "aborted", message, status)


_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
HOOKS: dict[str, Hook] = {
    "sglang.srt.entrypoints.api_contract.generate_contract_error": name_the_field,
    f"{_MANAGER}._tokenize_one_request": take_turns,
    f"{_MANAGER}._send_one_request": take_turns,
}
