"""A Hypothesis state machine over the ledger, with SGLang's real allocator and radix cache."""

from collections.abc import Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvguard.policy import Policy
from kvguard.testing import strategies
from kvguard.testing.census import census
from kvguard.testing.oracle import OracleHarness
from kvguard.testing.strategies import Identity

_PICK = st.integers(0, 1000)
_FAULTS = ("another's page", "swap", "index", "write", "handed out", "freed", "freed twice", "row after gate")


def require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def harness_for(policy: Policy, cast: Sequence[Identity], guarded: bool, **options: Any) -> OracleHarness:
    return OracleHarness(
        policy if guarded else None,
        pool_tokens=strategies.POOL_TOKENS,
        shares=strategies.scaled_shares(policy, cast),
        public=[strategies.PUBLIC_PREFIX],
        **options,
    )


def state_machine(policy: Policy, faults: bool = True, guarded: bool = True) -> type[RuleBasedStateMachine]:
    """Return a machine that interleaves prefill, decode, checkpoint, finish, retraction, purge and flush.

    It checks three things. A request that has read a wrong or foreign byte has an incident. Without a fault,
    no request has one. And once faults are healed, every page is exactly one of free, cached and held, and
    the free pages are zero.
    """

    class Machine(RuleBasedStateMachine):
        @initialize(cast=strategies.casts(policy), page_size=strategies.page_sizes())
        def start(self, cast: list[Identity], page_size: int) -> None:
            self.cast = cast
            self.harness = harness_for(policy, cast, guarded, page_size=page_size)
            self.unjudged: list[Any] = []
            self.fault: tuple[str, int] | None = None
            self.ever_faulted = self.unhealed = self.unseen = False

        @property
        def rig(self) -> OracleHarness:
            """The harness, under the name that subclasses of the first release use."""
            return self.harness

        @rule(place=_PICK, prompt=strategies.prompts(), checkpoint=st.booleans())
        def prefill(self, place: int, prompt: list[int], checkpoint: bool) -> None:
            req = self.harness.request(self.cast[place % len(self.cast)].namespace(policy), prompt)
            if self._step(req, self.harness.prefill(req)) and checkpoint:
                self.harness.checkpoint(req)

        @precondition(lambda self: self.harness.running)
        @rule(pick=_PICK, token=st.integers(1, 2))
        def decode(self, pick: int, token: int) -> None:
            req = self._running(pick)
            if not self._step(req, self.harness.decode(req, token)):
                self.harness.retract(req)

        @precondition(lambda self: self.harness.running)
        @rule(pick=_PICK)
        def finish(self, pick: int) -> None:
            self.harness.finish(self._running(pick))

        @precondition(lambda self: self.harness.running)
        @rule(pick=_PICK)
        def retract_and_readmit(self, pick: int) -> None:
            req = self._running(pick)
            self.harness.retract(req)
            self._step(req, self.harness.prefill(req))

        @precondition(lambda self: guarded)
        @rule(place=_PICK)
        def purge(self, place: int) -> None:
            self.harness.cache.purge([policy.tenant(self.cast[place % len(self.cast)].tenant).share])

        @precondition(lambda self: not self.harness.running and not self.unhealed)
        @rule()
        def flush(self) -> None:
            self.harness.flush()
            self.harness.between_steps()

        @precondition(lambda self: faults)
        @rule(kind=st.sampled_from(_FAULTS), pick=_PICK)
        def arm(self, kind: str, pick: int) -> None:
            self.fault = kind, pick

        @rule()
        def deliver(self) -> None:
            """Read the results, as the scheduler does before it sends them."""
            if self.harness.guard is not None:
                self.harness.guard.settle_result(self.harness.guard.last_step)
            for req in self.unjudged:
                failed = guarded and req.kvguard.incident is not None
                require(failed or not req.read_foreign, "a request read another namespace's KV unnoticed")
                require(failed or not req.read_wrong, "a request read wrong KV unnoticed")
                require(self.ever_faulted or not failed, "a request failed without a fault")
                if failed and req in self.harness.running:
                    self.harness.finish(req)
            self.unjudged.clear()
            self.harness.between_steps()

        @rule()
        def go_idle(self) -> None:
            self.deliver()
            while self.harness.running:
                self.harness.finish(self.harness.running[0])
            if self.unseen and guarded:
                # A row that goes wrong after its last gate is cached as it is. That shows only when the
                # entry is adopted or evicted, so here it is evicted.
                self.harness.between_steps()
                self.harness.cache.make_room(strategies.POOL_TOKENS)
            self.harness.between_steps()
            self.harness.between_steps()  # a public prefix may have been computed anew
            self.unhealed = self.unseen = False

        @invariant()
        def every_page_is_in_one_place(self) -> None:
            if self.unhealed:
                return
            held = [
                self.harness.row(r)[r.kv.cache_protected_len : r.kv.kv_committed_len]
                for r in self.harness.running
            ]
            counts = census(self.harness.cache, held)
            require(not counts["twice"] and not counts["lost"], f"pages are lost or listed twice: {counts}")
            require(not (policy.guard.scrub and counts["residue"]), f"free pages hold bytes: {counts}")

        def teardown(self) -> None:
            if hasattr(self, "harness"):
                self.go_idle()
                self.every_page_is_in_one_place()

        def _running(self, pick: int) -> Any:
            return self.harness.running[pick % len(self.harness.running)]

        def _step(self, req: Any, slots: torch.Tensor | None) -> bool:
            if slots is None:
                return False
            fault, self.fault = self.fault, None
            if fault is not None:
                self.ever_faulted = self.unhealed = True
            if fault is not None and fault[0] != "row after gate":
                _strike(self.harness, req, slots, *fault)
            self.harness.gate(req, slots)
            self.harness.forward(req, slots)
            if fault is not None and fault[0] == "row after gate":
                _strike(self.harness, req, slots, "another's page", fault[1])
                self.unseen = True
            self.unjudged.append(req)
            return True

    return Machine


def _strike(harness: OracleHarness, req: Any, slots: torch.Tensor, kind: str, pick: int) -> None:
    row, length, size = harness.row(req), req.kv.kv_committed_len, harness.page_size
    at = pick % length
    taken = set(range(1, harness.allocator.size // size + 1)) - set(
        harness.allocator.get_all_free_pages().tolist()
    )
    page = sorted(taken)[pick % len(taken)]
    match kind:
        case "another's page":
            row[at] = page * size + at % size
        case "swap":
            row[[at, length - 1]] = row[[length - 1, at]]
        case "index":
            row[at] = (-1, 0, 10**6)[pick % 3]
        case "write":
            slots[-1] = page * size + (length - 1) % size
        case "handed out":
            slots[-1] = row[length - 1] = page * size + (length - 1) % size
        case "freed" | "freed twice":
            for _ in range(1 + (kind == "freed twice")):
                harness.allocator.free_page_ids(torch.tensor([page]))
