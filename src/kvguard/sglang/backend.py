"""`--radix-cache-backend kvguard`, which builds the runtime. With a policy, the start requires this flag."""

import dataclasses
import functools
import logging
import os
import secrets
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.runtime_context import get_parallel, mamba_checkpoint_grid

from kvguard.cache.public import PublicPrefixes
from kvguard.errors import PolicyError
from kvguard.events import EventLog
from kvguard.pages import Ledger, Scrubber
from kvguard.pages.byte_check import ByteCheck
from kvguard.pages.checksum import Checksums
from kvguard.pages.guard import PageGuard
from kvguard.pages.incidents import Incidents
from kvguard.pages.ranks import Ranks
from kvguard.pages.recovery import Healer
from kvguard.policy import Policy
from kvguard.sglang import versions
from kvguard.sglang.features import hicache, kv_events, states, windows
from kvguard.sglang.flags import features
from kvguard.sglang.pools import families, kinds, layouts
from kvguard.sglang.pools.allocator import FullPool
from kvguard.sglang.runtime import Runtime
from kvguard.sglang.tree import warmup
from kvguard.sglang.tree.radix_cache import GuardedRadixCache
from kvguard.sglang.tree.view import TreeView

logger = logging.getLogger(__name__)

_POOLS = (windows, states)
"""The features that add a pool. Each has `COMPONENTS` for the tree, and `install(runtime)`."""


def create(ctx: Any) -> GuardedRadixCache:
    """Build the guarded cache and its runtime. SGLang calls this once the model and its pools are loaded."""
    policy = Policy.load(os.environ["KVGUARD_POLICY"])
    setting = features.settings_of(ctx.server_args)
    allocator, runner = ctx.params.token_to_kv_pool_allocator, ctx.tp_worker.model_runner
    buffers = layouts.page_buffers(allocator)
    given_up = families.check_model(ctx, policy)
    overlaps = runner.device == "cuda" and not setting("disable_overlap_schedule")
    forward_stream = runner.forward_stream if overlaps else None
    # A Mamba model saves its state only at multiples of this.
    grid = mamba_checkpoint_grid(allocator.page_size) if ctx.is_hybrid_ssm else allocator.page_size
    tokens = [
        warmup.tokenize(p, ctx.tp_worker.tokenizer, setting("chat_template"), ctx.model_config, grid)
        for p in policy.public_prefixes
        if setting("disaggregation_mode") != "decode"  # which computes no prompt
    ]
    runtime = assemble(
        ctx.params,
        policy,
        PublicPrefixes(
            tokens, grid, policy.keyring, ctx.is_hybrid_swa or ctx.is_hybrid_ssm, int(ctx.params.is_eagle)
        ),
        layouts.ledger_of(runner) if policy.guard.check_pages else None,
        Scrubber(buffers, forward_stream) if policy.guard.scrub and buffers is not None else None,
        lambda params, cache_class: create_unified_radix_cache(
            dataclasses.replace(ctx, params=params), cache_class=cache_class
        ),
        hicache.TieredRadixCache if ctx.enable_hierarchical_cache else GuardedRadixCache,
        forward_stream,
        get_parallel().dp_rank or 0,
    )
    kv_events.install(runtime)
    hicache.install(runtime, setting)
    try:
        runtime.cache.configure(policy.shares, policy.unlisted_settings)
    except PolicyError as error:
        raise PolicyError(f"{policy.path}: {error}") from None
    runtime.in_force, runtime.given_up = features.in_force(ctx.server_args), given_up
    for sentence in given_up:
        logger.warning("kvguard: %s", sentence)
    return runtime.cache


def assemble(
    params: Any,
    policy: Policy,
    public: PublicPrefixes,
    ledger: Ledger | None,
    scrubber: Scrubber | None,
    build: Callable[[Any, Any], GuardedRadixCache] = lambda params, cache_class: cache_class(params),
    cache_class: type[GuardedRadixCache] = GuardedRadixCache,
    forward_stream: torch.cuda.Stream | None = None,
    replica: int = 0,
) -> Runtime:
    """Put the runtime together. It needs no model, so tests and benchmarks call this too.

    Its cache keeps nothing until it is configured.
    """
    ranks, guard = Ranks(params.tp_cache_group), None
    params.disable = params.disable or kinds.only_windows(params)
    if ledger is not None:
        params.component_registry_override = {
            versions.component_key(kind): cls for f in _POOLS for kind, cls in f.COMPONENTS.items()
        }
        boot = ranks.highest([secrets.randbits(63)])[0]
        mac = functools.partial(policy.keyring.mac, "incident")
        incidents = Incidents(mac, EventLog(policy.event_log), ranks.rank, boot, replica)
        byte_check = None
        if policy.guard.check_bytes:
            checksums = Checksums(layouts.page_buffers(params.token_to_kv_pool_allocator) or ())
            table = params.req_to_token_pool.req_to_token
            byte_check = ByteCheck(checksums, table, ledger.page_size, forward_stream)
        guard = PageGuard(ledger, incidents, ranks, lambda: cache.tree_core.namespaces(), byte_check)
    cache: GuardedRadixCache = build(params, functools.partial(cache_class, public=public, guard=guard))
    healer = None if guard is None else Healer(guard, TreeView(cache))
    runtime = Runtime(policy, cache, ranks, guard, healer, scrubber, forward_stream)
    runtime.add_pool(FullPool(cache, ledger, scrubber))
    for feature in _POOLS:
        feature.install(runtime)
    params.token_to_kv_pool_allocator.kvguard_runtime = runtime
    return runtime
