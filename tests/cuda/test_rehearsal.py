"""bench/gpu.py runs on the simulated device, and judges only what a real GPU has measured."""

import importlib
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.mark.long
def test_a_rehearsal_runs_each_kind_of_stage_and_is_never_judged(tmp_path):
    """The other stages differ from these in their flags, but for `tests`, whose files CI runs anyway."""
    stages = ["kernels", "drills-fused", "speed"]
    command = [sys.executable, BENCH / "gpu.py", *stages, "--rehearse", "--out", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(line.startswith("[simulated] ") and "target" not in line for line in run.stdout.splitlines())

    reports = [json.loads((tmp_path / f"{stage}.json").read_text()) for stage in stages]
    assert [(r["simulated"], r["gpu"], r["finished"]) for r in reports] == [(True, None, True)] * len(stages)
    assert not any("target" in result for report in reports for result in report["results"])
    kernels, drills, speed = ({result["what"]: result for result in r["results"]} for r in reports)
    assert kernels.keys() == {"floor", "record", "compare", "gate", "scrub", "decode", "extend"}
    assert drills.keys() >= {"tokens", "after the gate", "churn", "stock server", "ours server"}
    assert drills["flipped bit"]["incidents"] == ["bytes"]
    assert [server["attention_backend"] for server in reports[1]["servers"].values()] == ["triton", "kvguard"]
    assert speed["decode"]["throughput"]["resolves"] > 0 < speed["prefill"]["latency"]["resolves"]


def test_the_interval_covers_the_true_ratio_19_times_in_20_whatever_both_runs_share(bench):
    ratio, rng = bench("paired").Ratio, random.Random(0)

    def measure(truth, noise):
        speeds = [rng.uniform(1, 2) for _ in range(6)]
        return ratio.of([speed * truth * rng.lognormvariate(0, noise) for speed in speeds], speeds)

    intervals = [measure(0.99, 0.01) for _ in range(1000)]
    assert 930 <= sum(found.low <= 0.99 <= found.high for found in intervals) <= 970
    cases = {(0.9995, 1e-5): "met", (0.9985, 1e-5): "missed", (0.9995, 0.1): "unresolved"}
    assert {case: measure(*case).at_least(0.999) for case in cases} == cases


@pytest.mark.parametrize("simulated", [False, True])
def test_a_result_is_saved_at_once_and_a_wrong_one_fails_its_stage(bench, tmp_path, monkeypatch, simulated):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    report = bench("gpu_stages.report").Report("speed", tmp_path, simulated, seconds=60)
    report.add({"what": "decode", "right": True}, "a line", "missed")
    saved = json.loads((tmp_path / "speed.json").read_text())
    assert not saved["finished"]
    assert (saved["gpu"], saved["results"][0].get("target")) == (
        (None, None) if simulated else ("a GPU", "missed")
    )
    assert report.finish()
    report.add({"what": "prefill", "right": False}, "a line")
    assert not report.finish()
