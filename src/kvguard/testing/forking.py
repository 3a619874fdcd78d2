"""SGLang's launcher, with its processes forked and not spawned.

Each spawned process imports SGLang again, which is more than half the cost of a start. CUDA cannot be forked.
"""

import multiprocessing
import os
import runpy

if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None  # SGLang would force "spawn"
    if os.environ.get("TRITON_INTERPRET") == "1":
        from kvguard_kernels.testing.interpreter import repair

        repair()
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
