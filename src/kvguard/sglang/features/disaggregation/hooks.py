"""Where kvguard attaches to a prefill and a decode scheduler."""

import functools
from contextvars import ContextVar
from typing import Any

import torch
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.runtime_context import get_context, get_disagg
from torch.utils._pytree import tree_map_only

from kvguard.sglang import steps, versions
from kvguard.sglang.features.disaggregation import cast
from kvguard.sglang.features.disaggregation.role import Role
from kvguard.sglang.features.disaggregation.transfers import Transfer, manifest_field
from kvguard.sglang.flags.cast import wanted
from kvguard.sglang.flags.features import settings_of
from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts
from kvguard.sglang.protocols import HasAllocator
from kvguard.sglang.request_state import FinishReason, RequestState
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scopes import passing
from kvguard.sglang.withholding import violation

_FIRST_TOKEN_FIELDS = (
    *("output_token_logprobs_val", "output_token_logprobs_idx"),
    *("output_top_logprobs_val", "output_top_logprobs_idx"),
    *("output_token_sampling_mask_len", "output_token_sampling_mask_idx", "output_token_sampling_logprobs"),
)

_CAST: ContextVar[cast.Cast | None] = ContextVar("cast", default=None)
"""SGLang builds its transfer manager from addresses alone, with no way back to the scheduler."""


def _role(holder: HasAllocator) -> Role:
    return runtime_of(holder).feature(Role)


def _init_disaggregation(original: Hook, scheduler: Any) -> None:
    setting = settings_of(scheduler.server_args)
    caster = cast.Cast.of(scheduler, name, setting) if (name := wanted(setting)) else None
    with passing(_CAST, caster):
        original(scheduler)
    if scheduler.disaggregation_mode.value != "null":
        runtime = runtime_of(scheduler)
        runtime.add_feature(Role(runtime, scheduler, caster))


def _init_manager(original: Hook, manager: Any, kv_args: Any, *args: Any, **kwargs: Any) -> None:
    if (caster := _CAST.get()) is not None:
        caster.attach(manager, kv_args)
    original(manager, kv_args, *args, **kwargs)


def _add(original: Hook, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    if not req.retracted_stain:
        _role(queue.scheduler).screen(req)
    original(queue, req, *args, **kwargs)
    if req.disagg_kv_sender is not None:
        req.disagg_kv_sender.kvguard = req.kvguard


def _send(original: Hook, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    """Every chunk's source is checked. The manifest, which covers all, goes with the last.

    Nothing waits for the verdict here: the gate points each bad slot at page 0 before SGLang reads the row.
    """
    copy, last = _role(scheduler).send, versions.is_last_send(req, *args, **kwargs)
    if req.kvguard.incident is None:
        check = copy.check_source(Transfer(req))
        if last and not utils._is_fake_transfer(req):
            row = req.metadata_buffer_index
            copy.take(Transfer(req, row, check), manifest_field(scheduler.disagg_metadata_buffers, row))
        if not (last or versions.IS_1_0):
            kwargs["end_idx"] = _settled_end(scheduler.tree_cache, req, kwargs.get("end_idx"))
        original(scheduler, req, *args, **kwargs)
    elif last:  # if this is not the last chunk, the request is ended with its next result
        req.disagg_kv_sender.abort()


def _settled_end(cache: Any, req: Any, end: int | None) -> int | None:
    """Hold back the pages that the request's next checkpoint may free as duplicates, as SGLang 1.0 does.

    The transfer's thread might read them only afterwards, when they are zeroed or another tenant's.
    """
    if req.skip_radix_cache_insert or not cache.supports_prefix_sharing():
        return end
    return int(min(req.extend_end if end is None else end, req.kv.cache_protected_len))


def _set_buf(original: Hook, buffers: Any, req: Any, *args: Any) -> None:
    """Zero a reused row of the metadata buffers before SGLang fills it.

    The prefill server writes only what its request asks for, and the decode server reads what its own request
    asks for. If that is more, it would read an earlier request's values.
    """
    for name in _FIRST_TOKEN_FIELDS:
        if (buffer := getattr(buffers, name)) is not None:
            buffer[req.metadata_buffer_index] = 0
    original(buffers, req, *args)


def _abort_sender(original: Hook, sender: Any) -> None:
    """Tell the decode server why the request ended.

    It answers the client, and would otherwise wait for minutes.
    """
    manager, room, reason = sender.kv_mgr, sender.bootstrap_room, _reason_of(sender)
    if manager.request_status.get(room) not in (KVPoll.Success, KVPoll.Failed):
        message = reason.message if reason else "The prefill server ended the request."
        manager.conclude_failure(bootstrap_room=room, failure_reason=message)
    original(sender)


def _apply_prefill_status(original: Hook, manager: Any, *, bootstrap_room: int, **kwargs: Any) -> None:
    """Keep the first reason for a failure. Later ones are only its consequences."""
    if manager.request_status.get(bootstrap_room) != KVPoll.Failed:
        original(manager, bootstrap_room=bootstrap_room, **kwargs)


def _pre_alloc(original: Hook, queue: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    slots = original(queue, req, *args, **kwargs)
    runtime = runtime_of(queue.scheduler)
    if runtime.guard is not None:
        steps.admit(runtime.guard, runtime.cache, [req])
    runtime.feature(Role).receive.take(Transfer(req), slots)
    return slots


def _send_kv_metadata(original: Hook, queue: Any, decode_req: Any, *args: Any, **kwargs: Any) -> None:
    """Put the offer of a request's pages in the hands of `Offers`."""
    offers, receiver = _role(queue.scheduler).offers, decode_req.kv_receiver
    send = receiver.send_metadata
    if not utils._is_fake_transfer(decode_req.req):

        def offer(*args: Any, **kwargs: Any) -> None:
            del receiver.send_metadata
            offers.add(receiver, functools.partial(send, *args, **kwargs))

        receiver.send_metadata = offer
    original(queue, decode_req, *args, **kwargs)


def _send_abort_notification(original: Hook, receiver: Any, *args: Any, **kwargs: Any) -> None:
    receiver.kv_mgr.kvguard_role.offers.send_now(receiver)
    original(receiver, *args, **kwargs)


def _resolve_deferred_releases(original: Hook, queue: Any) -> None:
    """SGLang calls this in every pass. It does not poll the transfers while a request is retracted."""
    _role(queue.scheduler).offers.send_ready()
    original(queue)


def _poll_transfers(original: Hook, queue: Any) -> list[int]:
    """A transfer counts as arrived only once its check can be read without waiting for the newest forward."""
    role = _role(queue.scheduler)
    return [
        KVPoll.Transferring if poll == KVPoll.Success and not role.arrival(decode_req).is_due() else poll
        for decode_req, poll in zip(versions.entries(queue.queue), original(queue), strict=True)
    ]


def _commit_transfer(original: Hook, queue: Any, decode_req: Any) -> None:
    req = decode_req.req
    if _role(queue.scheduler).arrival(decode_req).finish(Transfer(req, decode_req.metadata_buffer_index)):
        original(queue, decode_req)
        return
    # Nothing of the transfer is taken, not even its token. The caller reports and releases the request.
    reason = violation(req.kvguard)
    utils.prepare_abort(req, reason.message, reason.status_code)
    decode_req.kv_receiver.clear()
    decode_req.kv_receiver = None


def _defer_release(original: Hook, queue: Any, decode_req: Any) -> None:
    runtime = runtime_of(queue.scheduler)
    runtime.feature(Role).holds.add(decode_req)
    if runtime.guard is not None:  # it has ended, and healing must not wait for a hold that may never end
        runtime.guard.claims.failing.discard(decode_req.req.kvguard)
    original(queue, decode_req)


def _do_release(original: Hook, queue: Any, decode_req: Any, *args: Any) -> None:
    _role(queue.scheduler).holds.remove(decode_req.req.bootstrap_room)
    original(queue, decode_req, *args)


def _is_abort_release_safe(original: Hook, manager: Any, room: int, *args: Any) -> bool:
    return bool(original(manager, room, *args) or manager.kvguard_role.holds.sender_is_gone(room))


def _resolve_retraction_backup(original: Hook, **kwargs: Any) -> Any:
    """Keep a retracted request's KV in a plain tensor. SGLang would choose a host pool, which has no tags."""
    if get_disagg().disaggregation_decode_retraction_backup is None:
        get_context().override("kvguard", disaggregation_decode_retraction_backup="cpu_tensor")
    return original(**kwargs)


def _backup_kv_cache(original: Hook, req: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
    """Check a retracted request's row before its KV is saved.

    A request that fails the check is ended when it is queued again. SGLang saves no draft model's KV, so
    the draft would go on from whatever its new pages hold.
    """
    if not _role(cache).can_resume:
        return False  # SGLang ends the request
    _role(cache).retract.check_source(Transfer(req)).finish(Transfer(req))
    drafts = layouts.draft_pools(cache.token_to_kv_pool_allocator)
    req.kvguard_drafts = [(pool, pool.get_cpu_copy(_saved_slots(req, cache))) for pool in drafts]
    saved = original(req, cache, *args, **kwargs)
    if not cache.req_to_token_pool.req_to_token.is_cuda:
        # There the "copy" of a Mamba state is a view of its slot, which is about to be another request's.
        req.kv.retraction_backup = tree_map_only(torch.Tensor, torch.clone, req.kv.retraction_backup)
    return saved


def _restore_kv_cache(original: Hook, req: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
    original(req, cache, *args, **kwargs)
    for pool, saved in vars(req).pop("kvguard_drafts"):
        pool.load_cpu_copy(saved, _saved_slots(req, cache))


def _saved_slots(req: Any, cache: Any) -> Any:
    return cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : req.seqlen - 1]


def _reason_of(req_or_sender: Any) -> FinishReason | None:
    """Return why kvguard ended a request, if it did. SGLang's transfer queues drop or replace that reason."""
    state: RequestState | None = getattr(req_or_sender, "kvguard", None)
    if state is None:
        return None
    return violation(state) if state.incident else state.abort_reason


def _prepare_abort(original: Hook, req: Any, *args: Any, **kwargs: Any) -> None:
    original(req, *args, **kwargs)
    req.finished_reason = _reason_of(req) or req.finished_reason


def _send_abort_output(original: Hook, scheduler: Any, abort_req: Any, req: Any) -> None:
    if reason := _reason_of(req):
        abort_req.finished_reason = reason.to_json()
    original(scheduler, abort_req, req)


_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_PD = "sglang.srt.disaggregation"
HOOKS: dict[str, Hook] = {
    f"{_SCHEDULER}.init_disaggregation": _init_disaggregation,
    f"{_SCHEDULER}.{versions.SEND_KV}": _send,
    f"{_SCHEDULER}.send_abort_output": _send_abort_output,
    f"{_PD}.prefill.PrefillBootstrapQueue.add": _add,
    f"{_PD}.decode.DecodePreallocQueue.add": _add,
    f"{_PD}.decode.DecodePreallocQueue._pre_alloc": _pre_alloc,
    f"{_PD}.decode.DecodePreallocQueue._send_kv_metadata": _send_kv_metadata,
    f"{_PD}.decode.DecodeTransferQueue._poll_with_metadata_gate": _poll_transfers,
    f"{_PD}.decode.DecodeTransferQueue._commit_transfer_to_req": _commit_transfer,
    f"{_PD}.decode.DecodeTransferQueue._defer_release": _defer_release,
    f"{_PD}.decode.DecodeTransferQueue._do_release": _do_release,
    f"{_PD}.decode.DecodeTransferQueue.resolve_deferred_releases": _resolve_deferred_releases,
    f"{_PD}.common.conn.CommonKVSender.abort": _abort_sender,
    f"{_PD}.common.conn.CommonKVReceiver._send_abort_notification": _send_abort_notification,
    f"{_PD}.common.conn.CommonKVManager.__init__": _init_manager,
    f"{_PD}.common.conn.CommonKVManager.is_abort_release_safe": _is_abort_release_safe,
    f"{_PD}.common.conn.CommonKVManager.apply_prefill_status": _apply_prefill_status,
    f"{_PD}.utils.MetadataBuffers.set_buf": _set_buf,
    f"{_PD}.utils.prepare_abort": _prepare_abort,
    "sglang.srt.mem_cache.common.backup_kv_cache": _backup_kv_cache,
    "sglang.srt.mem_cache.common.restore_kv_cache": _restore_kv_cache,
    "sglang.srt.mem_cache.kv_cache_builder.resolve_decode_retraction_backup": _resolve_retraction_backup,
}
