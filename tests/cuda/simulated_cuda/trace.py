"""What a process asked of the device, in order: the entries, and their file."""

import atexit
import collections
import functools
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import NamedTuple

HOST = 0
"""The host counts as one more stream. All of a process's threads share it."""

_LIBRARIES = {"torch", "triton", "simulated_cuda", *sys.stdlib_module_names}


class Site(NamedTuple):
    """The innermost caller that is not torch, Triton, the standard library or this package."""

    module: str
    function: str
    line: int

    @property
    def is_kvguard(self):
        return self.module.startswith(("kvguard.", "kvguard_kernels.")) and not self.is_test_tool

    @property
    def is_test_tool(self):
        return self.module.startswith(("kvguard.testing.", "kvguard_kernels.testing."))

    def __str__(self):
        return f"{self.module}:{self.line} in {self.function}"


class Access(NamedTuple):
    """Bytes of one allocation: a run from each of `starts` to its end in `ends`. Ints, or sorted arrays."""

    buffer: int
    starts: object
    ends: object
    writes: bool


class Work(NamedTuple):
    stream: int
    kind: str
    """"kernel" (Triton's), "operator" (torch's), "upload", "download" or "transfer" (over the network)."""
    name: str
    accesses: list
    site: Site


class Record(NamedTuple):
    """Gives the number `event` to all that `stream` has been asked to do so far."""

    stream: int
    event: int
    site: Site
    in_graph: bool = False


class Wait(NamedTuple):
    stream: int
    event: int
    name: str
    site: Site
    main_thread: bool


class Lend(NamedTuple):
    """`Tensor.record_stream`: the allocator will wait for `stream` before it reuses the buffer."""

    buffer: int
    stream: int
    site: Site


class Free(NamedTuple):
    """From here on the allocator may give the buffer to new work on `stream`, where it was allocated."""

    buffer: int
    stream: int


class Variant(NamedTuple):
    """A launch for which Triton would have compiled."""

    kernel: str
    specialization: str
    site: Site


class Mark(NamedTuple):
    """A moment of the host's: "serving", "forward" (with its mode), "forward end", "replay", or a test's."""

    name: str
    detail: str = ""


def caller():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return _site(frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame.f_lineno)


_site = functools.cache(Site)  # pickle writes one object only once
_unwritten = collections.deque()
_writing = threading.Lock()
add = _unwritten.append


def flush():
    """Called at each host wait, so the file is whole once the process has seen its work finish."""
    with _writing:
        if entries := [_unwritten.popleft() for _ in range(len(_unwritten))]:
            with open(Path(os.environ["SIMULATED_CUDA"], f"{os.getpid()}.trace"), "ab") as file:
                file.write(pickle.dumps(entries))


def start():
    Path(os.environ["SIMULATED_CUDA"]).mkdir(parents=True, exist_ok=True)
    atexit.register(flush)
    os.register_at_fork(after_in_child=_unwritten.clear)


def read(path):
    entries = []
    with open(path, "rb") as file:
        while True:
            try:
                entries += pickle.load(file)
            except (EOFError, pickle.UnpicklingError):  # the process may be writing the last part
                return entries
