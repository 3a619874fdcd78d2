"""The one interface for every store of KV or state: take, check, release, heal.

A node is checked with `holds`, and a forward with `check`.
"""

import abc
from collections.abc import Callable, Sequence

import torch

from kvguard.errors import UnguardedError
from kvguard.pages.engine import Entry, Step
from kvguard.pages.ledger import Ledger, Run
from kvguard.pages.scrubber import Scrubber
from kvguard_kernels.report import split_count
from kvguard_kernels.tags import POSITION_BITS
from kvguard_kernels.untag import ANY_SERIAL


class Pool(abc.ABC):
    """Pages with one allocator and one ledger. A subclass says where the engine keeps them.

    Without a ledger (`check_pages = false`) a pool only zeroes what is freed.
    """

    name: str
    """What error messages call this pool."""
    copyable = False
    """Whether SGLang's copies include this pool's pages. If not, no feature may register a copy."""

    def __init__(self, ledger: Ledger | None, scrubber: Scrubber | None) -> None:
        self.scrubber = scrubber
        self.checked = ledger is not None
        self._ledger = ledger

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            raise UnguardedError(f"{self.name} has no tags to check")
        return self._ledger

    def take(self, slots: torch.Tensor, run: Run) -> None:
        """Tag the pages that a copy is about to fill. A page in use is replaced, in `slots`, by page 0."""
        slots.copy_(self.ledger.take(slots, run.owner, run.serial, run.start))

    def holds(self, entries: Sequence[Entry]) -> list[bool]:
        """Say for each node whether its pages in this pool still carry its tags. Waits for the device."""
        return [not wrong for wrong in self.wrong_slots(entries).tolist()]

    def wrong_slots(self, entries: Sequence[Entry]) -> torch.Tensor:
        """Return a number for each node, which is 0 if `holds`. Never waits."""
        found = {
            i: (s, self.run_of(e)) for i, e in enumerate(entries) if (s := self.slots_of(e.node)) is not None
        }
        whole = {i: (slots, run) for i, (slots, run) in found.items() if len(slots) == run.length}
        wrong = self.ledger.upload([i in found and i not in whole for i in range(len(entries))])
        if whole:
            slots, runs = zip(*whole.values(), strict=True)
            wrong.index_add_(
                0, self.ledger.upload(list(whole)), self.ledger.wrong_slots(torch.cat(slots), runs)
            )
        return wrong

    def release(self, pages: torch.Tensor, serial: int) -> None:
        """Untag and zero those of `pages` that carry `serial`. The free list stays as it is. Never waits."""
        if self._ledger is not None:
            pages = self._ledger.release(pages, serial)
        if self.scrubber is not None:
            self.scrubber.scrub(pages)

    def release_all(self) -> None:
        if self._ledger is not None:
            self._ledger.clear()
        if self.scrubber is not None:
            self.scrubber.scrub_all()

    def heal(self, serials: Sequence[int], nodes: Sequence[int]) -> None:
        """Free the tagged pages that none of these admissions and nodes holds."""
        tagged = self.ledger.serials()
        orphan = (tagged != 0) & ~torch.isin(tagged, tagged.new_tensor(serials))
        if cached := [slots for node in nodes if (slots := self.slots_of(node)) is not None]:
            orphan[or_zero(torch.cat(cached) // self.ledger.page_size, len(orphan))] = False
        self.free(orphan.nonzero()[:, 0], ANY_SERIAL)

    def take_stray(self) -> int:
        """Return the fault of a stray free since the last call, or 0."""
        return self.ledger.take_stray()

    def run_of(self, entry: Entry) -> Run:
        """Return the tags that a node's slots in this pool must carry."""
        return entry.run

    @abc.abstractmethod
    def slots_of(self, node: int) -> torch.Tensor | None:
        """Return a node's slots in this pool, if it has any."""

    @abc.abstractmethod
    def free(self, pages: torch.Tensor, serial: int) -> None:
        """Release pages, and give them back to the allocator. There may be none."""


class DevicePool(Pool):
    """A pool that forwards read and write."""

    has_twins = False
    """Whether other ranks have such a pool too, which must have the same number of free pages."""
    restorable = False
    """Whether it has a `snapshot`, without which `on_violation = "log"` is refused."""

    @abc.abstractmethod
    def check(self, step: Step, spans: torch.Tensor | None, out: torch.Tensor) -> None:
        """Tag the step's new pages, check all that it touches, and point bad slots at page 0. Never waits.

        `spans` are the step's writes, on the device. The faults go into `out`, a part of the step's report.
        """

    def snapshot(self, step: Step) -> Callable[[], object]:
        """Copy all that `check` may point at page 0, and return a function that puts it back. Never waits."""
        raise UnguardedError(f"the checks of {self.name} cannot be undone")

    def carried(self) -> Sequence[torch.Tensor]:
        """Return the buffers whose pages a copy of a row moves. Only a `copyable` pool has them."""
        raise UnguardedError(f"no copy moves {self.name}")

    def pages_of(self, row: int, length: int) -> torch.Tensor:
        """Return the pages with which a checked row of `length` tokens could go on elsewhere. Never waits."""
        raise UnguardedError(f"no copy moves {self.name}")

    def splits(self, batch_size: int) -> int:
        """Return how many splits of the report `check` fills."""
        return split_count(batch_size, self.ledger.tags.device)

    def heal(self, serials: Sequence[int], nodes: Sequence[int]) -> None:
        """Also rebuild the free list from the tags, since a stray free may have put a page in use on it."""
        super().heal(serials, nodes)
        self.set_free_pages(self.untagged())
        if self.scrubber is not None:
            self.scrubber.scrub(self.ledger.tags.new_zeros(1))  # the failed requests wrote to page 0

    def untagged(self) -> torch.Tensor:
        """Return the pages that are free in the ledger. Waits for the device."""
        return (self.ledger.serials() == 0).nonzero()[1:, 0]

    def own_pages(self, serial: int, adopted_len: int) -> torch.Tensor:
        """Return the pages that an admission has beyond its prefix, by their tags and not by its row."""
        stamps = self.ledger.tags[:, 1]
        first = serial << POSITION_BITS | adopted_len // self.ledger.page_size
        return ((stamps >= first) & (stamps < (serial + 1) << POSITION_BITS)).nonzero()[:, 0]

    @abc.abstractmethod
    def available(self) -> int:
        """Return the room that the engine plans with. Never waits."""

    @abc.abstractmethod
    def set_free_pages(self, pages: torch.Tensor) -> None:
        """Replace the allocator's free list."""

    @abc.abstractmethod
    def adds_up(self) -> bool:
        """With nothing running, say whether the ledger, the tree and the allocator agree on the counts."""


def snapshot_of(*tensors: torch.Tensor | None) -> Callable[[], object]:
    copies = [(tensor, tensor.clone()) for tensor in tensors if tensor is not None]
    return lambda: [tensor.copy_(copy) for tensor, copy in copies]


def or_zero(index: torch.Tensor, limit: int) -> torch.Tensor:
    """Replace each index outside a table of `limit` entries by 0, the entry that is only padding."""
    return index.long() * ((index >= 0) & (index < limit))
