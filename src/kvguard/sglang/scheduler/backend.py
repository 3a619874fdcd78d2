"""`--radix-cache-backend kvguard`: the one flag without which nothing is guarded, and so nothing starts."""

import dataclasses
import functools
import logging
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_cache import tree_core_registry

from kvguard.cache.public import PublicPrefixes
from kvguard.errors import PolicyError
from kvguard.events import EventLog
from kvguard.pages import Ledger, Scrubber
from kvguard.pages.ranks import Ranks
from kvguard.policy import Policy
from kvguard.serving.fairness.quotas import Quotas
from kvguard.sglang.features.hicache.radix_cache import TieredRadixCache
from kvguard.sglang.flags import features
from kvguard.sglang.names import BACKEND
from kvguard.sglang.scheduler import families, hybrid, pools
from kvguard.sglang.scheduler.allocator import AllocatorGuard
from kvguard.sglang.scheduler.incidents import Incidents
from kvguard.sglang.scheduler.page_guard import PageGuard
from kvguard.sglang.scheduler.turns import Turns
from kvguard.sglang.tree import warmup
from kvguard.sglang.tree.radix_cache import GuardedRadixCache
from kvguard.sglang.tree.tree_core import GuardedTreeCore

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Setup:
    """What a scheduler knows from its start, as its cache's `setup` attribute."""

    policy: Policy
    features: list[str]
    given_up: list[str]
    forward_stream: torch.cuda.Stream | None
    turns: Turns
    next_tick: float = 0
    audited_step: int = 0


def create(ctx: Any) -> GuardedRadixCache:
    """SGLang's factory."""
    policy = Policy.load(os.environ["KVGUARD_POLICY"])
    setting = features.settings_of(ctx.server_args)
    allocator, runner = ctx.params.token_to_kv_pool_allocator, ctx.tp_worker.model_runner
    buffers = pools.page_buffers(allocator)
    given_up = families.check_model(ctx, policy)
    overlaps = runner.device == "cuda" and not setting("disable_overlap_schedule")
    forward_stream = runner.forward_stream if overlaps else None
    tokens = [
        warmup.tokenize(
            p, ctx.tp_worker.tokenizer, setting("chat_template"), ctx.model_config, allocator.page_size
        )
        for p in policy.public_prefixes
    ]
    cache = assemble(
        ctx.params,
        policy,
        PublicPrefixes(tokens, allocator.page_size, policy.keyring),
        pools.ledger_of(runner) if policy.guard.check_pages else None,
        Scrubber(buffers, forward_stream) if policy.guard.scrub and buffers is not None else None,
        lambda params, cache_class: create_unified_radix_cache(
            dataclasses.replace(ctx, params=params), cache_class=cache_class
        ),
        TieredRadixCache if ctx.enable_hierarchical_cache else GuardedRadixCache,
    )
    if isinstance(cache, TieredRadixCache):
        cache.guard_tiers(policy, setting)
    try:
        cache.configure(policy.shares, policy.unlisted_settings)
    except PolicyError as error:
        raise PolicyError(f"{policy.path}: {error}") from None
    turns = Turns(Quotas.of(policy))
    cache.setup = Setup(policy, features.in_force(ctx.server_args), given_up, forward_stream, turns)
    for sentence in given_up:
        logger.warning("kvguard: %s", sentence)
    return cache


def assemble(
    params: Any,
    policy: Policy,
    public: PublicPrefixes,
    ledger: Ledger | None,
    scrubber: Scrubber | None,
    build: Callable[[Any, Any], Any] = lambda params, cache_class: cache_class(params),
    cache_class: type[GuardedRadixCache] = GuardedRadixCache,
) -> GuardedRadixCache:
    """Put the guarded cache together. It needs no model, so tests and benchmarks call this too.

    It keeps nothing until it is configured.
    """
    if tree_core_registry.get_tree_core_factory(BACKEND) is None:
        tree_core_registry.register_tree_core_backend(BACKEND, GuardedTreeCore)
    params.tree_core_backend = BACKEND
    params.disable = params.disable or families.only_windows(params)
    if ledger is not None:
        params.component_registry_override = hybrid.COMPONENTS
    cache: GuardedRadixCache = build(params, functools.partial(cache_class, public=public))
    allocator = pools.full_allocator(params.token_to_kv_pool_allocator)
    cache.allocator = AllocatorGuard(allocator, ledger, scrubber, cache.make_room)
    second_pool = hybrid.guard(cache, ledger, scrubber)
    if ledger is not None:
        ranks = Ranks(params.tp_cache_group)
        boot = ranks.highest([secrets.randbits(63)])[0]
        incidents = Incidents(policy.keyring, EventLog(policy.event_log), ranks.rank, boot)
        cache.pages = PageGuard(ledger, cache, incidents, ranks, second_pool)
    return cache
