"""Isolation properties, to be run on your own policy:

    def test_isolation():
        check_policy(kvguard.Policy.load("kvguard.toml"))

Each raises AssertionError with a smallest counterexample. With `guarded=False` they run on stock SGLang
without salts, where they fail.
"""

from collections.abc import Sequence
from typing import Any

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from kvguard.policy import Policy
from kvguard.testing import strategies
from kvguard.testing.machine import harness_for, require, state_machine
from kvguard.testing.strategies import POOL_TOKENS, PUBLIC_PREFIX, Identity

History = list[list[tuple[int, list[int]]]]


def check_policy(policy: Policy) -> None:
    """Run every property, as thoroughly as Hypothesis's current profile asks."""
    check_no_reuse(policy)
    check_no_signal(policy, "fcfs")
    check_no_signal(policy, "lpm")
    check_reservations(policy)
    check_pages(policy, faults=False)
    if policy.guard.check_pages:
        check_pages(policy, faults=True)


def check_no_reuse(policy: Policy, guarded: bool = True) -> None:
    """G2: a hit is no longer than what its own namespace sent before, or than the public prefix."""

    @_untimed()
    @given(strategies.casts(policy), strategies.histories(), strategies.page_sizes())
    def holds(cast: list[Identity], history: History, page_size: int) -> None:
        harness = harness_for(policy, cast, guarded, page_size=page_size)
        sent: dict[object, list[Sequence[int]]] = {}
        for place, prompt in (request for queue in history for request in queue):
            identity = cast[place % len(cast)]
            own = sent.setdefault(identity.cache(policy) or object(), [PUBLIC_PREFIX])
            allowed = max(_common(prompt, earlier) for earlier in own)
            hit = harness.serve(identity.namespace(policy), prompt)
            require(
                hit is not None and hit <= allowed, f"{identity} hit {hit} tokens, and had sent {allowed}"
            )
            own.append(prompt)

    holds()


def check_no_signal(policy: Policy, schedule_policy: str, guarded: bool = True) -> None:
    """G6: an observer's hits and places in the queue do not depend on whether others send what it sends."""

    def observe(cast: list[Identity], history: History, page_size: int, rename: bool) -> list[Any]:
        harness = harness_for(policy, cast, guarded, page_size=page_size, schedule_policy=schedule_policy)
        seen = []
        for arrivals in history:
            queue = []
            for place, prompt in arrivals:
                identity = cast[place % len(cast)]
                observer = identity == cast[0] or identity.cache(policy) == (cast[0].cache(policy) or ())
                if rename and not observer:  # one to one, and leaving public matches as they are
                    prompt = [token if token in PUBLIC_PREFIX else token + 1000 for token in prompt]
                queue.append(harness.request(identity.namespace(policy), prompt))
                queue[-1].observed = observer
            harness.sort(queue)
            hits = [harness.run(req) for req in queue]
            seen.append([(at, req.rid, hits[at]) for at, req in enumerate(queue) if req.observed])
        return seen

    @_untimed()
    @given(strategies.casts(policy), strategies.histories(), strategies.page_sizes())
    def holds(cast: list[Identity], history: History, page_size: int) -> None:
        equal, renamed = (observe(cast, history, page_size, rename) for rename in (False, True))
        require(equal == renamed, f"the observer saw {equal} in one run and {renamed} in the other")

    holds()


def check_reservations(policy: Policy, guarded: bool = True) -> None:
    """G7: what a tenant has cached within its reservation survives any flood. Vacuous if nobody has one."""
    reserving = {name for name, tenant in policy.tenants.items() if tenant.settings.reserved_tokens}
    owners = [name for name in sorted(reserving) if not policy.tenants[name].suspended]
    if not owners:
        return
    floods = st.lists(st.tuples(st.integers(0, 9), st.integers(20, 60)), min_size=6, max_size=20)

    @_untimed()
    @given(st.sampled_from(owners), strategies.casts(policy), floods, strategies.page_sizes())
    def holds(name: str, others: list[Identity], flood: list[tuple[int, int]], page_size: int) -> None:
        owner = Identity(name, "u", None)
        share = policy.tenant(name).share
        others = [other for other in others if policy.tenant(other.tenant).share != share]
        harness = harness_for(policy, [owner, *others], guarded, page_size=page_size)
        prompt = list(range(1, strategies.scaled_shares(policy, [owner])[share].reserved_tokens + 1))
        harness.serve(owner.namespace(policy), prompt)
        before = harness.serve(owner.namespace(policy), prompt)
        for number, (seed, length) in enumerate(flood if others else ()):
            harness.serve(others[number % len(others)].namespace(policy), [POOL_TOKENS + seed] * length)
        after = harness.serve(owner.namespace(policy), prompt)
        require(after == before, f"{name} hit {before} tokens before the flood and {after} after it")

    holds()


def check_pages(policy: Policy, faults: bool, guarded: bool = True) -> None:
    """G3, G4, G5 and page conservation: see `state_machine`."""
    run_state_machine_as_test(state_machine(policy, faults, guarded), settings=_untimed())


def _untimed() -> settings:
    return settings(deadline=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False)


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
