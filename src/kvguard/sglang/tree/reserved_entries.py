"""Reservations on a hybrid model: a share's newest entries are locked, as far as they fit in both pools.

A share gets the same fraction of the second pool as it has reserved of the first, or less if the second
cannot spare that. Which entries are locked depends on the share's own requests alone.
"""

from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvguard.cache.shares import Share
from kvguard.errors import PolicyError
from kvguard.sglang.protocols import Node
from kvguard.sglang.tree.pins import Locker
from kvguard.sglang.tree.second_pool import SecondPool
from kvguard.sglang.tree.tree_core import GuardedTreeCore


class ReservedEntries:
    def __init__(self, pool: SecondPool, core: GuardedTreeCore, cache: Locker) -> None:
        self._pool = pool
        self._core = core
        self._cache = cache
        self._rate = 0.0
        self._locks: dict[Share, dict[Node, Any]] = {}
        """Each share's locks, oldest first."""

    def rate_for(self, reservations: Iterable[int], public_prefixes: int) -> float:
        """Return how much of the second pool a reserved token is worth, or raise PolicyError."""
        pool, reserved = self._pool, [tokens for tokens in reservations if tokens]
        unit = "Mamba states" if pool.window is None else "tokens of sliding-window KV"
        spare = pool.spare - public_prefixes * pool.per_entry
        if public_prefixes and spare < 0:
            raise PolicyError(
                f"public_prefixes need {public_prefixes * pool.per_entry} {unit}, and running requests leave "
                f"{max(pool.spare, 0)}: {pool.remedy}"
            )
        if not reserved:
            return 0
        rate = min(pool.size / self._core.shares.pool_tokens, max(spare, 0) / sum(reserved))
        if (least := int(min(reserved) * rate)) < pool.per_entry:
            raise PolicyError(
                f"reserved_tokens = {min(reserved)} comes with {least} {unit}, and one entry needs "
                f"{pool.per_entry}: reserve more, or {pool.remedy}"
            )
        return rate

    def configure(self, rate: float) -> None:
        self._rate = rate
        for share in list(self._locks):
            self._trim(share)

    def renew(self, node_id: int | None) -> None:
        """Make the entry that ends with this node its share's newest. Some request must hold the node."""
        origin = None if node_id is None else self._core.origins.get(node_id)
        if node_id is not None and origin is not None and origin.share.reserved:
            node, locks = self._core.node(node_id), self._locks.setdefault(origin.share, {})
            # The same prompt again matches a page less, and so needs a window that begins a page earlier.
            for end in (node,) if self._pool.window is None else (node.parent, node):
                if end in origin.share.nodes:
                    locks[end] = locks.pop(end, None) or self._cache.lock(end.id)
            self._trim(origin.share)

    def release(self, condition: Callable[[Share, Node], bool]) -> bool:
        """Unlock the entries that meet a condition, and say whether there were any."""
        chosen = [(s, node) for s, locks in self._locks.items() for node in locks if condition(s, node)]
        for share, node in chosen:
            self._unlock(share, node)
        return bool(chosen)

    def forget(self) -> None:
        """Start over, because the tree is gone."""
        self._locks.clear()

    def _trim(self, share: Share) -> None:
        """Going from the newest entry to the oldest, unlock each that does not fit beside those before."""
        paths: set[Node] = set()
        ends: set[Node] = set()
        tokens_left, second_left = share.reserved, int(share.reserved * self._rate)
        for node in reversed(list(self._locks[share])):
            path, end = self._above(node, share, paths), self._end(node, share) - ends
            tokens = sum(len(part.key) for part in path)
            second = len(end) if self._pool.window is None else sum(map(_window_tokens, end))
            if tokens > tokens_left or second > second_left:
                self._unlock(share, node)
            else:
                tokens_left, second_left = tokens_left - tokens, second_left - second
                paths.update(path)
                ends |= end

    @staticmethod
    def _above(node: Node, share: Share, counted: set[Node]) -> list[Node]:
        path = []
        while node in share.nodes and node not in counted:
            path.append(node)
            node = node.parent
        return path

    def _end(self, node: Node, share: Share) -> set[Node]:
        """Return the share's nodes that a lock holds in the second pool."""
        end, left = set(), self._pool.window or 1
        while left > 0 and node in share.nodes:
            end.add(node)
            left -= len(node.key)
            node = node.parent
        return end

    def _unlock(self, share: Share, node: Node) -> None:
        self._cache.unlock(self._locks[share].pop(node))
        if not self._locks[share]:
            del self._locks[share]


def _window_tokens(node: Node) -> int:
    return 0 if node.component_data[ComponentType.SWA].value is None else len(node.key)
