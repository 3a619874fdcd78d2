"""SGLang's CPU platform, declared out of tree so that it needs no CPU build of `sgl_kernel`."""

import os

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class CpuPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    # Triton runs on a CPU only in its interpreter.
    capabilities = PlatformCapabilities(supports_triton=os.environ.get("TRITON_INTERPRET") == "1")

    def get_default_attention_backend(self) -> str:
        return "torch_native"
