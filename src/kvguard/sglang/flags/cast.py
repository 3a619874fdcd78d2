"""The variable with which a prefill server is told the type of its decode servers' pages."""

import os

from kvguard.sglang.flags.features import Settings

VARIABLE = "KVGUARD_DECODE_KV_CACHE_DTYPE"


def wanted(setting: Settings) -> str | None:
    """Return the type of KV to which this server must cast, if any."""
    name = os.environ.get(VARIABLE)
    casts = name and setting("disaggregation_mode") == "prefill" and name != setting("kv_cache_dtype")
    return name if casts else None
