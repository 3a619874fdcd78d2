"""DeepSeek V4's compressed attention, whose compressors of ratio 128 keep a ring of state for each row.

All else that the model keeps lies in full pages or window pages: see `pools.compressed`.
"""

from typing import Any

import torch

from kvguard.pages import Ledger, Scrubber
from kvguard.pages.engine import Step
from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import compressed, layouts
from kvguard.sglang.pools.allocator import FullPool
from kvguard.sglang.tree.radix_cache import GuardedRadixCache
from kvguard_kernels.states import STATE_FAULT


class CompressedPool(FullPool):
    """The first pool, and with it the rings.

    A ring needs no tag, since its row has a claim. A cached prefix ends with a page, where no compressor of
    ratio 128 has anything pending. So a ring is never adopted, and is zeroed when its row is freed.
    """

    def __init__(self, cache: GuardedRadixCache, ledger: Ledger | None, scrubber: Scrubber | None) -> None:
        super().__init__(cache, ledger, scrubber)
        outer, rows = cache.token_to_kv_pool_allocator, cache.req_to_token_pool
        self._numbers = torch.arange(len(rows.req_to_token), device=rows.req_to_token.device)
        self._admitted: tuple[list[int], torch.Tensor] = [], self._numbers[:0]
        self._rings: Scrubber | None = None
        layout = compressed.layout(outer, layouts.draft_pools(outer))
        if scrubber is None or layout is None:
            return
        scrubber.beside(layout.windows).scrub_all()  # SGLang leaves all rings uninitialized
        if layout.rings:
            self._rings = scrubber.beside(layout.rings)
            self._rings.scrub_all()
            rows.free_rows = self._scrubbing(rows.free_rows, self._rings)

    def check(self, step: Step, spans: torch.Tensor | None, out: torch.Tensor) -> None:
        """Also fail a request whose row in the batch is not the one that it was admitted to.

        A compressor finds its ring by that number alone. It is put right first, so that neither the gate nor
        the forward touches the row that it named.
        """
        if (rows := [request.row for request in step.requests]) != self._admitted[0]:
            self._admitted = rows, self.ledger.upload(rows)
        wrong = step.rows != self._admitted[1]
        step.rows.copy_(self._admitted[1])
        super().check(step, spans, out)
        out[:, 0, 0].masked_fill_(wrong, STATE_FAULT)

    def release_all(self) -> None:
        super().release_all()
        if self._rings is not None:
            self._rings.scrub_all()

    def _scrubbing(self, free_rows: Hook, rings: Scrubber) -> Hook:
        def guarded(indices: Any) -> None:
            for row in indices:
                rings.scrub(self._numbers[row : row + 1])
            free_rows(indices)

        return guarded
