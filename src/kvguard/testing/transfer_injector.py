"""The scheduler's side of `kvguard.testing.pair.TransferFaults`."""

import functools
import os
import threading
from typing import Any

import torch

from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts
from kvguard.sglang.versions import IS_1_0


class TransferInjector:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._stage = "armed"
        self._resumed = threading.Event()
        self._timeout: float | None = None
        self._kept: dict[str, Any] = {}

    def answer(self, action: str, value: int = 0) -> str:
        scheduler = self._scheduler
        entrance = scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
        receiving = scheduler.disagg_decode_transfer_queue
        match action:
            case "flipped_bit" | "misplaced_pages" | "stalled_write" | "held_write" | "slow_write":
                if action == "slow_write":
                    self._once(scheduler.disagg_metadata_buffers, "set_buf", self._resume)
                write = functools.partial(self._write, action, entrance.kv_manager)
                if not hasattr(entrance.kv_manager, "executors"):
                    write = functools.partial(_write_with_nixl, write, entrance.kv_manager)
                self._once(entrance.kv_manager, "send_kvcache", write)
            case "stale_state":
                self._once(entrance.kv_manager, "maybe_send_extra", lambda *_, **__: 0)
            case "keep_pages" if receiving is not None:
                self._once(receiving, "_commit_transfer_to_req", self._keep_pages)
            case "keep_pages":
                self._once(scheduler.disagg_metadata_buffers, "set_buf", self._keep_pages)
                engine, self._kept = entrance.kv_manager.engine, {"sent": 0}
                engine.batch_transfer_sync = functools.partial(_count, self._kept, engine.batch_transfer_sync)
            case "kept_pages":
                path = f"{os.environ['KVGUARD_INJECTOR_FOLDER']}/pages-{os.getpid()}.pt"
                torch.save(self._kept, path)
                return path
            case "same_room":
                self._once(entrance, "add", functools.partial(_add_to_room, value))
            case "handed_in_use":
                name = "alloc" if self._allocator.page_size == 1 else "alloc_extend"
                self._once(self._allocator, name, self._allocate_in_use)
            case "lowest_pages_first":
                self._allocator.merge_and_sort_free()
                self._allocator.free_pages = self._allocator.free_pages.sort().values
            case "early_release":
                self._timeout, receiving.deferred_kv_release_timeout = (
                    receiving.deferred_kv_release_timeout,
                    0,
                )
            case "resume" if self._timeout is not None:
                self._timeout, receiving.deferred_kv_release_timeout = None, self._timeout
            case "resume":
                self._resumed.set()
        return self._stage

    def _once(self, target: Any, name: str, hook: Hook) -> None:
        original = getattr(target, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            setattr(target, name, original)
            result = hook(original, *args, **kwargs)
            self._stage = "fired"
            return result

        self._stage = "armed"
        self._resumed.clear()
        setattr(target, name, call)

    def _resume(self, original: Hook, *args: Any) -> Any:
        self._resumed.set()
        return original(*args)

    def _keep_pages(self, original: Hook, holder: Any, *args: Any, **kwargs: Any) -> Any:
        req, size = getattr(holder, "req", holder), self._allocator.page_size
        row = self._scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        pages = row[: len(req.origin_input_ids) : size].long() // size
        self._kept["pages"] = [buffer[pages] for buffer in layouts.page_buffers(self._allocator) or ()]
        return original(holder, *args, **kwargs)

    def _write(self, kind: str, manager: Any, send: Hook, *args: Any, **kwargs: Any) -> int:
        session, sources, pointers, targets, *rest = args
        keys = (layouts.page_buffers(self._allocator) or [])[0]
        byte = keys[int(sources[0])].flatten().view(torch.uint8).numpy()[:1]
        if kind in ("stalled_write", "held_write", "slow_write"):
            if kind == "stalled_write":
                _replace_workers(manager)
            self._stage = "stalled"
            self._resumed.wait()
        elif kind == "misplaced_pages":
            targets = targets[::-1].copy()
        else:
            # Only in a last chunk is this sure to come after the checksum.
            byte ^= 1
        failed = send(session, sources, pointers, targets, *rest, **kwargs)
        if kind == "flipped_bit":
            byte ^= 1
        if failed:
            raise RuntimeError("the write that carried a fault did not arrive")
        return 0

    def _allocate_in_use(self, allocate: Hook, *args: Any, **kwargs: Any) -> Any:
        slots, size = allocate(*args, **kwargs), self._allocator.page_size
        row = self._scheduler.running_batch.reqs[0].kv.req_pool_idx
        slots[:size] = self._scheduler.req_to_token_pool.req_to_token[row, :size]
        return slots


def _count(kept: dict[str, Any], write: Hook, *args: Any, **kwargs: Any) -> Any:
    kept["sent"] += sum(map(int, args[3]))  # the lengths
    return write(*args, **kwargs)


def _write_with_nixl(write: Hook, manager: Any, send: Hook, *args: Any, **kwargs: Any) -> Any:
    """Give NIXL's send the form of Mooncake's, which takes four arguments and returns when it is done."""
    at, posted = 2 if IS_1_0 else 3, []

    def send_and_wait(peer: str, sources: Any, _: None, targets: Any) -> bool:
        posted.append(send(*args[:at], targets, *args[at + 1 :], **kwargs))
        return bool(manager._await_handles(posted[0] if IS_1_0 else posted, failure_seen=False)[1])

    write(send_and_wait, *args[:2], None, args[at])
    return posted[0]


def _add_to_room(room: int, add: Hook, req: Any, *args: Any, **kwargs: Any) -> None:
    req.bootstrap_room = room
    add(req, *args, **kwargs)


def _replace_workers(manager: Any) -> None:
    """Start new transfer threads. One thread does all writes to a decode server, and it is about to stall."""
    manager.transfer_queues = [type(queue)() for queue in manager.transfer_queues]
    executors = getattr(manager, "executors", [None] * len(manager.transfer_queues))
    for arguments in zip(manager.transfer_queues, executors, strict=True):
        threading.Thread(target=manager.transfer_worker, args=arguments, daemon=True).start()
