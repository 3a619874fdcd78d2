"""Torch in place of what MiniMax M3 and DeepSeek V4 have only for GPUs. See `serve(..., stand_ins=True)`.

The pools, allocators, tree and scheduler stay SGLang's own.
"""


def register() -> None:
    from sglang.srt.mem_cache import kv_cache_configurator

    from kvguard.testing.stand_ins import deepseek_v4, minimax

    # SGLang builds neither pool for a platform that is declared out of tree.
    kv_cache_configurator.reject_out_of_tree_path = lambda *_, **__: None
    minimax.install()
    deepseek_v4.install()
