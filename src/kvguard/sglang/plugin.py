"""SGLang's entry point into kvguard. It runs in every SGLang process, before the server starts."""

import os
from typing import Any

from kvguard.errors import UnguardedError
from kvguard.sglang import cpu


def register() -> None:
    """Attach kvguard if `KVGUARD_POLICY` selects it. Otherwise only its backends' names are taken."""
    selected = bool(os.environ.get("KVGUARD_POLICY"))
    try:
        _register(selected)
    except Exception as error:
        if not selected and not cpu.is_selected():
            raise
        # SGLang logs and drops an Exception from a plugin, and would go on to serve unguarded.
        raise SystemExit(f"kvguard could not attach to SGLang: {error!r}") from error


def _register(selected: bool) -> None:
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    from kvguard.sglang.attention import registration
    from kvguard.sglang.names import BACKEND

    registration.register()
    if cpu.is_selected():
        from kvguard.sglang import contract, contract_check
        from kvguard.sglang.cpu import arguments, context_parallel, dspark, eagle, ranks, replay, transfers
        from kvguard.sglang.hooks import attach

        if not selected:  # with a policy, `start` lists these together with all other names
            contract_check.verify(contract.CPU_PLATFORM)
        parts = (transfers, arguments, context_parallel, dspark, eagle, ranks, replay)
        attach(*(part.HOOKS for part in parts))
    if selected:
        from kvguard.sglang import backend, start

        start.attach_all()
    # Last, so that the flag is unknown unless all before it has worked.
    register_radix_cache_backend(BACKEND, backend.create if selected else _refuse_without_policy)


def _refuse_without_policy(_: Any) -> None:
    raise UnguardedError("--radix-cache-backend kvguard needs KVGUARD_POLICY to name a policy file")
