"""A request that waits holds no Mamba state, not even a session's turn.

SGLang lets a turn keep the slot that its match took, but forgets what was to be copied into it. Healing would
free that slot as nobody's, and the count of spare states leaves it out. Sessions that keep KV are refused, so
the slot is never a session's own.
"""

from typing import Any

from sglang.srt.mem_cache.common import release_kv_cache

from kvguard.sglang.hooks import Hook
from kvguard.sglang.versions import ADMISSION


def _add_one_req(original: Hook, adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(adder, req, *args, **kwargs)
    waits = req.session is not None and req not in adder.can_run_list[-1:]
    if waits and req.kv.holds_mamba and not req.kv.holds_kv:
        release_kv_cache(req, adder.tree_cache, checkpoint=False)
    return result


HOOKS: dict[str, Hook] = {f"{ADMISSION}.PrefillAdder.add_one_req": _add_one_req}
