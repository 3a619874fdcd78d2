"""The GPUs for which a launch can be judged. The command line reads this without loading SGLang."""

GPUS: dict[str, tuple[int, int]] = {
    "a100": (80, 81_920),
    "h100": (90, 81_559),
    "h200": (90, 143_771),
    "b200": (100, 183_359),
    "b300": (103, 275_040),
}
"""Each one's compute capability, as in sm_90, and its memory in MiB."""
