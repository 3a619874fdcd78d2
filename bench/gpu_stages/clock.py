"""Times launches on the GPU, with a cold L2 cache as in a real model.

Each time is a list of its 20th, 50th and 80th percentile, in microseconds.
"""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

Launch = Callable[[], object]
Times = dict[str, list[float]]


class Clock:
    def __init__(self, simulated: bool) -> None:
        self._most_turns = 2 if simulated else 200
        self._spoiler = torch.empty(2**10 if simulated else 2**28, dtype=torch.uint8, device="cuda")

    def replayed(self, **launches: Launch) -> Times:
        """Time the launches in turns, each from a CUDA graph, as SGLang runs attention."""
        replays = {name: _capture(launch) for name, launch in launches.items()}
        turns = [{name: self._on_device(run) for name, run in replays.items()} for _ in self._turns()]
        return _percentiles(turns)

    def eager(self, launch: Launch, read: Launch) -> Times:
        """Time what the scheduler launches itself. `read` waits for the launch's result, and takes it.

        `ours` runs from the call on an idle GPU until the result is read, so it includes the host's cost.
        `host` and `device` are the two sides' own times, which overlap in a server.
        """
        launch()  # compiles
        read()
        turns = []
        for _ in self._turns():
            device = self._on_device(launch, head_start=16)
            torch.cuda.synchronize()
            reading = _on_host(read)
            self._spoiler.zero_()
            torch.cuda.synchronize()
            launching, waiting = _on_host(launch), _on_host(read)
            turns.append({"ours": launching + waiting, "host": launching + reading, "device": device})
        return _percentiles(turns)

    def _turns(self) -> Iterator[int]:
        deadline = time.monotonic() + 0.3
        for turn in range(self._most_turns):
            if turn >= 10 and time.monotonic() > deadline:
                return
            yield turn

    def _on_device(self, run: Launch, head_start: int = 2) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Besides emptying L2, this keeps the GPU busy while the host queues the launch.
        for _ in range(head_start):
            self._spoiler.zero_()
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3


def _capture(launch: Launch) -> Launch:
    launch()  # compiles, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return graph.replay


def _on_host(call: Launch) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e6


def _percentiles(turns: list[dict[str, float]]) -> Times:
    deciles = {n: statistics.quantiles([t[n] for t in turns], n=10, method="inclusive") for n in turns[0]}
    return {f"{name}_us": [round(cuts[i], 2) for i in (1, 4, 7)] for name, cuts in deciles.items()}
