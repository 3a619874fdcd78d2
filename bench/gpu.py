"""Prove kvguard on a GPU: its kernels, and whole servers beside stock SGLang. Needs no network.

    python bench/gpu.py                          every stage, each within 8 minutes
    python bench/gpu.py drills speed             only these
    python bench/gpu.py speed --batches 64       all of the stage's time on one batch, for a tighter interval
    python bench/gpu.py speed -- --page-size 64  flags for both servers
    python bench/gpu.py --rehearse               tiny sizes on the simulated device, with no GPU

Each stage writes bench/out/gpu/STAGE.json as it goes. Exits 1 if a result is wrong or a stage does not
finish; a missed target is only shown. docs/benchmarks.md has the method.
"""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from gpu_stages.report import Report

ROOT = Path(__file__).resolve().parent.parent
# Each stage's module in gpu_stages, and the arguments of its `run`.
STAGES = {
    "tests": ("tests", {}),
    "kernels": ("kernels", {}),
    "drills": ("drills", {}),
    "drills-fp8": ("drills", {"fp8": True}),
    "drills-fused": ("drills", {"fp8": True, "fused": True}),
    "speed": ("speed", {"target": 0.999}),
    "speed-control": ("speed", {"guarded": False}),
    "speed-fused": ("speed", {"fused": True}),
    "speed-bytes": ("speed", {"check_bytes": True}),
}
_SECONDS_TO_STOP = 10


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--rehearse", action="store_true", help="its times mean nothing, and are not judged")
    parser.add_argument("--seconds", type=float, default=480, help="the limit for each stage")
    parser.add_argument("--batches", type=int, nargs="+", choices=range(1, 65), metavar="N")
    parser.add_argument("--model", type=Path, help="a model's folder, for the speed stages")
    parser.add_argument("--out", type=Path, help="a folder for the results")
    parser.add_argument("--inside", choices=STAGES, help=argparse.SUPPRESS)
    cut = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:cut])
    options.flags = words[cut + 1 :]
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage {', '.join(sorted(unknown))}; choose from {', '.join(STAGES)}")
    if not options.seconds > _SECONDS_TO_STOP:
        parser.error(f"--seconds must be above {_SECONDS_TO_STOP}")
    options.rehearse |= bool(os.environ.get("SIMULATED_CUDA"))  # that device calls itself an H100
    options.out = options.out or ROOT / "bench" / "out" / ("gpu-simulated" if options.rehearse else "gpu")
    if not options.rehearse and not importlib.import_module("torch").cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs without one")
    return options


def run_here(stage: str, options: argparse.Namespace) -> int:
    module, arguments = STAGES[stage]
    report = Report(stage, options.out, options.rehearse, options.seconds - _SECONDS_TO_STOP)
    importlib.import_module(f"gpu_stages.{module}").run(report, options, **arguments)
    return int(not report.finish())


def run_apart(stage: str, options: argparse.Namespace) -> str:
    """Run a stage in a new process, since Triton reads its mode once, and a hung GPU call cannot be left."""
    path = [ROOT / "src", ROOT / "kernels", *[ROOT / "tests" / "cuda"] * options.rehearse]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, path), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as traces:
        if options.rehearse:
            environment |= {"SIMULATED_CUDA": traces, "CUDA_VISIBLE_DEVICES": ""}
        process = psutil.Popen(
            [sys.executable, __file__, f"--inside={stage}", *sys.argv[1:]], env=environment
        )
        try:
            return "FAILED" if process.wait(options.seconds - _SECONDS_TO_STOP) else "passed"
        except psutil.TimeoutExpired:
            return "STOPPED at its limit"
        finally:
            if process.is_running():
                stop(process)


def stop(stage: psutil.Popen) -> None:
    """End a stage and all that it started. Its servers have process groups of their own."""
    started = stage.children(recursive=True)
    stage.send_signal(signal.SIGINT)  # so that it removes its folders
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    try:
        stage.communicate(timeout=_SECONDS_TO_STOP / 2)
    except subprocess.TimeoutExpired:
        for process in (*stage.children(recursive=True), stage):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def main() -> int:
    options = parse(sys.argv[1:])
    if options.inside:
        return run_here(options.inside, options)
    outcomes = []
    for stage in options.stages or STAGES:
        began = time.monotonic()
        outcomes.append((stage, run_apart(stage, options), time.monotonic() - began))
    for stage, outcome, seconds in outcomes:
        label = "[simulated] " * options.rehearse
        print(f"{label}{stage}: {outcome}, {seconds:.0f} s, {options.out / stage}.json")
    return int(any(outcome != "passed" for _, outcome, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
