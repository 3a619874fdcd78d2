"""Puts a changed policy file in force, in the front and in the schedulers."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from kvguard.errors import PolicyError
from kvguard.events import EventLog
from kvguard.policy import Policy, PolicyWatcher
from kvguard.sglang import control
from kvguard.sglang.front.callers import load_identity_hook
from kvguard.sglang.front.state import Front

POLL_SECONDS = 0.5
SCHEDULER_SECONDS = 1.5
"""How long a reload waits for the schedulers' consent. A revocation cannot wait for a stuck one."""

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Reloader:
    def __init__(self, front: Front) -> None:
        self.error: str | None = None
        """Why the file on disk is not in force."""
        self._front = front
        self._watcher = PolicyWatcher(front.policy)
        self._polled_at = time.monotonic()
        self._polling = asyncio.Lock()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            self.spawn(self._run())

    async def catch_up(self) -> None:
        """An Engine's loop stands still between calls, so there each call may have to look first."""
        self.start()
        if time.monotonic() - self._polled_at > 2 * POLL_SECONDS:
            await self._poll()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Never cancel a command to the schedulers: its late reply would be taken for the next one's."""
        task = asyncio.create_task(work, context=contextvars.Context())
        tasks = self._front.manager.asyncio_tasks
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    async def _run(self) -> None:
        # The schedulers read the file at their own start, and it may have changed since.
        self.spawn(self._tell_schedulers(self._front.policy))
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                self._front.follow_purges()
                self._front.usage.publish()
                await self._poll()
            except Exception as error:
                # If this loop died, no later revocation would take effect.
                logger.exception("kvguard: watching the policy failed")
                self.error = f"watching the policy failed: {type(error).__name__}"

    async def _poll(self) -> None:
        async with self._polling:
            try:
                if (policy := await asyncio.to_thread(self._watcher.poll)) is not None:
                    await self._take(policy)
            except PolicyError as error:
                self._fail(error)
            self._polled_at = time.monotonic()

    async def _take(self, policy: Policy) -> None:
        identity_hook = await asyncio.to_thread(load_identity_hook, policy)
        events = EventLog(policy.event_log)
        self.error = None
        consent = self.spawn(self._tell_schedulers(policy))
        await asyncio.wait([consent], timeout=SCHEDULER_SECONDS)
        if consent.done() and not consent.result():
            return
        self._front.adopt(policy, identity_hook, events)
        self._front.usage.counts["reloads", ""] += 1
        self._front.usage.events.write("reload", fingerprint=policy.fingerprint, tenants=len(policy.tenants))

    async def _tell_schedulers(self, policy: Policy) -> bool:
        try:
            await control.reload(self._front.manager, policy)
        except PolicyError as error:
            self._fail(error)
            return False
        return True

    def _fail(self, error: PolicyError) -> None:
        self.error = str(error)
        self._front.usage.counts["reload_failures", ""] += 1
        self._front.usage.events.write("reload_failed", error=self.error)
        logger.error("kvguard: the changed policy is not in force: %s", self.error)
