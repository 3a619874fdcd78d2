"""What the page guard knows of an inference engine, apart from its pools (see `Pool`).

A node is named by its id. Lengths and positions count tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from kvguard.pages.ledger import Claim, Run


class Namespace(Protocol):
    @property
    def tenant(self) -> str: ...

    @property
    def owner(self) -> int:
        """The secret number in the tags of this namespace's pages."""


class Request(Protocol):
    """The guard sets the three fields. After an incident, the engine sends and caches nothing."""

    row: int
    claim: Claim | None
    incident: str | None

    @property
    def namespace(self) -> Namespace: ...


class Prefix(NamedTuple):
    """What a request has adopted from the tree: the path that ends with `node`."""

    node: int | None
    length: int
    public_len: int
    seal: int


class Step(NamedTuple):
    """What one forward is about to read and write."""

    number: int
    requests: list[Request]
    rows: torch.Tensor
    seq_lens: torch.Tensor
    """These include the tokens to be written."""
    slots: torch.Tensor
    """The slots to be written, request after request."""
    writes: Sequence[tuple[int, int]] | None
    """Each request's first new position and count. None means one token each."""
    batch: object = None
    """The engine's own batch object, for pools whose slots cannot be found through the rows."""
    is_copy: bool = False
    """If so, a copy reads or fills one row, and `batch` is the engine's name for what it moves."""

    def start_of(self, index: int) -> int:
        """Return a request's first new position. In decode this waits for the device."""
        return int(self.seq_lens[index]) - 1 if self.writes is None else self.writes[index][0]


class Entry(NamedTuple):
    """A node, and the tags that its pages must carry."""

    node: int
    run: Run


class Tree(Protocol):
    """The prefix cache. Each answer, and its order, is the same on every rank."""

    def entries(self) -> list[Entry]:
        """Return the nodes that are on the device."""

    def path(self, node: int) -> list[int]:
        """Return a node and all above it, or nothing if it has been deleted."""

    def condemn(self, node: int) -> list[int]:
        """Make a node and all below it unmatchable, and return them."""

    def is_condemned(self, node: int) -> bool:
        """False again once the node has been deleted."""

    def sweep(self) -> None:
        """Delete the condemned nodes that nobody holds."""

    def tenant_of(self, node: int) -> str: ...
