"""HiCache under guard: the host tier, and encrypted storage behind it."""

from kvguard.sglang.features.hicache.hybrid_cache import HybridRadixCache
from kvguard.sglang.features.hicache.radix_cache import TieredRadixCache
from kvguard.sglang.features.hicache.tiers import Tiers
from kvguard.sglang.flags.features import Settings
from kvguard.sglang.runtime import Runtime

__all__ = ["HybridRadixCache", "TieredRadixCache", "install"]


def install(runtime: Runtime, setting: Settings) -> None:
    """Call once SGLang has built the host pool and the storage backend, and before any request."""
    if isinstance(runtime.cache, TieredRadixCache):
        runtime.cache.tree_core.tiers = tiers = Tiers(runtime, setting)
        runtime.cache.is_built = True
        runtime.add_feature(tiers)
