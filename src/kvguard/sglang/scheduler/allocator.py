"""Stands between SGLang and its page allocator, so that every freed page is untagged and scrubbed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvguard.pages import Ledger, Scrubber
from kvguard_kernels.untag import ANY_SERIAL


class AllocatorGuard:
    """Wraps the instance, because SGLang built it, and tests its type, before kvguard is asked.

    A free never waits to learn whether it was a stray, so a stray does reach the free list. It is dropped
    before the first allocation after the device has reported it. Until then the gate is the safeguard.
    """

    def __init__(
        self,
        allocator: Any,
        ledger: Ledger | None,
        scrubber: Scrubber | None,
        make_room: Callable[[int], object],
    ) -> None:
        self.freeing = ANY_SERIAL
        """Whose pages are being freed, where that is known. Pages with another serial are left alone."""
        self.last_slots: torch.Tensor | None = None
        """What the latest allocation returned."""
        self.scrubber = scrubber
        self.page_size: int = allocator.page_size
        self._allocator = allocator
        self._ledger = ledger
        self._make_room = make_room
        self._inside = False
        for name in ("alloc", "alloc_extend", "alloc_decode"):
            self._wrap(name, self._alloc)
        if ledger is None and scrubber is None:
            return
        # Every other way to free ends in one of these. A group's pages have each passed here already.
        self._wrap("free", self._free, self._pages_of)
        self._wrap("free_page_ids", self._free, torch.Tensor.clone)
        self._wrap("free_group_end", self._unobserved)
        self._wrap("clear", self._clear)

    @contextlib.contextmanager
    def freeing_for(self, serial: int) -> Iterator[None]:
        outer, self.freeing = self.freeing, serial
        try:
            yield
        finally:
            self.freeing = outer

    def release(self, pages: torch.Tensor) -> None:
        """Untag and scrub, leaving the free list as it is."""
        if self._ledger is not None:
            pages = self._ledger.release(pages, self.freeing)
        if self.scrubber is not None:
            self.scrubber.scrub(pages)

    def set_free_pages(self, pages: torch.Tensor) -> None:
        self._allocator.merge_and_sort_free()  # empties the lists of pages that wait to be sorted
        self._allocator.free_pages = pages

    def _wrap(self, name: str, wrapper: Callable[..., Any], *bound: Any) -> None:
        setattr(self._allocator, name, functools.partial(wrapper, getattr(self._allocator, name), *bound))

    def _alloc(self, alloc: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tokens = self.page_size
        while True:
            if self._ledger is not None and self._ledger.saw_stray:
                pages = self._allocator.get_all_free_pages().unique()
                pages = pages[(pages > 0) & (pages < len(self._ledger.tags))]
                self.set_free_pages(pages[self._ledger.serials()[pages] == 0])
            slots = self.last_slots = alloc(*args, **kwargs)
            if slots is not None:
                return slots
            # The allocator does not say how much it lacks.
            available = self._allocator.available_size()
            self._make_room(tokens)
            if self._allocator.available_size() == available:
                return None
            tokens *= 2

    def _pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        return slots.clone() if self.page_size == 1 else torch.unique(slots // self.page_size)

    def _free(
        self, free: Callable[..., None], pages_of: Callable[..., torch.Tensor], index: torch.Tensor
    ) -> None:
        if index.numel() and not self._inside:
            # Always a copy: `index` may be a view of a row, which is reused before the scrub runs.
            self.release(pages_of(index))
        self._unobserved(free, index)

    def _unobserved(self, function: Callable[..., None], *args: Any) -> None:
        outer, self._inside = self._inside, True
        try:
            function(*args)
        finally:
            self._inside = outer

    def _clear(self, clear: Callable[[], None]) -> None:
        clear()
        if self._ledger is not None:
            self._ledger.clear()
        if self.scrubber is not None:
            self.scrubber.scrub_all()
