"""One call of the model, with all its batch items and samples. An HTTP request may make several."""

import asyncio
import time
from collections.abc import Container, Iterable

from kvguard.policy import Tenant
from kvguard.serving.fairness.limits import Lease
from kvguard.serving.identity.context import RequestContext
from kvguard.serving.identity.handles import Handles
from kvguard.serving.refusals import Refusal
from kvguard.serving.tally import CLIENT_LEFT, Tally
from kvguard.serving.tenancy import Tenancy
from kvguard.serving.usage import label

ENGINE_ROUTE = "(engine)"
_TURN_SECONDS = 0.005


class ModelCall:
    """The engine's adapter calls `begin`, then `ticket` for each sequence, and always `finish`."""

    def __init__(self, tenancy: Tenancy, context: RequestContext) -> None:
        self.tenancy, self.context = tenancy, context
        self.handles = Handles(tenancy.policy.keyring, context)
        self._label = "" if context.tenant is None else label(context.tenant)
        self._rids: list[str] = []
        self._lease: Lease | None = None
        self._busy_since = time.monotonic()
        self._own_tally: Tally | None = None
        """An Engine call's. An HTTP request's is released with its reply."""
        if context.route is None:
            self._own_tally = context.tally = tenancy.usage.tally(context.tenant, ENGINE_ROUTE)

    def raise_if_ended(self) -> None:
        """A reload or a purge can end the request whenever it awaits something."""
        self.tenancy.follow_purges()
        if self.context.refusal is not None:
            raise self.context.refusal.copy()

    def check_adapters(self, adapters: Iterable[object], loaded: Container[str]) -> None:
        """An adapter that is not the tenant's looks like one that is not loaded."""
        allowed = () if self.context.tenant is None else self.context.tenant.lora_adapters
        if not all(isinstance(name, str) and name in allowed and name in loaded for name in adapters):
            raise Refusal("adapter_refused", "this tenant has no such LoRA adapter")

    def begin(self, tenant: Tenant, client_rids: Iterable[object], sequences: int) -> list[str]:
        """Count the sequences against `max_running_requests`, and return the server ids. Raises Refusal."""
        rids = [self.handles.request(rid) for rid in client_rids]
        self._lease = self.tenancy.limits.take(tenant, sequences, rids)
        # Only after the limit has passed. A refusal aborts the context's ids, and one of these may belong
        # to a request of the same holder that is still running.
        self._own(rids)
        self.tenancy.usage.counts["requests", self._label] += sequences
        self.tenancy.usage.counts["running", self._label] += sequences
        if self.context.tally is not None:
            self.context.tally.unfinished += sequences
        return rids

    def add_sample(self, client_rid: object) -> str:
        """Return the server id of a sequence that `begin` counted, but that had no id yet."""
        rid = self.handles.request(client_rid)
        self._own([rid])
        return rid

    def ticket(self, client_salt: str | None) -> tuple[str, str]:
        """Return one sequence's salt and ticket, under the policy that is in force at this moment."""
        self.raise_if_ended()
        return self.tenancy.tickets.issue(self.context.tenant, self.context.user, client_salt)

    async def take_turns(self) -> None:
        """Let the event loop serve others now and then, while a long batch is tokenized and sent."""
        if time.monotonic() - self._busy_since > _TURN_SECONDS:
            await asyncio.sleep(0)
            self._busy_since = time.monotonic()
            self.raise_if_ended()

    def count_tokens(self, prompt: int, cached: int) -> None:
        self.tenancy.usage.counts["prompt_tokens", self._label] += prompt
        self.tenancy.usage.counts["cached_tokens", self._label] += cached

    def note_error(self, error: Exception) -> None:
        """Give an Engine call the status that it would have had over HTTP."""
        if self._own_tally is not None:
            otherwise = 400 if isinstance(error, ValueError) else 500
            self._own_tally.status = error.status_code if isinstance(error, Refusal) else otherwise

    def finish(self) -> None:
        """Give back what `begin` and `add_sample` took. A second call does nothing."""
        self.context.rids.difference_update(self._rids)
        self._rids.clear()
        if (lease := self._lease) is not None:
            self._lease = None
            self.tenancy.limits.give_back(lease)
            self.tenancy.usage.counts["running", self._label] -= lease.count
        if (tally := self._own_tally) is not None:
            self._own_tally = None
            if tally.unfinished and tally.status == 200:
                tally.status = CLIENT_LEFT
            tally.release()

    def _own(self, rids: list[str]) -> None:
        self._rids += rids
        self.context.rids.update(rids)
