"""What must hold before any SGLang process serves: its version, its names, its flags and every hook."""

import os
import sys
from typing import Any

from kvguard.errors import KvguardError
from kvguard.policy import Policy
from kvguard.sglang import contract, contract_check, cpu, versions
from kvguard.sglang.features.disaggregation.hooks import HOOKS as DISAGGREGATION_HOOKS
from kvguard.sglang.features.disaggregation.nixl import HOOKS as NIXL_HOOKS
from kvguard.sglang.features.disaggregation.offered import HOOKS as OFFER_HOOKS
from kvguard.sglang.features.grpc.hooks import HOOKS as GRPC_HOOKS
from kvguard.sglang.features.hicache.hooks import HOOKS as HICACHE_HOOKS
from kvguard.sglang.features.hicache.mooncake_store import HOOKS as MOONCAKE_STORE_HOOKS
from kvguard.sglang.features.pipeline.hooks import HOOKS as PIPELINE_HOOKS
from kvguard.sglang.features.replicas.hooks import HOOKS as REPLICA_HOOKS
from kvguard.sglang.features.sparse.hooks import HOOKS as SPARSE_HOOKS
from kvguard.sglang.features.speculation.hooks import HOOKS as SPECULATION_HOOKS
from kvguard.sglang.features.states.drafts import HOOKS as DRAFT_STATE_HOOKS
from kvguard.sglang.features.states.sessions import HOOKS as SESSION_STATE_HOOKS
from kvguard.sglang.features.states.warm_ups import HOOKS as WARM_UP_HOOKS
from kvguard.sglang.features.windows.sliding import HOOKS as WINDOW_HOOKS
from kvguard.sglang.flags import features
from kvguard.sglang.flags.launch import is_from_command_line
from kvguard.sglang.flags.obstacle import refuse
from kvguard.sglang.hooks import Hook, attach, verify
from kvguard.sglang.http.generate import HOOKS as GENERATE_HOOKS
from kvguard.sglang.http.hooks import HOOKS as HTTP_HOOKS
from kvguard.sglang.http.media import HOOKS as MEDIA_HOOKS
from kvguard.sglang.http.patterns import HOOKS as PATTERN_CHECK_HOOKS
from kvguard.sglang.logs import HOOKS as LOG_HOOKS
from kvguard.sglang.preflight.report import judge
from kvguard.sglang.runtime import runtime_of
from kvguard.sglang.scheduler.caches import HOOKS as CACHE_HOOKS
from kvguard.sglang.scheduler.fairness import HOOKS as FAIRNESS_HOOKS
from kvguard.sglang.scheduler.grammars import HOOKS as GRAMMAR_HOOKS
from kvguard.sglang.scheduler.hooks import HOOKS as SCHEDULER_HOOKS
from kvguard.sglang.scheduler.outputs import HOOKS as OUTPUT_HOOKS
from kvguard.sglang.scheduler.patterns import HOOKS as PATTERN_HOOKS
from kvguard.sglang.scheduler.sessions import HOOKS as SESSION_HOOKS
from kvguard.sglang.scheduler.watched import HOOKS as WATCH_HOOKS

_REFUSED = 2
"""The exit code of a refused start, as of any wrong call."""


def attach_all() -> None:
    attach(*_ALL)


def check(server_args: Any) -> None:
    check_sglang()
    refuse(judge(server_args, _policy()).obstacles)
    verify(*_ALL)


def check_sglang() -> None:
    versions.check_version()
    contract_check.verify((*contract.GUARD, *(contract.CPU_PLATFORM if cpu.is_selected() else ())))


def _policy() -> Policy:
    return Policy.load(os.environ["KVGUARD_POLICY"])


def _resolve_once(original: Hook, server_args: Any) -> None:
    """A command line is checked here, before SGLang picks a launcher: not all of them check the arguments."""
    is_first = not getattr(server_args, "_resolution_finished", False)
    original(server_args)
    if is_first and is_from_command_line(server_args):
        try:
            check(server_args)
        except KvguardError as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(_REFUSED) from None


def _check_server_args(original: Hook, server_args: Any) -> None:
    """In the launching process, so that an Engine too is refused before any model is loaded."""
    check(server_args)
    original(server_args)


def _init_scheduler(original: Hook, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    """Again in each scheduler, which some launchers start without the checks above."""
    check_sglang()
    features.check(server_args, _policy().guard.check_pages)
    verify(*_ALL)
    original(scheduler, server_args, *args, **kwargs)  # which has the real pools checked
    # SGLang settles some arguments only while it loads the model, and the policy has been read again.
    features.check(server_args, runtime_of(scheduler).guard is not None)
    versions.check_scheduler(scheduler)


def _init_tokenizer_manager(original: Hook, *args: Any, **kwargs: Any) -> None:
    """And in each HTTP worker and each Engine."""
    check_sglang()
    original(*args, **kwargs)


_ALL: tuple[dict[str, Hook], ...] = (
    HTTP_HOOKS,
    CACHE_HOOKS,
    GENERATE_HOOKS,
    SPECULATION_HOOKS,  # inside the scheduler's
    DRAFT_STATE_HOOKS,
    SCHEDULER_HOOKS,
    OUTPUT_HOOKS,
    WARM_UP_HOOKS,  # inside those of fair service
    FAIRNESS_HOOKS,
    SESSION_STATE_HOOKS,  # outside those of fair service
    WINDOW_HOOKS,
    PATTERN_CHECK_HOOKS,
    WATCH_HOOKS,
    PATTERN_HOOKS,
    GRAMMAR_HOOKS,
    MEDIA_HOOKS,
    LOG_HOOKS,
    SESSION_HOOKS,
    REPLICA_HOOKS,
    SPARSE_HOOKS,
    GRPC_HOOKS,
    HICACHE_HOOKS,
    MOONCAKE_STORE_HOOKS,
    DISAGGREGATION_HOOKS,
    NIXL_HOOKS,
    OFFER_HOOKS,
    PIPELINE_HOOKS,  # outside the scheduler's
    {
        "sglang.srt.server_args.ServerArgs.resolve_once": _resolve_once,
        "sglang.srt.server_args.ServerArgs.check_server_args": _check_server_args,
        "sglang.srt.managers.scheduler.Scheduler.__init__": _init_scheduler,
        "sglang.srt.managers.tokenizer_manager.TokenizerManager.__init__": _init_tokenizer_manager,
    },
)
