"""EAGLE on a CPU verifies its drafts greedily, whatever a request's temperature.

SGLang's own CPU build does the same. Its other way needs CUDA kernels, and would stop the scheduler here.
"""

from typing import Any

from kvguard.sglang.hooks import Hook


def _verify_uses_greedy(original: Hook, *, is_cpu: bool, **conditions: Any) -> Any:
    return original(is_cpu=True, **conditions)


HOOKS: dict[str, Hook] = {"sglang.srt.speculative.eagle_utils._verify_uses_greedy": _verify_uses_greedy}
