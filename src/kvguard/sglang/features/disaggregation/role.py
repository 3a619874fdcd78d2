"""What a prefill or a decode scheduler keeps beside its cache, as that cache's `role` attribute."""

import os
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.disaggregation import utils

from kvguard.errors import UnguardedError
from kvguard.pages.ranks import Ranks
from kvguard.policy.namespace import SYSTEM
from kvguard.sglang import versions
from kvguard.sglang.features.disaggregation.bootstrap import VARIABLE, PrefillServers, Rooms
from kvguard.sglang.features.disaggregation.holds import Holds


class Role:
    def __init__(self, scheduler: Any) -> None:
        cache = scheduler.tree_cache
        self.holds = Holds()
        self.ranks = Ranks(scheduler.attn_tp_cpu_group)
        self._scheduler = scheduler
        self._decodes = scheduler.disaggregation_mode.value == "decode"
        self._servers = PrefillServers(os.environ.get(VARIABLE, ""))
        self._rooms = Rooms(self._rooms_in_use)
        if cache.pins.declared:
            raise UnguardedError("public_prefixes cannot be used with --disaggregation-mode")
        self._entrance = (
            scheduler.disagg_decode_prealloc_queue
            if self._decodes
            else scheduler.disagg_prefill_bootstrap_queue
        )
        manager = self._entrance.kv_manager
        if cache.pages is not None and manager.kv_args.state_types:
            raise UnguardedError(
                "kvguard cannot check the state that this model transfers beside its KV pages. "
                "With `check_pages = false` under [guard] it still keeps namespaces apart"
            )
        manager.kv_status_msg_carries_reason = True
        if self._decodes:
            manager.kvguard_holds = self.holds
            scheduler.disagg_decode_transfer_queue.deferred_kv_release_timeout = float("inf")
            versions.publish_when_allocated(self._entrance)

    def queued(self) -> list[Any]:
        """Return the requests in the queues that only this kind of server has."""
        scheduler = self._scheduler
        if not self._decodes:
            return [*self._entrance.queue, *versions.sending(scheduler)]
        queues = (self._entrance.queue, scheduler.disagg_decode_transfer_queue.queue)
        receiving = [decode_req.req for queue in queues for decode_req in versions.entries(queue)]
        return [*receiving, *self._entrance.retracted_queue]

    def screen(self, req: Any) -> None:
        """Mark a new request as aborted, before SGLang connects to anything for it, unless it may go on."""
        if not utils.is_aborted(req) and (objection := self._objection(req)):
            utils.prepare_abort(req, objection, HTTPStatus.BAD_REQUEST)

    def _objection(self, req: Any) -> str | None:
        if req.kvguard.namespace.share == SYSTEM and req.bootstrap_host == utils.FAKE_BOOTSTRAP_HOST:
            return None  # a warm-up or a health check; a tenant would decode from pages that nobody wrote
        # A prefill server ignores the port that it is given.
        port = req.bootstrap_port if self._decodes else self._entrance.bootstrap_port
        if req.bootstrap_host == utils.FAKE_BOOTSTRAP_HOST or not self._servers.has(req.bootstrap_host, port):
            return "bootstrap_host and bootstrap_port must name one of this deployment's prefill servers."
        most = self._scheduler.disagg_metadata_buffers.output_top_logprobs_val.shape[1]
        if req.return_logprob and (req.logprob.top_logprobs_num or 0) > most:  # SGLang would stop
            return f"At most {most} top logprobs can be passed from prefill to decode."
        if not self._rooms.take(req.bootstrap_room):
            return "This bootstrap_room has been used. Each request, and each sample, needs a new one."
        return None

    def _rooms_in_use(self) -> list[int]:
        scheduler = self._scheduler
        reqs = [*self.queued(), *self.holds.reqs(), *scheduler.waiting_queue, scheduler.chunked_req]
        return [req.bootstrap_room for req in (*reqs, *scheduler.collect_inflight_reqs()) if req is not None]

    def gate(self, req: Any, allocated: torch.Tensor | None = None) -> None:
        """Launch the gate over a whole row, between forwards. `allocated` are its slots, if all are new."""
        pages = self._scheduler.tree_cache.pages
        if pages is None:
            return
        length, tags = req.kv.kv_allocated_len, pages.ledger.tags
        rows, lengths = tags.new_full((1,), req.kv.req_pool_idx), tags.new_full((1,), length)
        slots, write = (tags.new_zeros(1), (length, 0)) if allocated is None else (allocated, (0, length))
        pages.check([req], rows, lengths, slots, [write], self._scheduler.forward_ct)

    def row_is_sound(self, req: Any) -> bool:
        """Check a row that is about to be copied from, and settle all that is pending. Ranks agree."""
        if (pages := self._scheduler.tree_cache.pages) is not None:
            self.gate(req)
            pages.settle()
        return req.kvguard.incident is None
