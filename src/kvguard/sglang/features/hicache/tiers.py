"""HiCache's pools and copies."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName

from kvguard.errors import UnguardedError
from kvguard.pages.copies import Copy, DeviceNodes, HostNodes
from kvguard.pages.engine import Entry
from kvguard.sglang.features.hicache.eraser import Progress
from kvguard.sglang.features.hicache.host_checksums import HostChecksums
from kvguard.sglang.features.hicache.host_pool import HostPool
from kvguard.sglang.features.hicache.second_host_pools import SECOND_HOST_POOLS
from kvguard.sglang.features.hicache.storage import EncryptedStorage, context_of
from kvguard.sglang.features.windows.pool import WindowPool
from kvguard.sglang.flags.features import Settings
from kvguard.sglang.runtime import Feature, Runtime

NodeCopy = Copy[Sequence[Entry]]


class Tiers(Feature):
    """The host pools, the copies to and from them, and the storage behind them.

    Storage needs no tags: only confirmed nodes are stored, and a page that decrypts is the page that was
    stored. A check of `backup` or `load_back` covers every pool, so a hybrid's `second_backup` and
    `second_load_back` only tag their destinations.
    """

    def __init__(self, runtime: Runtime, setting: Settings) -> None:
        cache, policy, healer = runtime.cache, runtime.policy, runtime.healer
        self._group = cache.host_pool_group
        pools = [entry.host_pool for entry in self._group.entries]
        second = [kind for component, kind in SECOND_HOST_POOLS.items() if component in cache.components]
        known = 1 + len(second[:1])
        if len(pools) != known + len(cache.sidecar_pool_specs) or len(cache.components) != known:
            names = ", ".join(type(pool).__name__ for pool in pools)
            raise UnguardedError(
                f"kvguard guards HiCache for one KV pool, with windows or Mamba states, and not for {names}"
            )
        if second and cache.enable_storage:
            raise UnguardedError(f"the pages of {second[0].name} would be stored unencrypted")
        self.guard = runtime.guard
        check, scrub = healer is not None, policy.guard.scrub
        kinds: list[type[HostPool]] = [HostPool, *second]
        hosts = [kind(cache.tree_core, self._group.get_pool(kind.entry_name), check, scrub) for kind in kinds]
        self.host, self.hosts = hosts[0], {host.component: host for host in hosts}
        for spec in cache.sidecar_pool_specs:
            self.add_sidecar(spec)
        self.checksums = None
        if self.guard is not None and self.guard.byte_check is not None:
            self.checksums = HostChecksums(self.guard.byte_check, pools[0].page_num, pools[0].page_size)
        device, host = (DeviceNodes(healer), HostNodes(healer, hosts)) if healer else (None, None)
        self.backup: NodeCopy = runtime.add_copy("HiCache", device, host)
        self.load_back: NodeCopy = runtime.add_copy("HiCache", host, device)
        self.prefetch: NodeCopy = runtime.add_copy("HiCache", None, host)
        if second:
            device, host = (DeviceNodes(healer, 1), HostNodes(healer, hosts, 1)) if healer else (None, None)
            self.second_backup: NodeCopy = runtime.add_copy("HiCache", device, host)
            self.second_load_back: NodeCopy = runtime.add_copy("HiCache", host, device)
        if isinstance(windows := runtime.pools[-1], WindowPool):
            windows.is_copied_by_node = True
        self._ranks = runtime.ranks
        self.storage = None
        if cache.enable_storage:
            controller = cache.cache_controller
            self.storage = EncryptedStorage(controller, policy.keyring, context_of(setting, controller))

    def add_sidecar(self, spec: Any) -> None:
        """Take in a host pool whose pages are the first pool's, and so have its tags."""
        if spec.indices_from_pool != PoolName.KV:
            raise UnguardedError(
                f"kvguard cannot guard the host pool {spec.pool_name}, which has its own pages"
            )
        self.host.cover(self._group.get_pool(spec.pool_name))

    def wait_for_scrubs(self) -> None:
        for host in self.hosts.values():
            if host.host_scrubber is not None:
                host.host_scrubber.wait()

    def status(self) -> dict[str, int]:
        return {"storage_rejects": self._ranks.highest([self.storage.rejects])[0]} if self.storage else {}

    def purge_progress(self, shares: Sequence[str]) -> dict[str, Any]:
        if self.storage is None:
            return {}
        progress = Progress(*self._ranks.highest(self.storage.eraser.progress(shares)))
        return {
            "storage_busy": bool(progress.unfinished),
            "storage": None if progress.unfinished or progress.unrecorded else _receipt(progress),
        }


def _receipt(progress: Progress) -> dict[str, Any]:
    left = []
    if progress.unsearched:
        left.append("the pages themselves, since the backend's pages could not be listed or deleted")
    if progress.undeleted:
        left.append(f"at least {progress.undeleted} of the pages, which could not be deleted")
    if progress.unlabelled:
        left.append(f"any that are among {progress.unlabelled} pages of format 1 or of another secret")
    kept = f"{'; '.join(left)}. They stay, encrypted, and are unreachable while the storage keeps its record"
    return {
        "deleted": not left,
        "not_covered": kept if left else "copies of the storage, such as backups and snapshots",
        "survives_restart": True,
    }
