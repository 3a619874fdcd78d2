"""The scheduler's side of `kvguard.testing.faults`. It works on stock SGLang too."""

import functools
import os
import threading
from types import SimpleNamespace
from typing import Any

import torch
import zmq
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.runtime_context import get_parallel

from kvguard.serving.fairness.fair_queue import keeping_order
from kvguard.sglang.hooks import Hook, attach
from kvguard.sglang.scheduler import fairness
from kvguard.sglang.versions import IS_1_0
from kvguard.testing import buffers, host_faults, hybrid_faults, tier_faults
from kvguard.testing.census import census
from kvguard.testing.faults import Fault
from kvguard.testing.transfer_injector import TransferInjector


def register() -> None:
    attach({"sglang.srt.managers.scheduler.Scheduler.run_event_loop": _run_event_loop})
    if not IS_1_0:
        attach({"sglang.srt.managers.data_parallel_controller.DataParallelController.event_loop": _rest})


def _rest(original: Hook, controller: Any) -> None:
    """SGLang 0.5's controller asks its socket without pause, which takes a whole core from the tests."""
    controller.soft_watchdog = SimpleNamespace(feed=lambda: controller.recv_from_tokenizer.poll(100))
    original(controller)


def _run_event_loop(original: Hook, scheduler: Any) -> None:
    injector = _Injector(scheduler)
    # These are set on the instance, so they run outside kvguard's hooks, which are on the class.
    scheduler.run_batch = functools.partial(injector.run_batch, scheduler.run_batch)
    scheduler.process_input_requests = functools.partial(injector.receive, scheduler.process_input_requests)
    scheduler.maybe_sleep_on_idle = functools.partial(injector.sleep, scheduler.maybe_sleep_on_idle)
    cache = scheduler.tree_cache
    cache.init_load_back = functools.partial(injector.load_back, cache.init_load_back)
    if scheduler.enable_hierarchical_cache and isinstance(core := cache.tree_core, UnifiedTreeCore):
        core.build_backup_spec = functools.partial(injector.back_up, core.build_backup_spec)
    original(scheduler)


class _Injector:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._table = scheduler.req_to_token_pool.req_to_token
        self._page_size: int = self._allocator.page_size
        self._fault: Fault | None = None
        self._eviction: Fault | None = None
        self._struck: tuple[Any, int] | None = None
        self._other_slots: torch.Tensor | None = None
        self._other_row = 0
        self._drops_ticket = False
        self._converts = False
        self._awaited = 0
        self._held: list[Any] = []
        self._owes_census = False
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        self._transfers = TransferInjector(scheduler)
        parallel = get_parallel()
        place = f"{parallel.dp_rank or 0}-{parallel.pp_rank * parallel.attn_tp_size + parallel.attn_tp_rank}"
        self._socket.bind(f"ipc://{os.environ['KVGUARD_INJECTOR_FOLDER']}/injector-{place}")
        if scheduler.idle_sleeper is not None:
            scheduler.idle_sleeper.poller.register(self._socket, zmq.POLLIN)
            # Or each message would wait for the other replicas' second, or for the first stage's.
            if parallel.attn_dp_enabled or parallel.pp_size > 1:
                scheduler.idle_sleeper.maybe_sleep = functools.partial(scheduler.idle_sleeper.poller.poll, 20)

    def receive(self, original: Hook, messages: list[Any]) -> None:
        if self._awaited:
            self._held += [message for message in messages if hasattr(message, "sampling_params")]
            messages = [message for message in messages if not hasattr(message, "sampling_params")]
            if len(self._held) >= self._awaited:
                messages += sorted(self._held, key=lambda request: -len(request.input_ids))
                self._held, self._awaited = [], 0
        for message in messages:
            if self._drops_ticket and hasattr(message, "sampling_params"):
                message.sampling_params.custom_params, self._drops_ticket = None, False
            eviction = self._eviction
            if eviction is not None and list(getattr(message, "input_ids", ())) == eviction.victim:
                self._eviction = None
                tier_faults.evict(eviction, self._scheduler.tree_cache)
        original(messages)
        if not self._owes_census and self._socket.poll(0):
            self._answer(self._socket.recv_json())

    def sleep(self, original: Hook) -> None:
        """SGLang gets here only when it is idle, and has passed its own check of the pool."""
        if self._owes_census:
            self._owes_census = False
            cache = self._scheduler.tree_cache
            host = host_faults.host_census(cache) if self._scheduler.enable_hierarchical_cache else {}
            drafts = self._scheduler.draft_worker
            pools = [runner.token_to_kv_pool for runner in drafts._draft_model_runners()] if drafts else []
            self._socket.send_json(
                census(cache, draft_pools=pools, pads=get_parallel().attn_dp_enabled) | host
            )
        original()

    def _answer(self, message: Any) -> None:
        reply: Any = None
        match message["command"]:
            case "arm" if message["fault"]["kind"] in tier_faults.AT_ARRIVAL:
                self._eviction = Fault(**message["fault"])
            case "arm":
                self._fault, self._struck, self._other_slots = Fault(**message["fault"]), None, None
            case "drop_ticket":
                self._drops_ticket = True
            case "convert":
                self._converts = message["on"]
            case "delay":
                receiver = self._scheduler.request_receiver  # a frozen dataclass
                limit = functools.partial(object.__setattr__, receiver, "max_recv_per_poll")
                threading.Timer(message["seconds"], limit, [receiver.max_recv_per_poll]).start()
                limit(0)
            case "delay_copies":
                tier_faults.delay_copies(self._scheduler.tree_cache, message["seconds"])
            case "gather":
                self._awaited = message["count"]
            case "fired" if self._struck is not None:
                reply = {"page": self._struck[1], "retractions": self._struck[0].retraction_count}
            case "seen":
                reply = self._other_slots is not None
            case "transfer":
                reply = self._transfers.answer(message["action"], message.get("value", 0))
            case "pool":
                self._owes_census = True
                return
        self._socket.send_json(reply)

    def run_batch(self, original: Hook, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._converts and batch.forward_mode.is_decode() and batch.is_extend_in_batch:
            batch.convert_decode_to_extend()
        fault = self._fault
        index = None if fault is None else self._find_victim(fault, batch)
        if fault is None or index is None or fault.kind in host_faults.KINDS + tier_faults.KINDS:
            return original(batch, *args, **kwargs)
        self._fault = None
        if not fault.after_launch:
            self._strike(fault, batch, index)
        result = original(batch, *args, **kwargs)
        if fault.after_launch:
            self._strike(fault, batch, index)
        if fault.retract:
            _once(self._allocator, "check_decode_capacity", lambda *_, **__: False)
            _retract_first(batch.reqs[index])
        return result

    def load_back(self, original: Hook, params: Any) -> Any:
        fault, cache = self._fault, self._scheduler.tree_cache
        if (
            fault is not None
            and fault.kind in host_faults.KINDS + tier_faults.AT_LOAD
            and params.req.origin_input_ids[: len(fault.victim)].tolist() == fault.victim
        ):
            if fault.kind in tier_faults.AT_LOAD:
                page = tier_faults.strike_load(fault, cache, params.best_match_node)
            else:
                page = host_faults.strike(fault.kind, cache, params.best_match_node, self._other_slots)
            self._fault, self._struck = None, (params.req, page)
        return original(params)

    def back_up(self, original: Hook, node_id: int) -> Any:
        if (fault := self._fault) is not None and fault.kind == tier_faults.AT_BACKUP:
            page = tier_faults.strike_backup(fault, self._scheduler.tree_cache, node_id)
            if page is not None:
                self._fault, self._struck = None, (SimpleNamespace(retraction_count=0), page)
        return original(node_id)

    def _find_victim(self, fault: Fault, batch: Any) -> int | None:
        found = None
        for index, (req, length) in enumerate(zip(batch.reqs, batch.seq_lens.tolist(), strict=True)):
            prompt = req.origin_input_ids.tolist()
            if req.kv.req_pool_idx is None:
                continue
            if fault.other and prompt[: len(fault.other)] == fault.other:
                self._other_slots = self._table[req.kv.req_pool_idx, :length].clone()
                self._other_row = req.kv.req_pool_idx
            elif found is None and prompt[: len(fault.victim)] == fault.victim:
                in_middle = length < len(prompt) and batch.prefix_lens[index] > req.cached_tokens
                if batch.forward_mode.is_decode() and not batch.spec_algorithm.is_none():
                    if isinstance(fault.step, int) and len(req.output_ids) >= fault.step:
                        found = index
                elif fault.step == "extend":
                    if batch.forward_mode.is_extend() and length > len(prompt):
                        found = index
                elif in_middle if fault.step == "chunk" else length - len(prompt) == fault.step:
                    found = index
        return None if fault.other and self._other_slots is None else found

    def _strike(self, fault: Fault, batch: Any, index: int) -> None:
        req, length, size = batch.reqs[index], int(batch.seq_lens[index]), self._page_size
        row = self._table[req.kv.req_pool_idx]
        at = fault.position % length if fault.position < 0 else fault.position
        page = int(row[at]) // size
        other = self._other_slots if self._other_slots is not None else row
        counts = [1] * len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_lens
        loc_end = sum(counts[: index + 1])
        match fault.kind:
            case "none":
                pass
            case "foreign_page":
                row[at : at + fault.count] = other[at : at + fault.count]
                page = int(other[at + fault.count - 1]) // size
            case "swap":
                row[[at, at + size]] = row[[at + size, at]]
            case "index":
                row[at] = fault.value
            case "foreign_write":
                batch.out_cache_loc[loc_end - 1] = other[(length - 1) % size]
                page = int(other[0]) // size
            case "handed_in_use":
                offset = (length - 1) % size
                written = min(offset + 1, counts[index])
                taken = other[offset + 1 - written : offset + 1]
                batch.out_cache_loc[loc_end - written : loc_end] = row[length - written : length] = taken
                page = int(other[0]) // size
            case "freed_in_use" | "freed_twice":
                for _ in range(1 + (fault.kind == "freed_twice")):
                    self._free_to_front(page)
            case "free_page_freed":
                page = int(self._allocator.free_pages[0])
                self._free_to_front(page)
            case "free_pages_lost":
                self._allocator.alloc(self._allocator.available_size())
            case "flipped_bit":
                pool = self._allocator.get_kvcache()
                buffer = pool.kv_buffer[-1] if hasattr(pool, "kv_buffer") else pool.v_buffer[-1]
                buffer[int(row[at])].view(torch.uint8).flatten()[fault.value // 8] ^= 1 << fault.value % 8
            case "foreign_index":
                keys = self._allocator.get_kvcache().index_k_with_scale_buffer[0]
                keys[page] = keys[int(other[at]) // size]
            case "kv_indices":
                self._corrupt_kv_indices(index, at, int(other[at]))
                page = int(other[at]) // size
            case "wiped_buffer":
                buffers.wipe(self._allocator, fault.value, req.kv.req_pool_idx, row[:length].long())
            case "foreign_row":
                batch.req_pool_indices[index] = self._other_row
            case "foreign_window" | "window_index" | "window_freed":
                page = hybrid_faults.strike_window(fault, self._allocator, int(row[at]), other)
            case _:
                page = hybrid_faults.strike_state(fault, self._scheduler, batch, index, self._other_row)
        self._struck = req, page

    def _free_to_front(self, page: int) -> None:
        allocator = getattr(self._allocator, "full_attn_allocator", self._allocator)
        allocator.free_page_ids(torch.tensor([page], device=self._table.device))
        if int(allocator.free_pages[0]) != page or self._page_size == 1:
            allocator.free_pages = allocator.free_pages.roll(1)

    def _corrupt_kv_indices(self, index: int, position: int, slot: int) -> None:
        backend = self._scheduler.tp_worker.model_runner.attn_backend
        build = backend.init_forward_metadata

        def build_and_corrupt(*args: Any, **kwargs: Any) -> None:
            build(*args, **kwargs)
            metadata = backend.forward_metadata
            metadata.kv_indices[int(metadata.kv_indptr[index]) + position] = slot

        _once(backend, "init_forward_metadata", build_and_corrupt)


def _retract_first(victim: Any) -> None:
    """Make the victim the first to be retracted. Fair service would choose the tenant that holds most."""

    def order(running: Any) -> list[Any]:
        vars(fairness)["keeping_order"] = keeping_order
        return sorted(running, key=lambda job: job.request is victim)

    vars(fairness)["keeping_order"] = order


def _once(target: Any, name: str, replacement: Hook) -> None:
    def call(*args: Any, **kwargs: Any) -> Any:
        delattr(target, name)
        return replacement(*args, **kwargs)

    setattr(target, name, call)
