"""A prefill server that keeps its pages in BF16, and sends them to decode servers in FP8.

SGLang's transfer manager is given staging buffers in place of the pool, so it announces FP8 pages and sends
no others. Each send casts its pages into those buffers first. A manifest's checksums are of the cast bytes
too. All of this runs on the transfers' threads, and the pages that it reads are already complete.
"""

import contextlib
import functools
import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool

from kvguard.errors import UnguardedError
from kvguard.pages.checksum import Checksums
from kvguard.pages.streams import Fence
from kvguard.sglang import fp8
from kvguard.sglang.flags.cast import VARIABLE
from kvguard.sglang.flags.features import Settings
from kvguard.sglang.hooks import Hook
from kvguard.sglang.pools import layouts

logger = logging.getLogger(__name__)

DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
REGIONS = 4
"""How many transfers can use the staging buffers at once."""
REGION_BYTES = 64 << 20

_FAILED = -1
# With these kernels, sparse MLA keeps plain FP8 rows. With all others it keeps scales in each row.
_PLAIN_SPARSE = ("trtllm", "tilelang", "aiter", "triton")

Convert = Callable[[torch.Tensor], torch.Tensor]
"""From one buffer's pages, shaped [pages, values], to their bytes on a decode server."""
Pages = npt.NDArray[np.integer[Any]]


def conversions(runner: Any, name: str, setting: Settings) -> dict[int, Convert]:
    """Return, by each buffer's address, what a decode server's own forward would do to the same values."""
    pool, dtype = runner.token_to_kv_pool, DTYPES[name]
    if type(pool) is MHATokenToKVPool:
        backend = setting("decode_attention_backend") or setting("attention_backend")
        scales = {} if backend == "torch_native" else _scales(runner.model, setting)  # which ignores them
        return {
            buffer.data_ptr(): functools.partial(fp8.plain, dtype=dtype, scale=scales.get((layer, part)))
            for part, buffers in enumerate((pool.k_buffer, pool.v_buffer))
            for layer, buffer in enumerate(buffers, pool.start_layer)
        }

    # Those of SGLang's MLA backends that divide by the layer's scale do so for BF16 pages too.
    def convert(pages: torch.Tensor) -> torch.Tensor:
        if type(pool) is not DSATokenToKVPool or setting("dsa_decode_backend") in _PLAIN_SPARSE:
            return fp8.plain(pages, dtype)
        return fp8.pack(pages.view(len(pages), pool.page_size, -1), pool.kv_lora_rank).flatten(1)

    return {buffer.data_ptr(): convert for buffer in pool.kv_buffer}


def _scales(model: Any, setting: Settings) -> dict[tuple[int, int], fp8.Scale]:
    """Return each layer's scales for K and V, from the checkpoint or from --quantization-param-path."""
    layers = [module for module in model.modules() if isinstance(module, RadixAttention)]
    own = [(layer.k_scale, layer.v_scale) for layer in layers]
    if path := setting("quantization_param_path"):
        model.load_kv_cache_scales(path)
    found = {(x.layer_id, part): scale for x in layers for part, scale in enumerate((x.k_scale, x.v_scale))}
    for layer, scales in zip(layers, own, strict=True):  # this server's attention must not apply the file's
        layer.k_scale, layer.v_scale = scales
    return found


class Cast:
    def __init__(self, name: str, buffers: Sequence[torch.Tensor], converters: dict[int, Convert]) -> None:
        """`buffers` are all that a page has, in the order of its checksum. Some may need no conversion."""
        self._name = name
        self._sources = [(buffer, converters.get(buffer.data_ptr(), _bytes)) for buffer in buffers]
        widths = [convert(buffer[:1]).numel() for buffer, convert in self._sources]
        self._pages = max(1, min(REGION_BYTES // sum(widths), len(buffers[0]) // REGIONS))
        self._staged = [buffers[0].new_zeros(REGIONS * self._pages, n, dtype=torch.uint8) for n in widths]
        self._checksums = Checksums(self._staged)
        self._free: queue.SimpleQueue[tuple[int, torch.cuda.Stream | None]] = queue.SimpleQueue()
        device = buffers[0].device
        for region in range(REGIONS):
            stream = torch.cuda.Stream(device) if buffers[0].is_cuda else None  # type: ignore[no-untyped-call]
            self._free.put((region * self._pages, stream))
        Fence(torch.cuda.current_stream(device) if buffers[0].is_cuda else None).wait()

    @classmethod
    def of(cls, scheduler: Any, name: str, setting: Settings) -> "Cast":
        runners = [scheduler.tp_worker.model_runner]
        if scheduler.draft_worker is not None and setting("speculative_draft_kv_cache_dtype") in (
            None,
            "auto",
        ):
            runners += scheduler.draft_worker._draft_model_runners()
        converters = {at: c for runner in runners for at, c in conversions(runner, name, setting).items()}
        allocator = scheduler.token_to_kv_pool_allocator
        if (buffers := layouts.page_buffers(allocator)) is None:
            raise UnguardedError(f"{VARIABLE}: kvguard cannot find the pages of this model's pool")
        memory = allocator.get_kvcache().custom_mem_pool  # Mooncake's NVLink transport can send no other
        with torch.cuda.use_mem_pool(memory) if memory else contextlib.nullcontext():
            return cls(name, buffers, converters)

    def attach(self, manager: Any, args: Any) -> None:
        """Call before the manager announces and registers `args`."""
        by_address = {
            source.data_ptr(): b for (source, _), b in zip(self._sources, self._staged, strict=True)
        }
        staged = [by_address[address] for address in args.kv_data_ptrs]
        args.kv_data_ptrs = [buffer.data_ptr() for buffer in staged]
        args.kv_data_lens = [buffer.nbytes for buffer in staged]
        args.kv_item_lens = [buffer[0].nbytes for buffer in staged]
        args.kv_cache_dtype_str = self._name
        manager.send_kvcache = functools.partial(self._send, manager, manager.send_kvcache)
        # These would read the staging buffers at the pool's page numbers.
        manager.send_kvcache_slice = manager.send_kvcache_dcp = _refuse

    def sums(self, pages: Pages) -> bytes:
        """Return the checksums that these pages will have on the decode server. Waits."""
        parts = []
        for start in range(0, len(pages), self._pages):
            with self._staging(pages[start : start + self._pages]) as staged:
                numbers = torch.as_tensor(staged, dtype=torch.int64, device=self._staged[0].device)
                parts.append(self._checksums.of(numbers).cpu().numpy().tobytes())
        return b"".join(parts)

    def _send(
        self,
        manager: Any,
        send: Hook,
        session: str,
        pages: Pages,
        to: Any,
        at: Pages,
        *rest: Any,
        **more: Any,
    ) -> int:
        # With pages of another size, the writes would land in other requests' pages.
        if list(manager.decode_kv_args_table[session].dst_kv_item_lens) != manager.kv_args.kv_item_lens:
            return _refuse()
        for start in range(0, len(pages), self._pages):
            part = slice(start, start + self._pages)
            with self._staging(pages[part]) as staged:
                if failed := send(session, staged, to, at[part], *rest, **more):
                    return int(failed)
        return 0

    @contextlib.contextmanager
    def _staging(self, pages: Pages) -> Iterator[Pages]:
        """Cast `pages`, and give the staging buffers' pages that hold them. Those are zeroed afterwards."""
        first, stream = self._free.get()
        region = slice(first, first + len(pages))
        with torch.inference_mode(), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            try:
                numbers = torch.as_tensor(pages, dtype=torch.int64, device=self._staged[0].device)
                for (source, convert), staged in zip(self._sources, self._staged, strict=True):
                    staged[region] = convert(source[numbers])
                Fence(stream).wait()
                yield np.arange(region.start, region.stop, dtype=np.int32)
            finally:
                for staged in self._staged:
                    staged[region].zero_()
                self._free.put((first, stream))


def _bytes(pages: torch.Tensor) -> torch.Tensor:
    return pages.view(torch.uint8)


def _refuse(*_: Any, **__: Any) -> int:
    logger.error(
        "kvguard: a decode server's pages are not those that %s makes. Give both servers the same "
        "speculation, --dsa-decode-backend and, unless the model has only MLA, number of ranks",
        VARIABLE,
    )
    return _FAILED
