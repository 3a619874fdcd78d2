"""Trying work that may crash, run for hours or fill the memory, in a disposable process."""

import contextlib
import gc
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from setproctitle import setproctitle


class Sandbox:
    """Forks a helper at once, which forks each trial. Make it early: forking a large process stalls it."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._lock = threading.Lock()
        if os.fork() == 0:
            _serve(theirs)
        theirs.close()

    def prepare(self, work: Callable[[], object]) -> bool:
        """Run trusted work in the helper. All later trials inherit what it leaves in memory."""
        return self._send(b"p", work)

    def survives(self, work: Callable[[], object], seconds: float, memory: int) -> bool:
        """Whether the work returns in time, within `memory` more bytes. It must be picklable."""
        return self._send(b"t", (work, seconds, memory))

    def close(self) -> None:
        self._socket.close()

    def _send(self, kind: bytes, job: object) -> bool:
        ours, theirs = Pipe()
        with ours:
            with theirs, self._lock:
                socket.send_fds(self._socket, [kind], [theirs.fileno()])
            try:
                ours.send(job)
                return bool(ours.recv())
            except (EOFError, ConnectionError):
                return False


def _serve(jobs: socket.socket) -> NoReturn:
    """Ends when the process that made it does."""
    try:
        setproctitle("kvguard::sandbox")  # or operators and their tools take it for a second scheduler
        gc.freeze()  # inherited objects must not close descriptors whose numbers are in use again
        os.closerange(3, jobs.fileno())
        os.closerange(jobs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while (message := socket.recv_fds(jobs, 1, 1))[0]:
            with Connection(message[1][0]) as connection, contextlib.suppress(Exception):
                if message[0] == b"p":
                    connection.recv()()
                    connection.send(True)
                elif os.fork() == 0:
                    _try(connection)
    finally:
        os._exit(0)


def _try(connection: Connection) -> NoReturn:
    try:
        work, seconds, memory = connection.recv()
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + memory, held + memory))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_REAL, seconds)
        os.nice(10)
        work()
        connection.send(True)
    finally:
        os._exit(0)
