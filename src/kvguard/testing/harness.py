"""SGLang's real pool, allocator, radix cache and scheduling policy in this process, with no model.

It makes the calls that the scheduler makes, one at a time, so that a test can put anything between them.
"""

import functools
import itertools
import os
from array import array
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from kvguard.cache.public import PublicPrefixes
from kvguard.pages import Scrubber
from kvguard.pages.engine import Step
from kvguard.policy import CacheSettings, Namespace, Policy
from kvguard.serving.fairness.quotas import Quotas
from kvguard.sglang import cpu

os.environ.setdefault("SGLANG_PLATFORM", cpu.NAME)

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
    ReqToTokenPool,
)
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from kvguard.sglang import backend, namespaces, steps, versions
from kvguard.sglang.pools import layouts
from kvguard.sglang.scheduler.turns import Turns
from kvguard.sglang.tree import warmup


class Harness:
    """Guarded with a `policy`. Without one it is stock SGLang, with salts only if `salted`."""

    def __init__(
        self,
        policy: Policy | None,
        *,
        pool_tokens: int = 256,
        page_size: int = 1,
        shares: Mapping[str, CacheSettings] | None = None,
        public: Sequence[Sequence[int]] = (),
        schedule_policy: str = "fcfs",
        mla: bool = False,
        sparse: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        rows: int = 16,
        context_len: int = 256,
        salted: bool = False,
        stock_core: str = "python",
    ) -> None:
        """`shares` replaces the policy's cache settings, which may be too large for a small pool.

        `sparse` is MLA with an indexer cache, and needs pages of 64.
        """
        _publish_arguments()
        sizes = {"layer_num": 2, "device": "cpu", "enable_memory_saver": False}
        latent = {"dtype": dtype, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
        if sparse:
            pool = DSATokenToKVPool(
                pool_tokens, page_size, index_head_dim=128, kv_cache_dim=24, **latent, **sizes
            )
        elif mla:
            pool = MLATokenToKVPool(pool_tokens, page_size, **latent, **sizes)
        else:
            pool = MHATokenToKVPool(pool_tokens, page_size, dtype, head_num=2, head_dim=8, **sizes)
        if page_size == 1:
            self.allocator = TokenToKVPoolAllocator(pool_tokens, dtype, "cpu", pool, False)
        else:
            self.allocator = PagedTokenToKVPoolAllocator(pool_tokens, page_size, dtype, "cpu", pool, False)
            self.allocator.use_triton_kernels = False
        self.buffers = list(pool.kv_buffer if mla or sparse else [*pool.k_buffer, *pool.v_buffer])
        self.page_size = page_size
        self.rows = ReqToTokenPool(rows, context_len, "cpu", False)
        self.running: list[Any] = []
        self._salted = salted
        self._numbers = itertools.count(1)
        params = CacheInitParams(
            False,
            self.rows,
            self.allocator,
            page_size,
            tree_core_backend=stock_core,
            **versions.one_pool_tree(),
        )
        self.cache: Any
        self.guard = None
        self.guarded = policy is not None
        if policy is None:
            self.cache = UnifiedRadixCache(params)
        else:
            ledger = layouts.new_ledger(self.allocator, self.rows) if policy.guard.check_pages else None
            scrubber = Scrubber(layouts.page_buffers(self.allocator) or ()) if policy.guard.scrub else None
            prefixes = PublicPrefixes(public, page_size, policy.keyring)
            self.runtime = backend.assemble(params, policy, prefixes, ledger, scrubber)
            self.cache, self.guard = self.runtime.cache, self.runtime.guard
            self.cache.configure(policy.shares if shares is None else shares, policy.unlisted_settings)
            self._turns = Turns(Quotas.of(policy))
        self._policy = versions.schedule_policy(schedule_policy, self.cache)
        self.between_steps()

    def request(self, namespace: Namespace, prompt: Sequence[int], **fields: Any) -> Any:
        req = Req(f"{next(self._numbers):032x}", "", array("q", prompt), SamplingParams(), **fields)
        req.namespace = namespace
        if self.guarded:
            namespaces.enter_namespace(req, namespace)
            self._turns.arrived(req)
        elif self._salted:
            req.cache_salt = namespace.salt
        return req

    def sort(self, queue: list[Any]) -> None:
        """Sort a queue by SGLang's policy and then, if guarded, by fair service."""
        ordered = self._policy.calc_priority(queue)
        if versions.IS_1_0:
            queue[:] = ordered
        if self.guarded:
            scheduler: Any = SimpleNamespace(
                token_to_kv_pool_allocator=self.allocator, max_running_requests=self.rows.size
            )
            queue[:] = self._turns.order(scheduler, queue, running=())

    def prefill(self, req: Any) -> torch.Tensor | None:
        """Match and allocate, and return the new slots. None if SGLang's budget would not admit it."""
        req.init_next_round_input(self.cache)
        lock = self.cache.lock(req.last_node)
        start, end = req.prefix_len, len(req.full_untruncated_fill_ids)
        budget = self.allocator.create_prefill_budget(self.cache).remaining_total
        if end - start + self.page_size >= budget or not self.rows.available_size():
            self.cache.unlock(lock)
            return None
        req.lock, req.extend_end, req.cached_tokens, req.is_retracted = lock, end, start, False
        self.rows.alloc([req])
        if start:
            self.row(req)[:start] = self.cache.prefix_device_indices(req)
        self.running.append(req)
        if self.guarded:
            self._turns.count(prefilling=[req])
        return self._allocate(req, start, end)

    def decode(self, req: Any, token: int) -> torch.Tensor | None:
        """Append a token and allocate its slot. None if SGLang would have to retract."""
        if not self.allocator.check_decode_capacity(num_tokens=self.page_size, tree_cache=self.cache):
            return None
        req.output_ids.append(token)
        return self._allocate(req, req.kv.kv_committed_len, req.kv.kv_committed_len + 1)

    def gate(self, req: Any, slots: torch.Tensor) -> None:
        """Launch the gate for the step that writes `slots`. Its verdict stays pending."""
        if self.guard is not None:
            end = req.kv.kv_committed_len
            rows, lens = torch.tensor([req.kv.req_pool_idx]), torch.tensor([end])
            steps.admit(self.guard, self.cache, [req])
            writes = [(end - len(slots), len(slots))]
            step = Step(next(self._numbers), [req.kvguard], rows, lens, slots, writes)
            self.guard.check(step)
            self.guard.launched(step, None)

    def checkpoint(self, req: Any) -> None:
        common.checkpoint_kv_cache(req, self.cache)

    def finish(self, req: Any) -> None:
        req.finished_reason = versions.finished_by_length(len(req.output_ids))
        self.running.remove(req)
        common.release_kv_cache(req, self.cache, checkpoint=True)

    def retract(self, req: Any) -> None:
        self.running.remove(req)
        common.release_kv_cache(req, self.cache, checkpoint=False)
        req.reset_for_retract()

    def serve(self, namespace: Namespace, prompt: Sequence[int], **fields: Any) -> int | None:
        """Prefill and finish a request. Return its cached tokens, or None if it did not fit."""
        return self.run(self.request(namespace, prompt, **fields))

    def run(self, req: Any) -> int | None:
        slots = self.prefill(req)
        if slots is None:
            return None
        self.gate(req, slots)
        self.forward(req, slots)
        self.finish(req)
        return int(req.cached_tokens)

    def forward(self, req: Any, slots: torch.Tensor) -> None:
        """Stands where the model would run. The plain harness writes nothing."""

    def between_steps(self) -> None:
        """Do what kvguard does each time round the scheduler's loop."""
        if not self.guarded:
            return
        if self.runtime.healer is not None and not self.running:
            self.runtime.healer.audit_idle()
        self.runtime.tidy()
        if not self.cache.pins.ready:
            for req in warmup.warm_up_requests(self.cache.pins, vocab_size=1 << 20):
                vars(req)["namespace"] = req.kvguard.namespace
                self.run(req)

    def flush(self) -> None:
        self.cache.reset()
        self.rows.clear()
        self.allocator.clear()

    def row(self, req: Any) -> torch.Tensor:
        row: torch.Tensor = self.rows.req_to_token[req.kv.req_pool_idx]
        return row

    def _allocate(self, req: Any, start: int, end: int) -> torch.Tensor:
        size = self.page_size
        common.evict_from_tree_cache(self.cache, (end + -end % size) - (start + -start % size))
        slots: torch.Tensor
        if size == 1:
            slots = self.allocator.alloc(end - start)
        else:
            last = self.row(req)[start - 1 : start].long() if start else torch.tensor([-1])
            starts, ends = torch.tensor([start]), torch.tensor([end])
            slots = self.allocator.alloc_extend(starts, starts, ends, ends, last, end - start)
        self.row(req)[start:end] = slots
        req.kv.kv_allocated_len = req.kv.kv_committed_len = end
        return slots


@functools.cache
def _publish_arguments() -> None:
    """Publish SGLang's default server arguments, which its classes read from a global."""
    get_context().override_server_args(device="cpu").install()
