"""Runs every GPU-marked test. A rehearsal runs the same files in Triton's interpreter."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import stock

from gpu_stages.report import Report

ROOT = Path(__file__).resolve().parents[2]
_NO_SUCH_TEST = 5


def run(report: Report, options: argparse.Namespace) -> None:
    report.note(sglang=stock.use())
    # Tests spend their time compiling, so they run side by side.
    with ThreadPoolExecutor(1 if report.simulated else 8) as pool:
        runs = {pool.submit(_run_file, path, report.simulated): path for path in _files()}
        try:
            for done in as_completed(runs):
                name, output = str(runs[done].relative_to(ROOT)), done.result().stdout
                passed = done.result().returncode in (0, _NO_SUCH_TEST)
                summary = output.strip().rpartition("\n")[2]
                result = {"what": name, "right": passed, "summary": summary}
                report.add(result, f"{name}: {summary if passed else output}")
        finally:
            pool.shutdown(cancel_futures=True)


def _files() -> list[Path]:
    """Find the files with GPU tests by their text. Collecting the others would make pytest import SGLang."""

    def marks(path: Path) -> bool:
        return path.exists() and "mark.gpu" in path.read_text()

    def uses_marked_fixture(path: Path) -> bool:
        return marks(path.with_name("conftest.py")) and "device" in path.read_text()

    return [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if marks(path) or uses_marked_fixture(path)
    ]


def _run_file(path: Path, simulated: bool) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", str(path)]
    paths = os.pathsep.join([str(stock.FOLDER), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [*command, "-m", "not long" if simulated else "gpu"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths, "SIMULATED_CUDA": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
