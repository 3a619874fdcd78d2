"""Compiling tenants' grammars: tried in a sandbox first, and on threads that no tenant can take all of."""

import collections
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import xgrammar

from kvguard.serving.fairness.sandbox import Sandbox

MAX_COMPILE_BYTES = 4 * 2**30
MAX_FIRST_STEP_SECONDS = 1.0

_sandboxed: dict[str, Any] = {}
"""Filled only in the sandbox."""


class TriedCompiler:
    """Stands in for XGrammar's compiler, which cannot be interrupted and may crash the whole process."""

    def __init__(
        self,
        compiler: xgrammar.GrammarCompiler,
        tokenizer_info: xgrammar.TokenizerInfo,
        sandbox: Sandbox,
        seconds: float,
    ) -> None:
        self._compiler, self._sandbox, self._seconds = compiler, sandbox, seconds
        self._tokenizer_info = tokenizer_info
        self._lock = threading.Lock()
        self._prepared = False

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._compiler, name)
        return functools.partial(self._compile, name) if name.startswith("compile_") else method

    def _compile(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if not self._prepared:
                vocabulary = self._tokenizer_info.serialize_json()
                self._prepared = self._sandbox.prepare(functools.partial(_load, vocabulary))
        trial = functools.partial(_try, method, args, kwargs)
        if not self._sandbox.survives(trial, self._seconds, MAX_COMPILE_BYTES):
            # Not a RuntimeError, after which SGLang would log the grammar, or try it in another syntax.
            raise ValueError(
                f"it crashes the compiler, or needs more than {self._seconds:g} seconds or "
                f"{MAX_COMPILE_BYTES >> 30} GiB to compile, or {MAX_FIRST_STEP_SECONDS:g} second for a token"
            )
        return getattr(self._compiler, method)(*args, **kwargs)


def _load(vocabulary: str) -> None:
    _sandboxed["info"] = xgrammar.TokenizerInfo.deserialize_json(vocabulary)
    _sandboxed["mask"] = xgrammar.allocate_token_bitmask(1, _sandboxed["info"].vocab_size)


def _try(method: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    compiler = xgrammar.GrammarCompiler(_sandboxed["info"], cache_enabled=False)
    try:
        compiled = getattr(compiler, method)(*args, **kwargs)
    except Exception as error:
        if isinstance(error, MemoryError) or "bad_alloc" in str(error) or "Resource" in str(error)[:64]:
            raise  # only the sandbox's limit stopped it
        return  # the real compiler gives the same error, to the client
    signal.setitimer(signal.ITIMER_PROF, MAX_FIRST_STEP_SECONDS)
    xgrammar.GrammarMatcher(compiled).fill_next_token_bitmask(_sandboxed["mask"])


class Lanes:
    """Threads at a low priority. A tenant's jobs beyond `each` wait for its own to end."""

    def __init__(self, total: int, each: int) -> None:
        self._pool = ThreadPoolExecutor(total, "kvguard-grammar", initializer=_yield_to_scheduler)
        self._each = each
        self._lock = threading.Lock()
        self._waiting: dict[str, collections.deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._running: collections.Counter[str] = collections.Counter()

    def submit(self, tenant: str, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._waiting.setdefault(tenant, collections.deque()).append((future, work))
            if self._running[tenant] < self._each:
                self._running[tenant] += 1
                self._pool.submit(self._run_next, tenant)
        return future

    def _run_next(self, tenant: str) -> None:
        with self._lock:
            if not self._waiting[tenant]:
                self._running[tenant] -= 1
                if not self._running[tenant]:
                    del self._running[tenant], self._waiting[tenant]
                return
            future, work = self._waiting[tenant].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        # To the back of the line, so that tenants take turns when all threads are busy.
        self._pool.submit(self._run_next, tenant)


def _yield_to_scheduler() -> None:
    """On Linux, `nice` applies only to the calling thread and to the threads that it starts."""
    with contextlib.suppress(OSError):
        os.nice(10)
