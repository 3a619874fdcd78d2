"""Compiling what a launcher would launch, without a GPU, and reading the machine code that results."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_SHARED_BYTES_PER_SM = {80: 164 * 1024, 86: 100 * 1024, 89: 100 * 1024, 90: 228 * 1024, 100: 228 * 1024}
_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+([^;]*);", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


def compile_launches(launcher: Callable[[], object], sm: int) -> list[dict]:
    """Call the launcher on CPU tensors, and describe each kernel that it launches.

    Going through the launcher keeps the JIT's specialisation on alignment, without which the same
    source compiles to several times the instructions.
    """
    target = GPUTarget("cuda", sm, 32)
    backend = make_backend(target)
    kernels = []

    def compile_instead(function, *args, grid, warmup, **keywords):
        bind = create_function_from_signature(function.signature, function.params, backend)
        options, *source = function._pack_args(backend, keywords, *bind(*args, **keywords))
        kernels.append(triton.compile(ASTSource(function, *source), target=target, options=vars(options)))

    with mock.patch.object(JITFunction, "run", compile_instead):
        launcher()
    return [_describe(kernel, sm) for kernel in kernels]


def _describe(kernel, sm: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        dump = subprocess.run(
            [_TOOLS / "cuobjdump", "-res-usage", "-sass", cubin],
            env={"PATH": str(_TOOLS)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    registers, stack = (int(re.search(rf"\b{name}:(\d+)", dump)[1]) for name in ("REG", "STACK"))
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    return {
        "kernel": kernel.name,
        "registers": registers,
        "spill_bytes": stack,
        "shared_bytes": shared,
        "warps": warps,
        "resident_blocks": _resident_blocks(registers, shared, warps, sm),
        "loops": _softmax_loops(dump),
    }


def _resident_blocks(registers: int, shared: int, warps: int, sm: int) -> int:
    # An SM has four banks of 16,384 registers, given out 256 at a time, and keeps 1 KiB a block for itself.
    by_registers = 4 * (16384 // (triton.cdiv(registers, 8) * 256)) // warps
    return min(
        by_registers, _SHARED_BYTES_PER_SM[sm] // (shared + 1024), (48 if sm in (86, 89) else 64) // warps
    )


def _softmax_loops(dump: str) -> list[int]:
    """Return the length of each loop that takes an exponential, which picks out the key loops."""
    code = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(dump) if text != "NOP"]
    ends = {}
    for address, text in code:
        if (branch := _BRANCH.search(text)) and (head := int(branch[1], 16)) < address:
            ends[head] = address
    bodies = [
        [text for address, text in code if head <= address <= end] for head, end in sorted(ends.items())
    ]
    # A jump back from a wait that was moved past the kernel's exit is no loop.
    return [len(body) for body in bodies if "MUFU.EX2" in " ".join(body) and "EXIT" not in " ".join(body)]
