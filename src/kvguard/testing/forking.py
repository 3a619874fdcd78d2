"""SGLang's launcher, with its processes forked and not spawned.

Each spawned process imports SGLang again, which is more than half the cost of a start. CUDA cannot be forked.
"""

import functools
import itertools
import multiprocessing
import os
import runpy
import sys
import types
from collections import Counter


def _shorten_patching() -> None:
    """For each hook, SGLang searches every module for other names of the target, which adds up to seconds.

    One count of all that modules name shows which targets have no other name, and need no search.
    """
    from sglang.srt.plugins import hook_registry

    search = hook_registry._propagate_patch

    @functools.lru_cache(maxsize=1)
    def names(_modules_loaded: int) -> Counter[int]:
        modules = (module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType))
        return Counter(map(id, itertools.chain.from_iterable(vars(module).values() for module in modules)))

    def search_if_named(original: object, wrapped: object, holder: object) -> int:
        if not names(len(sys.modules))[id(original)]:
            return 0
        return int(search(original, wrapped, holder))

    hook_registry._propagate_patch = search_if_named


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None  # SGLang would force "spawn"
    if os.environ.get("TRITON_INTERPRET") == "1":
        from kvguard_kernels.testing.interpreter import repair

        repair()
    _shorten_patching()
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
