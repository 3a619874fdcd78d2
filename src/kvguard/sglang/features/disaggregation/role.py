"""What a prefill or a decode scheduler keeps: its copies, its queues, and the peers that it may meet."""

import os
from http import HTTPStatus
from typing import Any

from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import StateType

from kvguard.errors import UnguardedError
from kvguard.pages.copies import Check, Copy, Rows
from kvguard.policy.namespace import SYSTEM
from kvguard.sglang import versions
from kvguard.sglang.features.disaggregation.bootstrap import VARIABLE, PrefillServers, Rooms
from kvguard.sglang.features.disaggregation.cast import Cast
from kvguard.sglang.features.disaggregation.holds import Holds
from kvguard.sglang.features.disaggregation.offers import Offers
from kvguard.sglang.features.disaggregation.transfers import Manifests, Transfer
from kvguard.sglang.flags.features import settings_of
from kvguard.sglang.protocols import Req
from kvguard.sglang.runtime import Feature, Runtime

_CHECKED_STATES = {StateType.DSA, StateType.SWA, StateType.MAMBA}
"""What SGLang sends after a request's last KV page, and a manifest covers."""


class Role(Feature):
    def __init__(self, runtime: Runtime, scheduler: Any, cast: Cast | None) -> None:
        guard = runtime.guard
        rows = Rows(guard) if guard else None
        peer = Manifests(scheduler, guard, runtime.policy.keyring, cast) if guard else None
        self.send: Copy[Transfer] = runtime.add_copy("disaggregation", rows, peer)
        self.receive: Copy[Transfer] = runtime.add_copy("disaggregation", peer, rows)
        self.fake: Copy[Transfer] = runtime.add_copy("disaggregation", None, rows)
        """For warm-ups and health checks, whose transfer SGLang only pretends, and which have no manifest."""
        self.retract: Copy[Transfer] = runtime.add_copy("disaggregation", rows, None)
        """Saves a retracted request's KV in a host tensor. `receive.take` later tags its new pages."""
        self.holds = Holds()
        self.offers = Offers(runtime.forward_stream)
        runtime.has_queues = True
        self._scheduler = scheduler
        self._decodes = scheduler.disaggregation_mode.value == "decode"
        self._servers = PrefillServers(os.environ.get(VARIABLE, ""))
        self._rooms = Rooms(self._rooms_in_use)
        self._cache = runtime.cache
        self._entrance = (
            scheduler.disagg_decode_prealloc_queue
            if self._decodes
            else scheduler.disagg_prefill_bootstrap_queue
        )
        manager = self._entrance.kv_manager
        if guard is not None and set(manager.kv_args.state_types) - _CHECKED_STATES:
            raise UnguardedError(
                "kvguard cannot check the state that this model transfers beside its KV pages. "
                "With `check_pages = false` under [guard] it still keeps namespaces apart"
            )
        overlaps = not settings_of(scheduler.server_args)("disable_overlap_schedule")
        self.can_resume = not (overlaps and StateType.MAMBA in manager.kv_args.state_types)
        """Under overlap a retraction drops a token that the Mamba state has already taken in."""
        manager.kv_status_msg_carries_reason = True
        if self._decodes:
            manager.kvguard_role = self
            scheduler.disagg_decode_transfer_queue.deferred_kv_release_timeout = float("inf")
            versions.publish_when_allocated(self._entrance)

    def queued(self) -> list[Req]:
        scheduler = self._scheduler
        if not self._decodes:
            return [*self._entrance.queue, *versions.sending(scheduler)]
        queues = (self._entrance.queue, scheduler.disagg_decode_transfer_queue.queue)
        receiving = [decode_req.req for queue in queues for decode_req in versions.entries(queue)]
        return [*receiving, *self._entrance.retracted_queue]

    def held(self) -> list[Req]:
        """A prefill server may still write to the pages of these aborted requests."""
        return self.holds.reqs()

    def arrival(self, decode_req: Any) -> Check[Transfer]:
        """Return the check of a transfer that all ranks have received. The first call launches it."""
        req, kept = decode_req.req, vars(decode_req.kv_receiver)
        if "kvguard_arrival" not in kept:
            copy = self.fake if utils._is_fake_transfer(req) else self.receive
            kept["kvguard_arrival"] = copy.confirm(Transfer(req))
        check: Check[Transfer] = kept["kvguard_arrival"]
        return check

    def screen(self, req: Req) -> None:
        """Abort a new request that may not be served, before SGLang connects to anything for it."""
        if req.kvguard.namespace is self._cache.pins.public.namespace:  # a public prefix is sent nowhere
            req.bootstrap_host, req.bootstrap_room = utils.FAKE_BOOTSTRAP_HOST, 0
        elif not utils.is_aborted(req) and (objection := self._objection(req)):
            utils.prepare_abort(req, objection, HTTPStatus.BAD_REQUEST)

    def _objection(self, req: Req) -> str | None:
        if req.kvguard.namespace.share == SYSTEM and req.bootstrap_host == utils.FAKE_BOOTSTRAP_HOST:
            # Only warm-ups and health checks may use the fake host. A tenant would decode from pages that
            # nobody has written.
            return None
        # A prefill server ignores the port that it is given.
        port = req.bootstrap_port if self._decodes else self._entrance.bootstrap_port
        if req.bootstrap_host == utils.FAKE_BOOTSTRAP_HOST or not self._servers.has(req.bootstrap_host, port):
            return "bootstrap_host and bootstrap_port must name one of this deployment's prefill servers."
        most = self._scheduler.disagg_metadata_buffers.output_top_logprobs_val.shape[1]
        if req.return_logprob and (req.logprob.top_logprobs_num or 0) > most:  # more would stop SGLang
            return f"At most {most} top logprobs can be passed from prefill to decode."
        if not self._rooms.take(req.bootstrap_room):
            return "This bootstrap_room has been used. Each request, and each sample, needs a new one."
        return None

    def _rooms_in_use(self) -> list[int]:
        scheduler = self._scheduler
        reqs = [*self.queued(), *self.holds.reqs(), *scheduler.waiting_queue, scheduler.chunked_req]
        return [req.bootstrap_room for req in (*reqs, *scheduler.collect_inflight_reqs()) if req is not None]
