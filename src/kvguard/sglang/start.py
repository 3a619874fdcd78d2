"""What must hold before any SGLang process serves: its version, its names, its flags and every hook."""

import os
from typing import Any

from kvguard.policy import Policy
from kvguard.sglang import contract, contract_check, cpu, versions
from kvguard.sglang.features.disaggregation.hooks import HOOKS as DISAGGREGATION_HOOKS
from kvguard.sglang.features.hicache.hooks import HOOKS as HICACHE_HOOKS
from kvguard.sglang.features.replicas.hooks import HOOKS as REPLICA_HOOKS
from kvguard.sglang.features.speculation.hooks import HOOKS as SPECULATION_HOOKS
from kvguard.sglang.flags import features
from kvguard.sglang.hooks import Hook, attach, verify
from kvguard.sglang.http.generate import HOOKS as GENERATE_HOOKS
from kvguard.sglang.http.hooks import HOOKS as HTTP_HOOKS
from kvguard.sglang.http.media import HOOKS as MEDIA_HOOKS
from kvguard.sglang.http.patterns import HOOKS as PATTERN_CHECK_HOOKS
from kvguard.sglang.logs import HOOKS as LOG_HOOKS
from kvguard.sglang.scheduler.caches import HOOKS as CACHE_HOOKS
from kvguard.sglang.scheduler.fairness import HOOKS as FAIRNESS_HOOKS
from kvguard.sglang.scheduler.grammars import HOOKS as GRAMMAR_HOOKS
from kvguard.sglang.scheduler.hooks import HOOKS as SCHEDULER_HOOKS
from kvguard.sglang.scheduler.outputs import HOOKS as OUTPUT_HOOKS
from kvguard.sglang.scheduler.patterns import HOOKS as PATTERN_HOOKS
from kvguard.sglang.scheduler.sessions import HOOKS as SESSION_HOOKS


def attach_all() -> None:
    attach(*_ALL)


def check(server_args: Any) -> None:
    check_sglang()
    features.check(server_args)
    verify(*_ALL)


def check_sglang() -> None:
    versions.check_version()
    contract_check.verify((*contract.GUARD, *(contract.CPU_PLATFORM if cpu.is_selected() else ())))


def _check_server_args(original: Hook, server_args: Any) -> None:
    """In the launching process, so that a refusal comes before any model is loaded."""
    check(server_args)
    Policy.load(os.environ["KVGUARD_POLICY"])
    original(server_args)


def _init_scheduler(original: Hook, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    """Again in each scheduler, which some launchers start without the check above."""
    check(server_args)
    original(scheduler, server_args, *args, **kwargs)
    features.check(server_args)  # SGLang settles some arguments only while it loads the model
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
    SCHEDULER_HOOKS,
    OUTPUT_HOOKS,
    FAIRNESS_HOOKS,
    PATTERN_CHECK_HOOKS,
    PATTERN_HOOKS,
    GRAMMAR_HOOKS,
    MEDIA_HOOKS,
    LOG_HOOKS,
    SESSION_HOOKS,
    REPLICA_HOOKS,
    HICACHE_HOOKS,
    DISAGGREGATION_HOOKS,
    {
        "sglang.srt.server_args.ServerArgs.check_server_args": _check_server_args,
        "sglang.srt.managers.scheduler.Scheduler.__init__": _init_scheduler,
        "sglang.srt.managers.tokenizer_manager.TokenizerManager.__init__": _init_tokenizer_manager,
    },
)
