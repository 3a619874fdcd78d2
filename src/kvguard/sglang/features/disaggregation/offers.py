"""When a decode server may tell a prefill server which pages to write.

No stream orders a remote write. So the offer of a request's pages waits until the work that was queued when
they were allocated is done: their scrub, and the last forward of their previous holder.
"""

from collections.abc import Callable

import torch

from kvguard.pages.streams import Fence


class Offers:
    def __init__(self, forward_stream: torch.cuda.Stream | None) -> None:
        """Without a stream for forwards, SGLang has waited for everything by reading the pages' numbers."""
        self._stream = forward_stream
        self._waiting: dict[object, tuple[Fence, Callable[[], None]]] = {}

    def add(self, receiver: object, send: Callable[[], None]) -> None:
        self._waiting[receiver] = Fence(self._stream), send
        self.send_ready()

    def send_ready(self) -> None:
        """Never waits."""
        for receiver in [r for r, (fence, _) in self._waiting.items() if fence.is_passed()]:
            self._waiting.pop(receiver)[1]()

    def send_now(self, receiver: object) -> None:
        """Call before an abort is sent, since a prefill server acknowledges it only for an offered room."""
        if receiver in self._waiting:
            fence, send = self._waiting.pop(receiver)
            fence.wait()
            send()
