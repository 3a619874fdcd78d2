"""A scheduler's part of a reload. Every rank checks all of it first, and then takes all of it or nothing."""

import dataclasses
from typing import Any

from kvguard.cache.public import PublicPrefixes
from kvguard.errors import PolicyError
from kvguard.policy import CacheSettings, Policy, PublicPrefix
from kvguard.serving.fairness.quotas import Quotas
from kvguard.sglang.protocols import Scheduler
from kvguard.sglang.runtime import Runtime
from kvguard.sglang.scheduler import queue
from kvguard.sglang.scheduler.turns import turns_of


def reload(
    scheduler: Scheduler,
    runtime: Runtime,
    shares: list[tuple[list[Any], list[str]]],
    unlisted: list[Any] | None,
    plans: list[tuple[str, str, list[Any]]],
    quotas: dict[str, Any],
    prefixes: list[list[Any]],
    on_violation: str,
    trial: bool,
) -> dict[str, Any]:
    """The arguments are those that `control.reload` sends."""
    cache, listed = runtime.cache, dict[str, CacheSettings]()
    for settings, names in shares:
        listed |= dict.fromkeys(names, CacheSettings(*settings))
    # The other parts of a scheduler's policy either need a restart, or are read only at its start.
    policy = dataclasses.replace(
        runtime.policy,
        public_prefixes=tuple(_prefix(*fields) for fields in prefixes),
        guard=runtime.policy.guard.model_copy(update={"on_violation": on_violation}),
    )
    try:
        public = _checked_prefixes(runtime, policy)
        cache.check_room(listed, public)
    except PolicyError as error:
        return {"refused": str(error)}
    if trial:
        return {}
    runtime.policy = policy
    if public is not cache.pins.public:
        cache.change_prefixes(public)
    by_plan = {(share, plan): CacheSettings(*settings) for share, plan, settings in plans}
    cache.configure(listed, None if unlisted is None else CacheSettings(*unlisted), by_plan)
    if runtime.guard is not None:
        runtime.guard.enforce(on_violation == "abort")
    turns_of(scheduler).configure(scheduler, Quotas(**quotas))
    for req in list(scheduler.waiting_queue):
        queue.fit_or_refuse(scheduler, req)
    return {}


def _prefix(
    name: str, system: str | None, text: str | None, ids: list[int] | None, tools: str | None
) -> PublicPrefix:
    return PublicPrefix(name, system, text, None if ids is None else tuple(ids), tools)


def _checked_prefixes(runtime: Runtime, policy: Policy) -> PublicPrefixes:
    """Return the policy's prefixes as tokens. Raises PolicyError if this server would not start with it."""
    old, public = runtime.policy, runtime.cache.pins.public
    if (policy.public_prefixes, policy.guard.on_violation) != (old.public_prefixes, old.guard.on_violation):
        runtime.vet(policy)
    if policy.public_prefixes == old.public_prefixes:
        return public
    return public.with_prefixes(runtime.tokenize(policy.public_prefixes))
