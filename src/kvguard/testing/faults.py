"""Injecting bookkeeping faults into a server that was started with `serve(..., faults=True)`.

faults = Faults(server)
faults.arm(Fault("foreign_page", victim=prompt_b, other=prompt_a, step=1))
...send prompt_a, then prompt_b...
assert faults.fired()
"""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import zmq

from kvguard.errors import KvguardError
from kvguard.testing.server import Server

FaultKind = Literal[
    "none",  # nothing is damaged, for `retract` on its own
    "foreign_page",  # the row names `other`'s pages
    "swap",  # two neighbouring pages change places in the row
    "index",  # the row holds `value`
    "foreign_write",  # the slot to be written is `other`'s
    "handed_in_use",  # the last page written, in the row too, is one of `other`'s
    "freed_in_use",  # the page is freed, and is the next to be handed out
    "freed_twice",  # the same, twice
    "free_page_freed",  # a page on the free list is freed again
    "free_pages_lost",  # all free pages vanish from the list
    "kv_indices",  # the Triton backend's own list names `other`'s slot, after the gate has run
    "flipped_bit",  # bit `value` of the position's KV, in the last layer; the tags stay right
    "foreign_index",  # the page's indexer keys become those of `other`'s page; KV and tags stay right
    # With HiCache, as the victim's prefix is about to be loaded back from the host:
    "loaded_into_use",  # the allocator hands out a page of `other`'s for it
    "foreign_host_page",  # its node names a host page of `other`'s
    "host_page_freed",  # one of its host pages is freed
    "host_index_lost",  # the indexer's keys of one host page are zeroed
    # In a hybrid model's second pool:
    "foreign_window",  # the position maps to the sliding-window page that `other` wrote last
    "window_index",  # it maps to `value`
    "window_freed",  # its window page is freed, and is the next to be handed out
    "foreign_state",  # the row names `other`'s Mamba state
    "state_index",  # it names state `value`
    "state_freed",  # its state is freed, and is the next to be handed out
    "foreign_checkpoint",  # the prefill starts from `other`'s state, in place of its own cached one
    "foreign_save",  # the next checkpoint is to be saved over `other`'s state
    "foreign_draft_states",  # a speculative step is to write its draft states over those of the place before
    # With HiCache, in a hybrid model's second pool. `other` is any cached prompt without a public prefix.
    "foreign_second_source",  # the node that is about to be copied to the host names a page of `other`'s
    "foreign_second_host_page",  # the node that is about to be loaded names a host page of `other`'s
    "second_host_page_freed",  # one of its host pages is freed
    "second_loaded_into_use",  # the allocator hands out a page of `other`'s for it
    "second_pool_full",  # the allocator has no room for it
    # No damage, but as the victim arrives all that may be is evicted. Arm it on every rank.
    # Another fault may be armed beside it, and `fired` tells only of that one.
    "evicted",  # from the device
    "second_evicted",  # from the device's second pool
    # In MiniMax M3's and DeepSeek V4's pools:
    "wiped_buffer",  # its pages are zeroed in buffer `value` of `buffers.parts`; the tags stay right
    "foreign_row",  # the batch has `other`'s row for it, and so that row's compressor states
]


@dataclass(frozen=True)
class Fault:
    """Fires once. Requests are named by the token ids that their prompts begin with."""

    kind: FaultKind
    victim: Sequence[int]
    other: Sequence[int] = ()
    """A request that runs, or is cached, and whose prefill came after this fault was armed."""
    step: int | Literal["chunk", "extend"] = 0
    """0 is the prefill (its last chunk), 1 the first decode step, and "chunk" a middle prefill chunk.

    "extend" is the first decode step that runs as an extend: see `Faults.decode_as_extend`.
    With speculation, n is the first decode step that has n tokens of output behind it, or more.
    """
    position: int = 0
    """The first token affected. A negative one counts from the end of the sequence."""
    count: int = 1
    value: int = 0
    after_launch: bool = False
    """Strike just after that step was launched, and not just before."""
    retract: bool = False
    """Make the scheduler retract a request before it reads that step's result."""


class Faults:
    """The injector in one scheduler process. `rank` counts within the replica, stage after stage."""

    def __init__(self, server: Server, rank: int = 0, replica: int = 0) -> None:
        self._process = server.process
        self._address = f"ipc://{server.folder}/injector-{replica}-{rank}"

    def arm(self, fault: Fault) -> None:
        self._ask("arm", fault=dataclasses.asdict(fault))

    def fired(self) -> dict[str, Any] | None:
        """Return None if the last fault is still waiting, else its `page` and the victim's `retractions`."""
        fired: dict[str, Any] | None = self._ask("fired")
        return fired

    def has_seen_other(self) -> bool:
        """Say whether the last fault's `other` has been in a batch."""
        return bool(self._ask("seen"))

    def gather(self, count: int) -> None:
        """Hold the next `count` requests back until all have come, then queue them longest first."""
        self._ask("gather", count=count)

    def decode_as_extend(self, on: bool) -> None:
        """Run a decode step as an extend while another attention group prefills.

        SGLang does that by itself only with CUDA graphs. Tell each of a group's ranks.
        """
        self._ask("convert", on=on)

    def delay_messages(self, seconds: float) -> None:
        """Leave this rank's socket unread for a while, as if its messages were still on their way."""
        self._ask("delay", seconds=seconds)

    def delay_copies(self, seconds: float) -> None:
        """For a while, let no copy to HiCache's host tier be reported as done, unless it is waited for."""
        self._ask("delay_copies", seconds=seconds)

    def drop_ticket(self) -> None:
        """Take the ticket off the next request, as if it had come by a route that kvguard overlooked."""
        self._ask("drop_ticket")

    def pool(self) -> dict[str, int]:
        """Wait until the server is idle, then count pages without the ledger's help.

        `free`, `cached`, `twice` (listed more than once), `lost` (listed nowhere), and `residue`: pages
        outside the tree that hold a byte other than zero. With HiCache also `host_cached`, `host_lost` and
        `host_residue`, and for a hybrid model's second host pool the same with `second_` in front.
        """
        return dict(self._ask("pool"))

    def _ask(self, command: str, **arguments: Any) -> Any:
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.setsockopt(zmq.LINGER, 0)
            socket.connect(self._address)
            socket.send_json({"command": command, **arguments})
            deadline = time.monotonic() + 120
            while not socket.poll(200):
                if self._process.poll() is None and time.monotonic() < deadline:
                    continue
                raise KvguardError(
                    "the injector does not answer: is the server alive, and has it faults=True?"
                )
            return socket.recv_json()
