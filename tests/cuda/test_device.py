"""The simulated device sees the mistakes that are planted in small programs, and nothing in right ones."""

import os
import subprocess
import sys

import planted
import pytest
import simulated_cuda
from simulated_cuda import judge, trace


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Each program's part of the trace. The device patches torch for good, so it gets its own process."""
    folder = tmp_path_factory.mktemp("traces")
    subprocess.run(
        [sys.executable, planted.__file__], env=os.environ | simulated_cuda.environment(folder), check=True
    )
    (path,) = folder.glob("*.trace")
    parts, part = {}, []
    for entry in trace.read(path):
        if type(entry) is trace.Mark and entry.name == "program":
            part = parts[entry.detail] = []
        part.append(entry)
    return parts


@pytest.mark.parametrize("name", planted.RACING | planted.ORDERED)
def test_unordered_accesses_are_races_and_ordered_ones_are_not(programs, name):
    assert len(judge.races(programs[name], everyones=True)) == (name in planted.RACING)


def test_a_race_names_both_accesses(programs):
    ((first, second),) = judge.races(programs["no wait"])
    assert first.startswith("index reads") and first.endswith("in read_then_scrub")
    assert second.startswith("_scrub_kernel writes") and "kvguard_kernels" in second


def test_memory_that_kvguard_never_touches_is_not_judged(programs):
    assert not judge.races(programs["pinned memory read early"])


@pytest.mark.parametrize("mode", ["", " in inference mode"])
@pytest.mark.parametrize("name", planted.WAITING | planted.NOT_WAITING)
def test_a_hidden_wait_is_recorded_with_its_caller(programs, name, mode):
    callers = {entry.site.function for entry in programs[name + mode] if type(entry) is trace.Wait}
    assert callers == ({"<lambda>"} if name in planted.WAITING else set())


@pytest.mark.parametrize(
    ("name", "stalls"), [("behind the forward", 1), ("beside the forward", 0), ("where others wait too", 0)]
)
def test_a_stall_is_a_wait_for_the_newest_forward_that_only_kvguard_makes(programs, name, stalls):
    steps = judge.steps(programs[name])
    assert [[work.kind for work in step.work] for step in steps] == [["upload"]] * 2
    assert [stall.endswith("in layout_of") for stall in judge.stalls(steps)] == [True] * stalls


def test_a_variant_is_recorded_when_triton_would_compile(programs):
    """Of five launches only the second is like an earlier one: a value, a dtype and an alignment differ."""
    kernels = [entry.kernel for entry in programs["variants"] if type(entry) is trace.Variant]
    assert kernels.count("add_one") == 4
    assert [variant.kernel for variant in judge.variants(programs["variants"])] == ["_untag_kernel"]
