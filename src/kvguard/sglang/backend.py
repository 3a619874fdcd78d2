"""`--radix-cache-backend kvguard`, which builds the runtime. With a policy, the start requires this flag."""

import dataclasses
import functools
import logging
import os
import secrets
from collections.abc import Callable, Sequence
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
from kvguard.policy import Policy, PublicPrefix
from kvguard.sglang import versions
from kvguard.sglang.features import hicache, kv_events, states, windows
from kvguard.sglang.features.compression import CompressedPool
from kvguard.sglang.features.pipeline.guard import StageCache, StageGuard, StageHealer
from kvguard.sglang.features.pipeline.pipeline import Pipeline
from kvguard.sglang.features.pipeline.stages import Stages
from kvguard.sglang.flags import features
from kvguard.sglang.flags.launch import Launch
from kvguard.sglang.flags.obstacle import in_the_way
from kvguard.sglang.pools import compressed, families, kinds, layouts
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
    stages = Stages(ctx.params.tp_cache_group) if setting("pp_size") > 1 else None
    overlaps = runner.device == "cuda" and (stages is not None or not setting("disable_overlap_schedule"))
    plain_cache = GuardedRadixCache if stages is None else StageCache
    is_hybrid = ctx.is_hybrid_swa or ctx.is_hybrid_ssm
    tiered_cache = hicache.HybridRadixCache if is_hybrid else hicache.TieredRadixCache
    forward_stream = runner.forward_stream if overlaps else None
    # A Mamba model saves its state only at multiples of this.
    grid = mamba_checkpoint_grid(allocator.page_size) if ctx.is_hybrid_ssm else allocator.page_size
    # Remembered, so that a reload tokenizes only what has changed.
    tokens_of = functools.lru_cache(256)(
        functools.partial(
            warmup.tokenize,
            tokenizer=ctx.tp_worker.tokenizer,
            chat_template=setting("chat_template"),
            model_config=ctx.model_config,
            page_size=grid,
            template_options=setting("default_chat_template_kwargs"),
        )
    )

    def tokenize(prefixes: Sequence[PublicPrefix]) -> dict[str, list[int]]:
        if setting("disaggregation_mode") == "decode":  # which computes no prompt
            return {}
        return {prefix.name: tokens_of(prefix) for prefix in prefixes}

    # SGLang keys a draft's KV by the next token too, except in a tree with Mamba checkpoints.
    lookahead = int(ctx.params.is_eagle and not ctx.is_hybrid_ssm)
    runtime = assemble(
        ctx.params,
        policy,
        PublicPrefixes((), grid, policy.keyring, is_hybrid, lookahead).with_prefixes(
            tokenize(policy.public_prefixes)
        ),
        layouts.ledger_of(runner) if policy.guard.check_pages else None,
        Scrubber(buffers, forward_stream) if policy.guard.scrub and buffers is not None else None,
        lambda params, cache_class: create_unified_radix_cache(
            dataclasses.replace(ctx, params=params), cache_class=cache_class
        ),
        tiered_cache if ctx.enable_hierarchical_cache else plain_cache,
        forward_stream,
        get_parallel().dp_rank or 0,
        stages,
    )
    kv_events.install(runtime)
    hicache.install(runtime, setting)
    runtime.tokenize = tokenize
    runtime.vet = functools.partial(_vet, runtime, kinds.seen(ctx), Launch(ctx.server_args))
    try:
        runtime.vet(policy)
        runtime.cache.configure(policy.shares, policy.unlisted_settings, policy.plan_settings())
    except PolicyError as error:
        raise PolicyError(f"{policy.path}: {error}") from None
    runtime.in_force, runtime.given_up = features.in_force(ctx.server_args), given_up
    for sentence in given_up:
        logger.warning("kvguard: %s", sentence)
    return runtime.cache


def _vet(runtime: Runtime, pools: kinds.Pools, launch: Launch, policy: Policy) -> None:
    if found := in_the_way(families.obstacles(pools, launch, policy), policy.guard.check_pages):
        raise PolicyError("\n".join(map(str, found)))
    if policy.guard.on_violation == "log" and (stuck := [p.name for p in runtime.pools if not p.restorable]):
        raise PolicyError(f'on_violation = "log": kvguard cannot let a fault in {stuck[0]} through')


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
    stages: Stages | None = None,
) -> Runtime:
    """Put the runtime together. It needs no model, so tests and benchmarks call this too.

    Its cache keeps nothing until it is configured.
    """
    ranks, guard = Ranks(params.tp_cache_group) if stages is None else stages.all_ranks, None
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
        guard_class = PageGuard if stages is None else StageGuard
        guard = guard_class(ledger, incidents, ranks, lambda: cache.tree_core.namespaces(), byte_check)
        guard.enforce(policy.guard.on_violation == "abort")
    cache: GuardedRadixCache = build(params, functools.partial(cache_class, public=public, guard=guard))
    healer = None if guard is None else Healer(guard, TreeView(cache))
    if stages is not None and isinstance(guard, StageGuard):
        healer = StageHealer(guard, TreeView(cache), stages)
    runtime = Runtime(policy, cache, ranks, guard, healer, scrubber, forward_stream)
    first = CompressedPool if compressed.is_compressed(params.token_to_kv_pool_allocator) else FullPool
    runtime.add_pool(first(cache, ledger, scrubber))
    for feature in _POOLS:
        feature.install(runtime)
    if stages is not None:
        runtime.add_feature(Pipeline(runtime, stages))
    params.token_to_kv_pool_allocator.kvguard_runtime = runtime
    return runtime
