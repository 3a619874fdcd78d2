"""Streams, events and graphs, with the interface of `torch.cuda`'s."""

import contextlib
import itertools
import threading

import torch

from simulated_cuda import trace
from simulated_cuda.trace import HOST, Mark, Record, Wait, Work

DEVICE = torch.device("cuda", 0)
_POLLS = 8
_event_numbers = itertools.count()
_streams = []


class _Thread(threading.local):
    stream = None
    graph = None
    """The graph that is being captured."""


_thread = _Thread()
forwards = 0
"""How many forwards have begun."""


def current_stream(device=None):
    return _thread.stream or default_stream()


def default_stream(device=None):
    return _streams[0]


def set_stream(stream):
    _thread.stream = stream


def is_current_stream_capturing():
    return _thread.graph is not None


@contextlib.contextmanager
def as_cpu():
    """Let tensors be the CPU tensors that they are, and trace nothing."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def issue(kind, name, accesses, again):
    """Trace work that was just done. A graph keeps `again`, which repeats it and returns its accesses."""
    site = trace.caller()
    if _thread.graph is None:
        trace.add(Work(current_stream().stream_id, kind, name, accesses, site))
    else:
        _thread.graph.nodes.append(
            lambda stream: trace.add(Work(stream.stream_id, kind, name, again(), site))
        )


def block(name, stream=None):
    """The host waits for all that a stream, by default the current one, has been asked to do."""
    (stream or current_stream()).record_event().block(name)


def synchronize(device=None):
    for stream in _streams:
        block("synchronize", stream)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._external = external
        self._number = None

    def record(self, stream=None):
        site = trace.caller()
        if _thread.graph is None:
            self._record(stream or current_stream(), site, in_graph=False)
        elif self._external:
            _thread.graph.nodes.append(lambda stream: self._record(stream, site, in_graph=True))

    def _record(self, stream, site, in_graph):
        self._number, self._forward, self._polls = next(_event_numbers), forwards, 0
        trace.add(Record(stream.stream_id, self._number, site, in_graph))

    def wait(self, stream=None):
        if _thread.graph is None:  # a graph runs its branches one after the other
            self._hold((stream or current_stream()).stream_id, "wait")

    def synchronize(self):
        self.block("synchronize")

    def query(self):
        """The device is slow: an event behind the newest forward is done only after many polls."""
        if self._number is not None and self._forward == forwards and self._polls < _POLLS:
            self._polls += 1
            return False
        self.block("query")
        return True

    def block(self, name):
        if _thread.graph is not None:
            raise RuntimeError(f"simulated CUDA: {name} waits for the device while a graph is captured")
        self._hold(HOST, name)
        self._polls = _POLLS
        trace.flush()

    def _hold(self, stream, name):
        if self._number is not None:
            on_main = threading.current_thread() is threading.main_thread()
            trace.add(Wait(stream, self._number, name, trace.caller(), on_main))

    def elapsed_time(self, end):
        """The device has no clock. This is not zero, because callers divide by it."""
        return 1.0


class Stream:
    device, device_index = DEVICE, 0

    def __init__(self, device=None, priority=0):
        _streams.append(self)
        self.stream_id = self.cuda_stream = len(_streams)
        self.priority = priority
        self._outer = []

    @staticmethod
    def priority_range():
        return 0, -3

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        stream.record_event().wait(self)

    def synchronize(self):
        block("synchronize", self)

    def query(self):
        block("query", self)
        return True

    def __enter__(self):
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._outer.pop())


class StreamContext:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self._outer = current_stream()
        set_stream(self.stream or self._outer)

    def __exit__(self, *_):
        set_stream(self._outer)


class CUDAGraph:
    """A replay repeats the captured work on the captured tensors, and runs none of the Python around it."""

    def __init__(self, keep_graph=False):
        self.nodes = []

    def capture_begin(self, *_, **__):
        _thread.graph = self

    def capture_end(self):
        _thread.graph = None

    def replay(self):
        trace.add(Mark("replay"))
        with as_cpu(), torch.inference_mode():
            for node in self.nodes:
                node(current_stream())

    def reset(self):
        self.nodes = []


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, **_):
    synchronize()
    with StreamContext(stream):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


Stream()  # the default stream
