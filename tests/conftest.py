import gc
import os
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from recorder import Recorder

gc.disable()  # until the tests are imported, which it would only slow

import torch  # noqa: E402

# Triton decides between compiling and interpreting when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("SGLANG_PLATFORM", "kvguard_cpu")
    # SGLang would compile some of its small functions with a C++ compiler, for seconds in each server.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

# A fork server outlives the run by a few minutes, so that the next run starts its servers quickly too.
os.environ.setdefault("KVGUARD_FORK_SERVERS", f"{tempfile.gettempdir()}/kvguard-fork-servers-{os.getuid()}")

# Here and not in a hook, since the conftest files below this one import kvguard before any hook runs.
_recorder = Recorder(records) if (records := os.environ.get("CITATIONS_RECORDS")) else None

_COMMON = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow], "database": None}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

_seconds_by_file = Counter()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out long tests, unless their file is named")


def pytest_configure(config):
    if _recorder is not None:
        config.pluginmanager.register(_recorder)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(session, config, items):
    """Put the slow files first, so that both workers end on short ones and at about the same time."""
    long = {item for item in items if item.get_closest_marker("long")}
    if config.getoption("quick"):
        left_out = {item for item in long if not session.isinitpath(item.path)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:], long = [item for item in items if item not in left_out], long - left_out
    slow = {item.path for item in long}
    folders = {"deployments": 0, "server": 1, "cuda": 1, "fleet": 1, "audit": 2, "front": 2}
    items.sort(key=lambda item: (item.path not in slow, folders.get(item.path.parent.name, 3)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    try:
        return (yield)
    finally:
        gc.freeze()  # so that the garbage collector does not visit all of torch and SGLang again
        gc.enable()


def pytest_runtest_logreport(report):
    _seconds_by_file[report.nodeid.partition("::")[0]] += report.duration


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("durations") is not None:
        terminalreporter.section(f"seconds by file, {_seconds_by_file.total():.0f} in all")
        for file, seconds in _seconds_by_file.most_common():
            if seconds >= 2:
                terminalreporter.line(f"{seconds:7.1f}s {file}")
