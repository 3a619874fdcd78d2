"""KV events (`--kv-events-config`), which tell a router what each replica has cached."""

from kvguard.errors import UnguardedError
from kvguard.sglang import versions
from kvguard.sglang.features.kv_events.recorder import BlindRecorder
from kvguard.sglang.runtime import Runtime


def install(runtime: Runtime) -> None:
    """Replace the tree's recorder. Call this before any request."""
    cache, core = runtime.cache, runtime.cache.tree_core
    if versions.IS_1_0 and cache.storage_kv_events_enabled:
        raise UnguardedError("this storage backend publishes KV events of its own, which hold token ids")
    if core.kv_events.enabled:
        core.kv_events = recorder = BlindRecorder(core, runtime.policy.keyring)
        core.before_condemning = recorder.withdraw
        recorder.record_all_cleared()
