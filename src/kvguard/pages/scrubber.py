"""Zeroing freed pages at the right point of the device's work."""

from collections.abc import Sequence

import torch

from kvguard.pages.streams import Fence, behind_forwards
from kvguard_kernels import reference
from kvguard_kernels.scrub import layout_of, scrub


class Scrubber:
    """Zeroes pages in `buffers`, each shaped [pages, ...].

    A page can be freed while the running forward still reads it: SGLang frees a request's page when it finds
    the same tokens already cached. So a scrub is queued on the forward's stream, behind that forward and
    ahead of the page's next writer. `forward_stream` is None where forwards run on the scheduler's own
    stream.
    """

    def __init__(self, buffers: Sequence[torch.Tensor], forward_stream: torch.cuda.Stream | None = None):
        self.buffers = list(buffers)
        self._num_pages = min(len(buffer) for buffer in buffers)
        self._layout = layout_of(buffers)
        self._stream = forward_stream

    def beside(self, buffers: Sequence[torch.Tensor]) -> "Scrubber":
        """Return a scrubber for a model's second pool, which `wait` covers too."""
        return Scrubber(buffers, self._stream)

    def scrub(self, pages: torch.Tensor) -> None:
        """Queue the zeroing of `pages`. The caller must not change that tensor afterwards. Never waits."""
        if not pages.is_cuda:
            reference.scrub(self.buffers, pages, self._num_pages)
            return
        with behind_forwards(self._stream, pages):
            scrub(self._layout, pages, self._num_pages)

    def scrub_all(self) -> None:
        self.scrub(torch.arange(self._num_pages, device=self._layout.device))

    def wait(self) -> None:
        """Block until every queued scrub is done, and with it every forward that has been launched."""
        if self._layout.is_cuda:
            Fence(self._stream or torch.cuda.current_stream(self._layout.device)).wait()
