"""A public prefix is computed in chunks that end on the grid of Mamba's checkpoints.

A step saves a checkpoint only a whole number of cells after its own start. So after a chunk that ends
elsewhere, none could fall on the prefix's end, where it is pinned.
"""

import math
from typing import Any

from kvguard.sglang.hooks import Hook
from kvguard.sglang.protocols import Req
from kvguard.sglang.versions import ADMISSION


def _grid(adder: Any, req: Req) -> int | None:
    """Return None for any other request, and where the step has no room for one cell."""
    public = adder.tree_cache.pins.public
    warms = req.kvguard.namespace is public.namespace and public.page_size > adder.page_size
    return public.page_size if warms and (adder.rem_chunk_tokens or 0) >= public.page_size else None


def _add_one_req(original: Hook, adder: Any, req: Req, *args: Any, **kwargs: Any) -> Any:
    if grid := _grid(adder, req):
        kwargs["truncation_align_size"] = math.lcm(grid, kwargs["truncation_align_size"] or 1)
    return original(adder, req, *args, **kwargs)


def _add_chunked_req(original: Hook, adder: Any, req: Req, *args: Any) -> Any:
    if grid := _grid(adder, req):
        room = min(adder.rem_chunk_tokens, adder.chunked_req_limit or adder.rem_chunk_tokens)
        adder.chunked_req_limit = max(room // grid, 1) * grid
    return original(adder, req, *args)


HOOKS: dict[str, Hook] = {
    f"{ADMISSION}.PrefillAdder.add_one_req": _add_one_req,
    f"{ADMISSION}.PrefillAdder.add_chunked_req": _add_chunked_req,
}
