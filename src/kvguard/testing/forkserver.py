"""A process that imports SGLang once, and forks a server for each test that asks.

Imports take three quarters of a server's start. The standard library's fork server does not fit. A process
can have only one and cannot share it with others, while SGLang needs one for each environment that it is
imported in.

This file also runs as the fork server's script. It imports nothing of kvguard, so that each server
imports the code under test afresh, and attaches its hooks as any other server does.
"""

import contextlib
import fcntl
import gc
import hashlib
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from setproctitle import setproctitle

IDLE_SECONDS = 300
"""A fork server ends when it has had no server for this long, or when its socket is deleted."""

_PRELOADED = (
    "sglang.srt.managers.scheduler",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
)
# Variables that an import may read. Servers share a fork server only if they agree on all of them.
_READ_EARLY = ("SGLANG_", "TRITON_", "TORCH", "CUDA_", "HF_", "OMP_", "LD_", "PYTHON")
_READ_LATE = (
    "SGLANG_CPU_OMP_THREADS_BIND",
    "SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES",
    "SGLANG_GRAMMAR_MAX_POLL_ITERATIONS",
    "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR",
    "SGLANG_MAX_NEW_TOKENS_LIMIT",
    "SGLANG_TIMEOUT_KEEP_ALIVE",
    "SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT",
)

_started: list[subprocess.Popen[bytes]] = []
"""Kept because Python warns when the handle of a running process is dropped."""


class Forked:
    """A fork server's child, with the part of `subprocess.Popen` that concerns a running process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.pid = int(connection.recv_bytes())
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout or 0)
            self.returncode = int(self._connection.recv_bytes())
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def fork(sockets: Path, module: str, arguments: Sequence[str], env: Mapping[str, str], log: Path) -> Forked:
    """Do as `python -m module` in a session of its own, through a fork server that listens in `sockets`."""
    sockets.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sockets.lstat().st_uid != os.getuid() or sockets.lstat().st_mode & 0o077:
        raise PermissionError(f"{sockets} must be a folder that only you can use")
    path = filter(_needed_early, env.get("PYTHONPATH", "").split(os.pathsep))
    shared = {name: value for name, value in env.items() if name not in _READ_LATE}
    shared["PYTHONPATH"] = os.pathsep.join(path)
    address = sockets / _name(shared)
    request = {"argv": [module, *arguments], "env": dict(env), "log": str(log), "cwd": os.getcwd()}
    for _ in range(2):  # one that is out of date, or just ending, hangs up
        with contextlib.suppress(EOFError, ConnectionError):
            connection = _connect(address, shared)
            connection.send_bytes(json.dumps(request).encode())
            return Forked(connection)
    raise ChildProcessError(f"the fork server ended:\n{address.with_suffix('.log').read_text()[-8000:]}")


def _needed_early(entry: str) -> bool:
    """A folder that a test adds to PYTHONPATH can join after the fork, unless it changes what is imported."""
    if entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        return True
    return any(Path(entry, name).exists() for name in ("sitecustomize.py", "sglang", "kvguard"))


def _name(env: Mapping[str, str]) -> str:
    # SGLang sets the variables for the compilers' cache folders when it is imported. Whether a caller has
    # them depends only on what it has imported, so they are ignored.
    early = {name: env[name] for name in env if name.startswith(_READ_EARLY) and "_CACHE_" not in name}
    network = os.readlink("/proc/self/ns/net")
    identity = json.dumps([sys.executable, __file__, network, early], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _connect(address: Path, env: Mapping[str, str]) -> Connection:
    with open(address.with_suffix(".log"), "ab") as log, socket.socket(socket.AF_UNIX) as client:
        fcntl.flock(log, fcntl.LOCK_EX)
        try:
            if client.connect_ex(str(address)):
                address.unlink(missing_ok=True)
                log.truncate(0)
                # Bound here, so that callers can queue while the fork server is still importing.
                with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
                    command = [sys.executable, "-P", __file__]
                    streams: Any = {"stdin": listener, "stdout": log, "stderr": log}
                    _started.append(subprocess.Popen(command, env=env, start_new_session=True, **streams))
                    client.connect(str(address))
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)  # closing would not do: the fork server has the file too
        return Connection(client.detach())


def _main() -> None:
    # SGLang sets its processes' titles. The first call of `setproctitle` must come before the environment is
    # changed.
    setproctitle("kvguard::fork-server")
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    began, given = time.time(), dict(os.environ)
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # a collection in a server then neither visits these objects nor copies their pages
    gc.enable()
    set_by_imports = dict(os.environ.items() - given.items())

    connection = _accept_and_fork(listener, began)
    request = json.loads(connection.recv_bytes())
    if pid := os.fork():  # this process stays only to report how the server ended
        with contextlib.suppress(ConnectionError):
            while os.getsid(pid) != pid:  # the caller may signal the group as soon as it has the id
                time.sleep(0.001)
            connection.send_bytes(b"%d" % pid)
            connection.send_bytes(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    connection.close()
    _become(request, set_by_imports)


def _accept_and_fork(listener: socket.socket, began: float) -> Connection:
    """Return in a child, once for each caller. The fork server itself leaves by ending."""
    named = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    files = [file for file in named if isinstance(file, str) and os.path.exists(file)]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    listener.settimeout(1)
    busy = time.monotonic()
    while time.monotonic() < busy + IDLE_SECONDS and os.path.exists(listener.getsockname()):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)  # raises unless there is a child
            busy = time.monotonic()
        with contextlib.suppress(TimeoutError), listener.accept()[0] as caller:
            if any(not os.path.exists(file) or os.stat(file).st_ctime > began for file in files):
                listener.close()  # before the caller sees the hang-up and tries again
                break
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return Connection(caller.detach())
            busy = time.monotonic()
    os._exit(0)


def _become(request: dict[str, Any], set_by_imports: Mapping[str, str]) -> None:
    with open(request["log"], "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"] | set_by_imports)
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path += [entry for entry in path if entry and entry not in sys.path]
    importlib.invalidate_caches()
    sys.argv = request["argv"]
    setproctitle(" ".join([sys.executable, "-m", *sys.argv]))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
