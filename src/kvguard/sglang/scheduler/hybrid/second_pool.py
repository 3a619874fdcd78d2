"""What the checks of both kinds of second pool have in common: freeing by serial, and healing."""

import abc
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.cache_action import FreeComponentDeviceSlot
from sglang.srt.mem_cache.unified_cache.components.base import TreeComponent

from kvguard.pages import Ledger, Verdict
from kvguard_kernels.gate import REPORT_WORDS

Run = tuple[int, int, int, int]
"""A node's owner, serial, first position and length."""


class SecondPool(TreeComponent):
    """A tree component with a ledger of its own. Like the gate, `check` never waits for the device."""

    def attach(self, allocator: Any, guard: Any, ledger: Ledger) -> None:
        """`guard` stands before `allocator`, as an AllocatorGuard does."""
        self.ledger = ledger
        self._allocator = allocator
        self._guard = guard
        self._evicted_serials: deque[int] = deque()

    @abc.abstractmethod
    def check(self, batch: Any, writes: Sequence[tuple[int, int]] | None) -> Verdict:
        """Check what `batch` reads and writes here, and point bad entries at page 0. Call after the gate."""

    @abc.abstractmethod
    def release_by_serial(self, serial: int, adopted_len: int) -> None:
        """Free what SGLang would have found through a failed request's row."""

    @abc.abstractmethod
    def _slots_of(self, node: Any) -> torch.Tensor: ...

    @abc.abstractmethod
    def _run_of(self, node: Any, run: Run) -> Run:
        """Return what a node's slots here must be tagged with."""

    @abc.abstractmethod
    def _serial_of(self, node: Any) -> int: ...

    def evict_component(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        had = self._has(node)
        freed = super().evict_component(node, *args, **kwargs)
        if had and not self._has(node):
            self._evicted_serials.append(self._serial_of(node))
        return freed

    def apply_component_action(self, action: Any) -> None:
        """Free each evicted node's pages as that node's: a stale node must not free what is now another's."""
        if not isinstance(action, FreeComponentDeviceSlot):
            super().apply_component_action(action)
            return
        for slots in action.indices:
            with self.cache.allocator.freeing_for(self._evicted_serials.popleft()):
                super().apply_component_action(
                    FreeComponentDeviceSlot([slots], component_type=self.component_type)
                )

    def holds(self, nodes: Sequence[Any], runs: Sequence[Run]) -> list[bool]:
        """Say of each node whether all that it has in this pool is still its own."""
        here = {
            node: self._run_of(node, run) for node, run in zip(nodes, runs, strict=True) if self._has(node)
        }
        if not here:
            return [True] * len(nodes)
        held = self.ledger.holds(torch.cat([self._slots_of(node) for node in here]), list(here.values()))
        sound = dict(zip(here, held, strict=True))
        return [sound.get(node, True) for node in nodes]

    def adds_up(self) -> bool:
        """With nothing running, every page is free or cached."""
        core, kind = self.tree_core, self.component_type
        cached = core.component_evictable_size_[kind] + core.component_protected_size_[kind]
        tagged = int(self.ledger.tags[:, 1].count_nonzero()) * self.ledger.page_size
        return bool(tagged == cached == self._allocator.size - self._allocator.available_size())

    def heal(self, held_serials: Sequence[int], nodes: Sequence[Any]) -> None:
        """Free whatever no request and no node holds, and rebuild the free list."""
        serials = self.ledger.serials()
        orphan = (serials != 0) & ~torch.isin(serials, serials.new_tensor(held_serials))
        for node in filter(self._has, nodes):
            orphan[self._slots_of(node) // self.ledger.page_size] = False
        if orphan.any():
            self._guard.release(orphan.nonzero()[:, 0])
        self._guard.set_free_pages((self.ledger.serials() == 0).nonzero()[1:, 0])
        if self._guard.scrubber is not None:
            self._guard.scrubber.scrub(serials.new_zeros(1))

    def _has(self, node: Any) -> bool:
        return node.component_data[self.component_type].value is not None

    def _upload(self, values: Any) -> torch.Tensor:
        device = self.ledger.tags.device
        return torch.tensor(values, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def verdict_of(faults: torch.Tensor) -> Verdict:
    report = faults.new_zeros((len(faults), 1, REPORT_WORDS))
    report[:, 0, 0] = faults
    return Verdict(report)


def or_zero(index: torch.Tensor, limit: int) -> torch.Tensor:
    """Send whatever is outside a table to its entry 0, which is padding."""
    return index.long() * ((index >= 0) & (index < limit))
