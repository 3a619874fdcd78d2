"""Taking a request in. Whatever is wrong with it ends that request, and never the scheduler."""

import logging
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_batch import FINISH_ABORT

from kvguard.errors import TicketError, type_and_place
from kvguard.sglang.hooks import Hook
from kvguard.sglang.namespaces import open_ticket
from kvguard.sglang.protocols import Req, Scheduler
from kvguard.sglang.runtime import runtime_of

logger = logging.getLogger(__name__)

# These errors are the machine's fault and not the request's, so they stop the server. They may occur on one
# rank alone, which must not go on while it is out of step with the others.
_FATAL = (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)


def handle_request(original: Hook, scheduler: Scheduler, recv_req: Any, **kwargs: Any) -> None:
    """The ticket is checked before a session's history, a grammar or media are touched."""
    try:
        namespace = open_ticket(runtime_of(scheduler).policy.keyring, recv_req)
    except TicketError as error:
        _refuse(scheduler, recv_req, str(error), HTTPStatus.FORBIDDEN)
        return
    if hasattr(recv_req, "cache_salt"):
        recv_req.cache_salt = namespace.salt
    try:
        original(scheduler, recv_req, **kwargs)
    except _FATAL:
        raise
    except Exception as error:
        logger.error("kvguard: a request was ended by %s", type_and_place(error))
        message = f"The server could not take this request in ({type(error).__name__})."
        _refuse(scheduler, recv_req, message, HTTPStatus.BAD_REQUEST)
        scheduler.abort_request(AbortReq(rid=recv_req.rid))  # it may already be in a queue


def disarm(scheduler: Scheduler, req: Req) -> None:
    """Turn a new request that must not enter a batch into one dummy token that ends with an error.

    SGLang reads a request's output at its last token, so an empty prompt would get its neighbour's output.
    """
    if not len(req.origin_input_ids):
        req.set_finish_with_abort("The prompt is empty.")
    elif not scheduler.is_generation and req.to_finish is None:
        # SGLang queues an embedding that can never fit the pool, and all behind it wait for ever.
        if len(req.origin_input_ids) > scheduler.max_req_input_len:
            req.set_finish_with_abort(f"The prompt is longer than {scheduler.max_req_input_len} tokens.")
        scheduler.init_req_max_new_tokens(req)


def _refuse(scheduler: Scheduler, recv_req: Any, message: str, status: HTTPStatus) -> None:
    refusal = AbortReq(rid=recv_req.rid, finished_reason=FINISH_ABORT(message, status).to_json())
    scheduler.ipc_channels.send_to_tokenizer.send_output(refusal, recv_req)
