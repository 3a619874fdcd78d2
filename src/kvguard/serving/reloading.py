"""Puts a changed policy file in force, in the HTTP process and in the schedulers.

Most changes are accepted at once. Some are first offered to the schedulers, which may be unable to follow or
must erase a cache: a higher reservation, other public prefixes, `on_violation = "log"`, and a removed
tenant's id for a new tenant. Whatever a file tightens, such as a revoked key, takes effect even if the file
as a whole is refused.
"""

import asyncio
import contextvars
import dataclasses
import logging
import time
from collections.abc import Coroutine
from typing import NamedTuple, TypeVar

from kvguard.errors import PolicyError
from kvguard.events import EventLog
from kvguard.policy import Policy, PolicyWatcher
from kvguard.serving.background import in_background
from kvguard.serving.identity.hook import load_identity_hook
from kvguard.serving.identity.key_sets import check_key_file, key_set_of
from kvguard.serving.tenancy import Tenancy
from kvguard.serving.usage_log import check_usage_log

POLL_SECONDS = 0.5
SCHEDULER_SECONDS = 1.5
"""How long a reload waits for the schedulers' consent. A revocation cannot wait for a stuck one."""

logger = logging.getLogger(__name__)
T = TypeVar("T")


class _Offer(NamedTuple):
    policy: Policy
    consent: "asyncio.Task[None]"


class Reloader:
    def __init__(self, tenancy: Tenancy, settle: float = 1.0) -> None:
        self.error: str | None = None
        """Why the file on disk is not in force."""
        self._tenancy = tenancy
        self.watcher = PolicyWatcher(tenancy.policy, settle, self._vet)
        self._offer: _Offer | None = None
        self._hook = tenancy.identity_hook
        self._vetted = tenancy.policy, tenancy.identity_hook, tenancy.usage.events
        self._telling = asyncio.Lock()
        self._polled_at = time.monotonic()
        self._polling = asyncio.Lock()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            self.spawn(self._run())

    async def catch_up(self) -> None:
        """An Engine's event loop does not run between calls, so a call first polls if that is overdue."""
        self.start()
        if time.monotonic() - self._polled_at > 2 * POLL_SECONDS:
            await self.poll()

    def spawn(self, work: Coroutine[object, None, T]) -> asyncio.Task[T]:
        """Run `work` as a task that belongs to no request, so that no client or timeout cancels it.

        If a command to the schedulers were cancelled, its late reply would be taken for the next one's.
        """
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tenancy.schedulers.keep(task)
        return task

    async def _run(self) -> None:
        # The schedulers read the file at their own start, and it may have changed since.
        self.spawn(self._tell_schedulers())
        while True:
            await asyncio.sleep(self.watcher.pause(POLL_SECONDS))
            try:
                if (keys := key_set_of(self._tenancy.policy)) is not None:
                    keys.refresh()
                self._tenancy.follow_purges()
                self._tenancy.usage.publish()
                await self.poll()
            except Exception as error:
                # If this loop died, no later revocation would take effect.
                logger.exception("kvguard: watching the policy failed")
                self.error = f"watching the policy failed: {type(error).__name__}"

    async def poll(self) -> None:
        async with self._polling:
            try:
                if (policy := await in_background(self.watcher.offer)) is not None:
                    await self._consider(policy)
            except PolicyError as error:
                self._offer = None
                await self._enforce(error)
            if self._offer is not None and self._offer.consent.done():
                offer, self._offer = self._offer, None
                await self._decide(offer)
            self._erase_departed()
            self._polled_at = time.monotonic()

    def _vet(self, policy: Policy) -> None:
        """Raise PolicyError if the hook or a file is unusable. Hook and event log are kept for `_accept`."""
        check_key_file(policy)
        check_usage_log(policy)
        self._vetted = policy, load_identity_hook(policy), EventLog(policy.event_log)

    async def _consider(self, policy: Policy) -> None:
        """Until the schedulers consent, only what the file tightens applies, so there is nothing to undo."""
        self._offer = None
        reserves_more = await in_background(_reserves_more, self.watcher.policy, policy)
        _, reused = await in_background(self.watcher.departures.reused_by, policy)
        if not (reserves_more or reused or _needs_a_model(self.watcher.policy, policy)):
            await self._accept(policy)
            return
        self._offer = _Offer(policy, self.spawn(self._prepare(policy, reused)))
        await asyncio.wait([self._offer.consent], timeout=SCHEDULER_SECONDS)
        if not self._offer.consent.done():
            await in_background(self.watcher.take_tightenings, policy.content)
            await self._enforce()

    async def _prepare(self, policy: Policy, reused: set[str]) -> None:
        """Ask the schedulers' consent. Raises PolicyError if a replica cannot follow.

        The first message changes nothing. Only once all replicas have consented does a second one erase the
        `reused` caches, which new tenants must not inherit.
        """
        schedulers, watcher = self._tenancy.schedulers, self.watcher
        async with self._telling:
            await schedulers.try_out(policy)
            if reused and self._offer is not None and self._offer.policy is policy:
                erasing = watcher.departures.for_schedulers(watcher.policy, policy, reused)
                await schedulers.reload(dataclasses.replace(erasing, public_prefixes=policy.public_prefixes))

    async def _decide(self, offer: _Offer) -> None:
        if (error := offer.consent.exception()) is None:
            await self._accept(offer.policy)
            return
        await in_background(self.watcher.refuse, offer.policy)
        if not isinstance(error, PolicyError):
            error = PolicyError(f"asking the schedulers failed: {type(error).__name__}")
        await self._enforce(error)

    async def _accept(self, policy: Policy) -> None:
        tenancy = self._tenancy
        newcomers, _ = await in_background(self.watcher.departures.reused_by, policy)
        tenancy.erase(newcomers)
        await in_background(self.watcher.accept, policy)
        if self._vetted[0] is policy:
            _, self._hook, tenancy.usage.events = self._vetted
        self.error = None
        tenancy.usage.counts["reloads", ""] += 1
        tenancy.usage.events.write("reload", fingerprint=policy.fingerprint, tenants=len(policy.tenants))
        await self._enforce()

    async def _enforce(self, error: PolicyError | None = None) -> None:
        """Apply the watcher's policy here, and send it to the schedulers.

        They are told after a refusal too, since the refused file may have tightened what they enforce.
        """
        tenancy, policy = self._tenancy, self.watcher.policy
        if policy is not tenancy.policy:
            tenancy.adopt(policy, self._hook if policy.identity_hook else None)
        if error is not None:
            self._fail(error)
        waiting = self._telling.locked()
        told = self.spawn(self._tell_schedulers())
        if not waiting:
            await asyncio.wait([told], timeout=POLL_SECONDS)

    async def _tell_schedulers(self) -> None:
        async with self._telling:
            try:
                policy = self.watcher.departures.for_schedulers(self.watcher.policy)
                await self._tenancy.schedulers.reload(policy)
            except PolicyError as error:
                self._fail(error)

    def _erase_departed(self) -> None:
        """Erase removed tenants whose grace period is over, but only while the file on disk is in force."""
        departures = self.watcher.departures
        if self.watcher.failing or self._offer is not None:
            departures.postpone()
            return
        identities, caches = departures.expire()
        self._tenancy.erase(identities)
        if caches:
            self.spawn(self._tell_schedulers())

    def _fail(self, error: PolicyError) -> None:
        self.error = str(error)
        self._tenancy.usage.counts["reload_failures", ""] += 1
        self._tenancy.usage.events.write("reload_failed", error=self.error, tightened=self.watcher.tightened)
        logger.error(
            "kvguard: the changed policy is not in force, apart from what it tightens: %s", self.error
        )


def _reserves_more(old: Policy, new: Policy) -> bool:
    present = old.shares
    return any(
        settings.reserved_tokens > (present[share].reserved_tokens if share in present else 0)
        for share, settings in new.shares.items()
        if settings.reserved_tokens
    )


def _needs_a_model(old: Policy, new: Policy) -> bool:
    """Whether only a scheduler can tell if the change is possible."""
    stops_enforcing = (old.guard.on_violation, new.guard.on_violation) == ("abort", "log")
    return stops_enforcing or new.public_prefixes != old.public_prefixes
