"""Carries pages' checksums through the host tier, so that bytes which change there are noticed too."""

import functools

import torch

from kvguard.pages.byte_check import ByteCheck
from kvguard.pages.streams import behind_forwards


class HostChecksums:
    """The sums stay on the device, and are moved on the forward's stream like all others. Nothing waits."""

    def __init__(self, byte_check: ByteCheck, num_pages: int, page_size: int) -> None:
        self._check = byte_check
        self._page_size = page_size
        with behind_forwards(byte_check.stream):
            self._sums = byte_check.checksums.recorded.new_zeros(num_pages)
        self._known = torch.zeros(num_pages, dtype=torch.bool)

    def save(self, slots: torch.Tensor, host_slots: torch.Tensor) -> None:
        """Call for a copy to the host."""
        pages, host_pages = self._check.pages_of(slots), self._upload(host_slots)
        with behind_forwards(self._check.stream, pages, host_pages):
            self._sums[host_pages] = self._check.checksums.recorded[pages]
        self._known[self._pages(host_slots)] = True

    def forget(self, host_slots: torch.Tensor) -> None:
        """Call for pages from storage. Decryption has vouched for them, and they get a sum on the device."""
        self._known[self._pages(host_slots)] = False

    def restore(self, slots: torch.Tensor, host_slots: torch.Tensor) -> None:
        """Call for a copy to the device, before it starts."""
        if not self._known[self._pages(host_slots)].all():
            self._check.arriving.append(functools.partial(self._record, slots, host_slots))
            return
        pages, host_pages = self._check.pages_of(slots), self._upload(host_slots)
        with behind_forwards(self._check.stream, pages, host_pages):
            self._check.checksums.recorded[pages] = self._sums[host_pages]

    def _record(self, slots: torch.Tensor, host_slots: torch.Tensor) -> None:
        self._check.record(slots)
        self.save(slots, host_slots)

    def _pages(self, host_slots: torch.Tensor) -> torch.Tensor:
        return host_slots[:: self._page_size].cpu() // self._page_size

    def _upload(self, host_slots: torch.Tensor) -> torch.Tensor:
        pages = self._pages(host_slots)
        return pages.pin_memory().to(self._sums.device, non_blocking=True) if self._sums.is_cuda else pages
