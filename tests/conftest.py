import os
import tempfile

import torch
from hypothesis import HealthCheck, settings

# Triton decides between compiling and interpreting when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("SGLANG_PLATFORM", "kvguard_cpu")

# A fork server outlives the run by a few minutes, so that the next run starts its servers quickly too.
os.environ.setdefault("KVGUARD_FORK_SERVERS", f"{tempfile.gettempdir()}/kvguard-fork-servers-{os.getuid()}")

_COMMON = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow], "database": None}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
