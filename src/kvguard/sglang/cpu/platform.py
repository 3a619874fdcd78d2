"""SGLang's CPU platform, declared out of tree so that it needs no CPU build of `sgl_kernel`."""

import os
from typing import Any

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class CpuPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    # Triton runs on a CPU only in its interpreter.
    capabilities = PlatformCapabilities(supports_triton=os.environ.get("TRITON_INTERPRET") == "1")

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        # The only ways of copying to a host pool that `host_pools` provides.
        server_args.hicache_io_backend = "direct"
        if server_args.hicache_mem_layout != "page_first_direct":
            server_args.hicache_mem_layout = "layer_first"
        if server_args.dtype in ("float16", "float32"):  # SGLang assumes a bfloat16 model
            os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", server_args.dtype)

    def init_backend(self) -> None:
        from kvguard.sglang.cpu import dspark, host_pools, kernels, pinning, ranks, sparse, states

        dspark.install()
        host_pools.install()
        kernels.install()
        pinning.install()
        ranks.install()
        sparse.install()
        states.install()

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return bool(self.capabilities.supports_triton) and algorithm in ("EAGLE", "EAGLE3", "DSPARK")

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == "triton"

    def get_speculative_cache_locs_fn(self) -> Any:
        from kvguard.sglang.cpu import kernels

        return kernels.cache_locs
