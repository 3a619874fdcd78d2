"""The fork server of the test tools, with empty modules in SGLang's place so that it starts at once."""

import json
import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from traffic import eventually

from kvguard.testing import forkserver

PACKAGE = """
import os
IMPORTER, SETTING = os.getpid(), os.environ.get("SGLANG_SETTING")
"""
LAUNCHER = """
import json, os, sys, time, sglang
print(json.dumps([sglang.IMPORTER, sglang.SETTING, os.environ.get("OTHER")]), flush=True)
time.sleep(600) if sys.argv[1] == "stay" else sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def launch(tmp_path):
    for module in forkserver._PRELOADED:
        (tmp_path / module.replace(".", "/")).mkdir(parents=True)
    (tmp_path / "sglang/__init__.py").write_text(PACKAGE)
    (tmp_path / "launcher.py").write_text(LAUNCHER)

    def launch(argument="0", **env):
        (log := tmp_path / "log").write_text("")
        env = os.environ | env | {"PYTHONPATH": str(tmp_path)}
        process = forkserver.fork(sockets, "launcher", [argument], env, log)
        eventually(lambda: log.read_text().endswith("\n"))
        return process, json.loads(log.read_text())

    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are too long for a socket's address
        launch.sockets = sockets = Path(folder)
        yield launch


def test_a_forked_process_has_its_own_group_and_reports_how_it_ended(launch):
    assert launch("3")[0].wait() == 3
    process, _ = launch("stay")
    assert process.poll() is None
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == process.poll() == -signal.SIGKILL


def test_servers_share_imports_unless_a_variable_could_have_changed_them(launch):
    importer, *settings = launch(OTHER="a")[1]
    assert settings == [None, "a"]
    assert launch()[1] == [importer, None, None]
    other_importer, setting, _ = launch(SGLANG_SETTING="b")[1]
    assert other_importer != importer and setting == "b"


def test_a_changed_module_is_imported_again(launch, tmp_path):
    assert launch()[1][1] is None
    (tmp_path / "sglang/__init__.py").write_text(PACKAGE + "SETTING = 'edited'")
    assert launch()[1][1] == "edited"


def test_an_import_that_fails_is_reported(launch, tmp_path):
    (tmp_path / "sglang/__init__.py").write_text("raise ImportError('no such kernel')")
    with pytest.raises(ChildProcessError, match="no such kernel"):
        launch()


def test_a_fork_server_ends_when_its_socket_is_deleted(launch):
    importer = psutil.Process(launch()[1][0])
    for file in launch.sockets.iterdir():
        file.unlink()
    importer.wait(60)
    assert not importer.is_running()


def test_a_folder_that_others_can_use_is_refused(launch):
    launch.sockets.chmod(0o777)
    with pytest.raises(PermissionError, match="only you"):
        launch()
