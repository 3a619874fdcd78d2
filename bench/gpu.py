"""Run every GPU-marked test, then time the gate, the scrub and attention beside SGLang's Triton kernels.

    python bench/gpu.py               # on an NVIDIA GPU
    python bench/gpu.py --rehearse    # the same steps at tiny sizes, in Triton's interpreter

Needs torch, triton, pytest and hypothesis, and either SGLang or the folder that bench/stock.py fetches.
Writes bench/out/gpu.json. Exits 1 if a test fails or a timed result is wrong; a missed target is only shown.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import stock
import torch

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(ROOT / "src"), str(ROOT / "kernels")]
TEST_SECONDS = 300


def gpu_test_files() -> list[Path]:
    """Find the files with GPU tests by their text. Collecting the others would make pytest import SGLang."""

    def marks(path: Path) -> bool:
        return path.exists() and "mark.gpu" in path.read_text()

    def uses_marked_fixture(path: Path) -> bool:
        return marks(path.with_name("conftest.py")) and "device" in path.read_text()

    return [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if marks(path) or uses_marked_fixture(path)
    ]


def run_tests(path: Path, rehearse: bool) -> dict:
    paths = [str(stock.FOLDER), *SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", str(path)]
    try:
        run = subprocess.run(
            [*command, "-m", "not long" if rehearse else "gpu"],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=None if rehearse else TEST_SECONDS,
        )
        passed, output = run.returncode in (0, 5), run.stdout  # 5: the file has no such test
    except subprocess.TimeoutExpired:
        passed, output = False, f"not finished in {TEST_SECONDS} s"
    summary = output.strip().rpartition("\n")[2]
    print(f"{path.relative_to(ROOT)}: {summary if passed else output}", flush=True)
    return {"file": str(path.relative_to(ROOT)), "passed": passed, "summary": summary}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="its times mean nothing")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "bench" / "out" / "gpu.json")
    options = parser.parse_args()
    if options.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif torch.cuda.is_available():
        os.environ.pop("TRITON_INTERPRET", None)
    else:
        parser.error("torch sees no GPU; --rehearse runs without one")
    began = time.monotonic()
    sys.path[:0] = SOURCES
    report = {"sglang": stock.use(), "torch": torch.__version__, "rehearsal": options.rehearse}

    # Triton reads its mode when it is first imported.
    import gpu_timing
    import triton

    report |= {
        "triton": triton.__version__,
        "gpu": None if options.rehearse else torch.cuda.get_device_name(),
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Tests spend their time compiling, so they run side by side, and end before anything is timed.
        with ThreadPoolExecutor(1 if options.rehearse else 8) as pool:
            files = [] if options.skip_tests else gpu_test_files()
            report["tests"] = list(pool.map(lambda path: run_tests(path, options.rehearse), files))
        report["timings"] = []
        for entry in gpu_timing.measure(options.rehearse):
            report["timings"].append(entry)
            print(gpu_timing.describe(entry), flush=True)
    finally:
        report["seconds"] = round(time.monotonic() - began)
        options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{options.out}, in {report['seconds']} s")
    return int(
        not all(t["passed"] for t in report["tests"]) or not all(t["right"] for t in report["timings"])
    )


if __name__ == "__main__":
    sys.exit(main())
