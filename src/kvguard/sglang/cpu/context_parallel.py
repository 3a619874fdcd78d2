"""Decode context parallelism on a CPU.

For MLA, SGLang has it only in backends that need a GPU. This replaces their kernel alone: SGLang still writes
each rank's shard, gathers the prefixes and the queries, and merges the ranks' results.
"""

import functools
import math
from typing import Any

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.runtime_context import get_parallel

from kvguard.errors import KvguardError
from kvguard.sglang.hooks import Hook


def _init_groups(original: Hook, *args: Any, **kwargs: Any) -> None:
    """SGLang begins by asking whether the device is one that has this, AMD's first."""
    is_hip = parallel_state.is_hip

    def just_once() -> bool:
        parallel_state.is_hip = is_hip
        return True

    if get_parallel().attn_dcp_size > 1:
        parallel_state.is_hip = just_once
    original(*args, **kwargs)


def _pad_heads(original: Hook, model_config: Any, load_config: Any, tp_size: int) -> Any:
    """Let ranks share a KV head, as on a GPU. With padded heads they would write beyond their buffers."""
    return original(model_config, load_config, 1 if get_parallel().dcp_enabled else tp_size)


def _init_backend(original: Hook, backend: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    original(backend, runner, *args, **kwargs)
    if not get_parallel().dcp_enabled:
        return
    if not runner.use_mla_backend:
        raise KvguardError("--dcp-size needs --attention-backend triton for this model")
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append("torch_native")
    backend.forward = functools.partial(_attend, runner)


def _attend(
    runner: Any, q: torch.Tensor, k: torch.Tensor, _: object, layer: Any, batch: Any, *__: Any, **ropes: Any
) -> Any:
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc

    pool = runner.token_to_kv_pool
    pool.set_mla_kv_buffer(layer, KVWriteLoc.for_batch(batch), k, ropes["k_rope"])
    queries = torch.cat([q, ropes["q_rope"]], -1).float() * layer.scaling
    if batch.forward_mode.is_decode():
        shard, parallel = pool.get_key_buffer(layer.layer_id)[:, 0], get_parallel()
        rows = runner.req_to_token_pool.req_to_token[batch.req_pool_indices]
        size, rank = parallel.attn_dcp_size, parallel.attn_dcp_rank
        each = [
            shard[row[rank:length:size] // size] for row, length in zip(rows, batch.seq_lens, strict=True)
        ]
        counts = [1] * len(each)
    else:
        gathered, counts = batch.attn_dcp_metadata, batch.extend_seq_lens_cpu
        ends = gathered.dcp_kv_indptr.tolist()
        each = gathered.dcp_kv_buffer[gathered.dcp_kv_indices[: ends[-1]], 0].tensor_split(ends[1:-1])
    outputs, sums = [], []
    for own, keys in zip(queries.split(counts), each, strict=True):
        scores = torch.einsum("qhd,kd->hqk", own, keys.float())
        later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(keys) - len(own) + 1)
        scores.masked_fill_(later, -math.inf)
        outputs.append(torch.einsum("hqk,kd->qhd", scores.softmax(-1), keys[:, : q.shape[-1]].float()))
        sums.append(scores.logsumexp(-1).T / math.log(2))  # SGLang expects base 2
    output = torch.cat(outputs).flatten(1).to(q.dtype)
    return (output, torch.cat(sums)) if batch.forward_mode.is_decode() else output


HOOKS: dict[str, Hook] = {
    "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend.__init__": _init_backend,
    "sglang.srt.distributed.parallel_state.initialize_model_parallel": _init_groups,
    "sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp": _pad_heads,
}
