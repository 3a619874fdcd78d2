"""The check of the threat model's citations: it sees into other processes, and it fails on a false one."""

import os
import subprocess
import sys
from pathlib import Path

import judge
import pytest

KEY, DIGEST = "policy/keys.py::generate_key", "policy/keys.py::key_digest"
TESTS = """
import signal, subprocess, sys, pytest

def killed(call):
    code = f"import os; from kvguard.policy import keys; keys.{call}; os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL

@pytest.fixture(scope="module")
def server():
    killed("generate_key()")

def test_first(server):
    killed("key_digest('kvg_' + 'a' * 43)")

def test_second(server):
    pass

def test_third():
    pass

def test_skipped():
    pytest.skip()
"""
CONFTEST = """
from recorder import Recorder

def pytest_configure(config):
    config.pluginmanager.register(Recorder("records"))
"""


def test_a_test_is_credited_with_its_killed_processes_and_its_fixtures_and_no_more(tmp_path):
    (tmp_path / "test_recorded.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here), str(here / "site"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=env, check=True)
    ran = {test.split("::")[1]: ran & {KEY, DIGEST} for test, ran in judge.read(tmp_path / "records").items()}
    assert ran == {"test_first": {KEY, DIGEST}, "test_second": {KEY}, "test_third": set()}


RAN = {"t.py::test_f": {"a.py::f"}, "t.py::test_g": {"a.py::g"}}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("| `a.py::f`, `a.py::g` | `t.py::test_f`, `t.py::test_g` |", []),
        ("| `a.py::f` | `t.py::test_f`, `t.py::test_g` |", ["t.py::test_g does not run a.py::f"]),
        (
            "| `a.py::f`, `a.py::g` | `t.py::test_f` |",
            ["no test of the row runs a.py::g\n    it is run by t.py::test_g"],
        ),
        ("| `a.py::f` | `t.py::test_gpu` |", ["t.py::test_gpu never ran"]),
        ("| `a.py::f` | `t.py::test_gpu`, which **has not run** |", []),
        ("See `a.py::f`, `t.py::test_g` and `t.py::test_gone`.", ["t.py::test_gone never ran"]),
    ],
)
def test_each_false_citation_is_named(line, expected):
    assert list(judge.complaints(line, RAN)) == [f"line 1: {complaint}" for complaint in expected]


def test_the_judge_finds_the_rows_of_every_guarantee():
    for section in judge.THREAT_MODEL.read_text().split("\n### G")[1:]:
        assert any(functions for _, _, functions, _ in judge.citations(section)), section[:40]
