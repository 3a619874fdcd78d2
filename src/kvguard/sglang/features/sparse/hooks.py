"""Keeps a draft model from reading slots that its request no longer has.

GLM's draft reuses the tokens that its indexer chose in the step before. SGLang's fused top-k kernel returns
them as slots. But between two steps a request may swap its pages for cached ones, and its old pages may go to
another tenant. The gate checks rows, and would not see those slots. So such a draft uses the unfused kernel,
which returns positions. The target model keeps the fused one.
"""

from kvguard.sglang.hooks import Hook


def _should_fuse(original: Hook, carries_over: bool) -> bool:
    return bool(original(carries_over)) and not carries_over


def _should_remap(original: Hook) -> bool:
    """A decode server would turn the positions that it has received into slots."""
    return False


_UTILS = "sglang.srt.layers.attention.dsa.utils"
HOOKS: dict[str, Hook] = {
    f"{_UTILS}.should_use_dsa_fused_topk": _should_fuse,
    f"{_UTILS}.should_remap_pd_dsa_seed_to_local_slots": _should_remap,
}
