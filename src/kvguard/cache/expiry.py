"""Translates an idle time in seconds into the tree's own clock.

That clock is a counter of accesses. Sampling it at intervals saves reading the real time at each access.
"""

import bisect

TICK_SECONDS = 0.5


class IdleClock:
    def __init__(self) -> None:
        self._ticks: list[tuple[float, float]] = []

    def tick(self, now: float, counter: float, longest_ttl: float) -> None:
        """Record that every access counted below `counter` happened before `now`."""
        self._ticks.append((now, counter))
        needed = self._last_tick_before(now - longest_ttl)
        if needed > len(self._ticks) // 2:
            del self._ticks[:needed]

    def idle_below(self, ttl: float) -> float:
        """Return the count below which an access is at least `ttl` old, as of the last tick."""
        at = self._last_tick_before(self._ticks[-1][0] - ttl)
        return self._ticks[at][1] if at >= 0 else 0

    def _last_tick_before(self, time: float) -> int:
        return bisect.bisect_right(self._ticks, time, key=lambda tick: tick[0]) - 1
