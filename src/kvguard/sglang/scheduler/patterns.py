"""The scheduler matches `stop_regex` at every step. This bounds that time, and charges it to the tenant."""

import functools
import pkgutil
import re
import sys
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_parallel

from kvguard.pages.ranks import Ranks
from kvguard.policy.reading import collector_paused
from kvguard.serving.bounds.patterns import Pattern, PatternError
from kvguard.serving.fairness.allowance import Allowance
from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req
from kvguard.sglang.scheduler.watched import WATCHED
from kvguard.sglang.versions import IS_1_0

REQ = f"sglang.srt.managers.{'req' if IS_1_0 else 'schedule_batch'}.Req"
TOO_SLOW = "stop_regex takes too long to match: simplify it"

_FREE_SECONDS = 250e-6
_FREE_SECONDS_A_CHARACTER = 0.2e-6


class StopPatterns:
    """One scheduler's compiled stop patterns, and its tenants' allowances of matching time."""

    def __init__(self, ranks: Ranks, replicas_in_step: int = 1) -> None:
        self._ranks = ranks
        self._allowance = Allowance(burst=0.5, share=0.1 / replicas_in_step)  # one's stall is a stall of all
        self._compiled = functools.lru_cache(256)(lambda _salt, source: Pattern(source))

    def check(self, req: Req, sglangs_check: Callable[[], bool]) -> bool:
        """Run SGLang's check for a stop, with our search in place of its `re.search`."""
        namespace = req.kvguard.namespace
        # The request keeps its compiled patterns, so that a neighbour who fills the shared cache cannot force
        # it to compile them again.
        held = vars(req).setdefault("kvguard_patterns", {})

        def compiled(source: str) -> Pattern:
            if source not in held:
                held[source] = self._compiled(namespace.salt, source)
            pattern: Pattern = held[source]
            return pattern

        step = _Step(compiled, self._allowance.available(namespace.tenant))
        home: Any = sys.modules[pkgutil.resolve_name(REQ).__module__]
        theirs, home.re = home.re, step
        try:
            stops, failed = sglangs_check(), False
        except (TimeoutError, PatternError):
            stops, failed = False, True
        finally:
            home.re = theirs
        self._allowance.spend(namespace.tenant, step.excess)
        # Matching takes a different time on each rank. If one rank ends the request, all must.
        if not self._ranks.highest([int(failed)])[0]:
            return stops
        req.finished_reason = FINISH_ABORT(TOO_SLOW, HTTPStatus.BAD_REQUEST, "BadRequestError")
        req.finished_len = None
        return True


class _Step:
    """Stands in for the module `re` during one step of one request."""

    def __init__(self, compiled: Callable[[str], Pattern], available: float) -> None:
        self._compiled, self._available = compiled, available
        self._spent = self._free = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(re, name)

    @property
    def excess(self) -> float:
        return self._spent - self._free

    def search(self, source: str, text: str) -> bool | None:
        self._free = max(self._free, _FREE_SECONDS + _FREE_SECONDS_A_CHARACTER * len(text))
        with collector_paused():
            began = time.thread_time()
            try:
                found = self._compiled(source).search(text, began + self._available - self.excess)
            finally:
                self._spent += time.thread_time() - began
        if self.excess > self._available:
            raise TimeoutError
        return found or None


_patterns = StopPatterns(Ranks(None))


def _init_scheduler(original: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    global _patterns
    original(scheduler, *args, **kwargs)
    _patterns = StopPatterns(Ranks(scheduler.dp_tp_cpu_group), get_parallel().attn_dp_size)


def _check_str_based_finish(original: Hook, req: Any, *args: Any, **kwargs: Any) -> Any:
    if not req.sampling_params.stop_regex_strs:
        return original(req, *args, **kwargs)
    return _patterns.check(req, lambda: original(req, *args, **kwargs))


HOOKS: dict[str, Hook] = {
    "sglang.srt.managers.scheduler.Scheduler.__init__": _init_scheduler,
    f"{WATCHED}._check_str_based_finish": _check_str_based_finish,
}
