"""Stands between SGLang and its allocator of Mamba states, as AllocatorGuard does for pages."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvguard.pages import Ledger, Scrubber
from kvguard.sglang.scheduler.allocator import AllocatorGuard
from kvguard.sglang.scheduler.hybrid.second_pool import or_zero
from kvguard_kernels.untag import ANY_SERIAL

# Stamps that no admission has. A state is allocated before its request is admitted, or is not.
TAKEN = 1 << 62
CONTESTED = 1 << 61
"""Handed out while in use. SGLang may copy into it before the next gate, so it is neither holder's."""


class StateSlots:
    def __init__(
        self, allocator: Any, ledger: Ledger | None, scrubber: Scrubber | None, pages: AllocatorGuard
    ) -> None:
        """Whose states are being freed is what `pages` says."""
        self.scrubber = scrubber
        self._allocator = allocator
        self._ledger = ledger
        self._pages = pages
        self._returning_unused = False
        wrappers: dict[str, Any] = {
            "free": self._free,
            "alloc_group_end": self._end_group,
            "clear": self._clear,
        }
        if ledger is not None:
            wrappers["alloc"] = functools.partial(self._alloc, ledger)
            wrappers["_do_alloc"] = functools.partial(self._drop_strays, ledger)
        for name, wrapper in wrappers.items():
            setattr(allocator, name, functools.partial(wrapper, getattr(allocator, name)))

    def release(self, slots: torch.Tensor, serial: int = ANY_SERIAL) -> None:
        if self._ledger is not None:
            slots = self._ledger.release(slots, serial)
        if self.scrubber is not None:
            self.scrubber.scrub(slots)

    def set_free_pages(self, slots: torch.Tensor) -> None:
        self._allocator.free_slots = slots

    def _drop_strays(self, ledger: Ledger, do_alloc: Callable[[int], Any], count: int) -> Any:
        if ledger.saw_stray:
            slots = torch.unique(or_zero(self._allocator.free_slots, len(ledger.tags)))
            self.set_free_pages(slots[(slots != 0) & (ledger.serials()[slots] == 0)])
        return do_alloc(count)

    def _alloc(self, ledger: Ledger, alloc: Callable[[int], Any], count: int) -> Any:
        slots = alloc(count)
        if slots is not None:
            stamps, inside = ledger.tags[:, 1], or_zero(slots, len(ledger.tags))
            stamps[inside] = torch.where(stamps[inside] == 0, TAKEN, CONTESTED) * (inside != 0)
        return slots

    def _free(self, free: Callable[..., None], slots: torch.Tensor, **kwargs: Any) -> None:
        if slots.numel() and not self._returning_unused:
            self.release(slots.to(torch.int64, copy=True), self._pages.freeing)
        free(slots, **kwargs)

    def _end_group(self, end: Callable[[], None]) -> None:
        """Each scheduling pass sets a slot aside for every queued request. Those left were never written."""
        self._returning_unused = True
        try:
            end()
        finally:
            self._returning_unused = False

    def _clear(self, clear: Callable[[], None]) -> None:
        clear()
        if self._ledger is not None:
            self._ledger.clear()
        if self.scrubber is not None:
            self.scrubber.scrub_all()
