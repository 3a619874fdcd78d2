"""Makes SGLang resolve its arguments as on a given GPU, whatever this machine has. No kernel can run."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from unittest import mock

import torch
from sglang.srt import platforms, runtime_context
from sglang.srt.arg_groups import validation_hook
from sglang.srt.platforms.cuda import CudaSRTPlatform

from kvguard.sglang.preflight.hardware import GPUS
from kvguard.sglang.versions import IS_1_0

_DRIVER = (580,)
_PROBES = "sglang.srt.utils.device" if IS_1_0 else "sglang.srt.utils.common"


@contextlib.contextmanager
def as_on(gpu: str) -> Iterator[None]:
    """It changes SGLang's globals for its length, so nothing may be served by this process meanwhile."""
    sm, mebibytes = GPUS[gpu]
    capability, hopper, blackwell = divmod(sm, 10), sm // 10 == 9, sm // 10 == 10
    facts = dict.fromkeys(runtime_context._PLATFORM_PROBES, False) | {
        "is_cuda": True,
        "has_flashinfer": True,
        "is_sm90": hopper,
        "is_hopper_with_cuda_12_3": hopper,
        "is_sm100": blackwell,
        "is_sm100_or_sm110": blackwell,
        "is_blackwell": blackwell,
    }
    # What SGLang's resolution asks of the machine directly, and not through those facts.
    probes = {
        "get_device": lambda *_, **__: "cuda",
        "get_device_sm": lambda: sm,
        "get_device_memory_capacity": lambda *_, **__: mebibytes,
        "get_nvidia_driver_version": lambda: _DRIVER,
        "is_flashinfer_available": lambda: True,
        "is_mnnvl_fabric_device": lambda: False,
        "is_sm90_supported": lambda *_: hopper,
        "is_sm100_supported": lambda *_: blackwell,
    }
    home = vars(importlib.import_module(_PROBES))
    swaps: dict[str, tuple[object, object]] = {name: (home[name], probe) for name, probe in probes.items()}
    swaps["current_platform"] = swaps["_current_platform"] = (platforms.current_platform, CudaSRTPlatform())
    with (
        runtime_context.override_platform(**facts, device_sm=sm, device_capability=capability),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_, **__: capability),
        mock.patch.object(validation_hook, "validate_ib_devices", lambda devices: devices),
    ):
        _swap(swaps)
        try:
            yield
        finally:  # also in the modules that were imported meanwhile
            _swap({name: (new, old) for name, (old, new) in swaps.items()})


def _swap(swaps: Mapping[str, tuple[object, object]]) -> None:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("sglang.srt."):
            names = vars(module)
            names |= {name: new for name, (old, new) in swaps.items() if name in names and names[name] is old}
