"""Small programs for the device, with and without planted mistakes. test_device.py runs this file."""

import pytest
import torch
import triton
import triton.language as tl
from simulated_cuda import trace

from kvguard_kernels.scrub import layout_of, scrub
from kvguard_kernels.untag import untag


def cuda(*values):
    return torch.tensor(values, device="cuda")


def read_then_scrub(read_page, order=lambda reader, writer: None):
    """Torch reads a page on one stream, and a Triton kernel zeroes page 2 by its address on another."""
    pool, reader, writer = torch.ones((4, 8), device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    layout, read, scrubbed = layout_of([pool]), cuda(read_page), cuda(2)
    with torch.cuda.stream(reader):
        pool[read]
    order(reader, writer)
    with torch.cuda.stream(writer):
        scrub(layout, scrubbed, len(pool))
    torch.cuda.synchronize()
    assert pool.sum(1).tolist() == [8, 8, 0, 8]


def through_a_third_stream(reader, writer):
    third = torch.cuda.Stream()
    third.wait_stream(reader)
    writer.wait_stream(third)


def poll(reader, writer):
    event = reader.record_event()
    assert not event.query()
    while not event.query():
        pass


def read_pinned(wait):
    copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    if wait:
        torch.cuda.current_stream().synchronize()
    copy.tolist()


def drop_while_in_use(lend):
    tensor, other = cuda(1), torch.cuda.Stream()
    with torch.cuda.stream(other):
        tensor + 1
    if lend:
        tensor.record_stream(other)
    del tensor
    torch.zeros(1, device="cuda")


def write_behind_a_graph(event_first):
    """A replay reads a tensor, and records an event before or after it does."""
    graph, event, forward = torch.cuda.CUDAGraph(), torch.cuda.Event(external=True), torch.cuda.Stream()
    given = cuda(1)
    with torch.cuda.graph(graph):
        if event_first:
            event.record()
        result = given * 2 + 1
        if not event_first:
            event.record()
    given.fill_(5)
    forward.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(forward):
        graph.replay()
    event.wait()
    given.fill_(7)
    torch.cuda.synchronize()
    assert result.tolist() == [11]


RACING = {
    "no wait": lambda: read_then_scrub(2),
    "the wrong stream waits": lambda: read_then_scrub(2, lambda reader, writer: reader.wait_stream(writer)),
    "pinned memory read early": lambda: read_pinned(wait=False),
    "a tensor freed in use": lambda: drop_while_in_use(lend=False),
    "an event early in a graph": lambda: write_behind_a_graph(event_first=True),
}
ORDERED = {
    "another page": lambda: read_then_scrub(1),
    "wait_stream": lambda: read_then_scrub(2, lambda reader, writer: writer.wait_stream(reader)),
    "wait_event": lambda: read_then_scrub(2, lambda reader, writer: writer.wait_event(reader.record_event())),
    "synchronize": lambda: read_then_scrub(2, lambda reader, writer: reader.synchronize()),
    "query": lambda: read_then_scrub(2, poll),
    "a third stream": lambda: read_then_scrub(2, through_a_third_stream),
    "pinned memory read in time": lambda: read_pinned(wait=True),
    "record_stream": lambda: drop_while_in_use(lend=True),
    "an event late in a graph": lambda: write_behind_a_graph(event_first=False),
}
# Each is given the device's tensor [0, 1, 2].
WAITING = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "equal": lambda x: torch.equal(x, x),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "a mask as index": lambda x: x[x > 0],
    "a list as index": lambda x: x[[0, 1]],
    "a device number as bound": lambda x: x[: x[1]],
    "a number put at indices": lambda x: x.clone().__setitem__(x, 1),
    "a tensor from a list": lambda x: x.new_tensor([1]),
    "a blocking upload": lambda x: torch.ones(1).to(x),
    "a download to pageable memory": lambda x: torch.ones(3).copy_(x, non_blocking=True),
}
NOT_WAITING = {
    "arithmetic": lambda x: torch.where(x > 0, x, 7).sum() * 2,
    "indices on the device": lambda x: x[x],
    "a number put in a slice": lambda x: x.clone().__setitem__(slice(1), 1),
    "a number put under a mask": lambda x: x.clone().__setitem__(x > 0, 1),
    "repeat_interleave with a size": lambda x: x.repeat_interleave(x, output_size=3),
    "an upload": lambda x: torch.tensor([1], pin_memory=True).to(x.device, non_blocking=True),
    "a download": lambda x: torch.ones(3, pin_memory=True).copy_(x, non_blocking=True),
    "the host's own tensors": lambda x: torch.ones(3).nonzero().tolist(),
}


def forwards(barrier, others_wait=False):
    """Run three forwards. After each, kvguard's `layout_of` makes a blocking copy behind a barrier."""
    weights, forward = torch.ones((2, 2), device="cuda"), torch.cuda.Stream()
    for _ in range(3):
        trace.add(trace.Mark("forward", "DECODE"))
        with torch.cuda.stream(forward):
            events = {"start": forward.record_event()}
            weights @ weights
            events["end"] = forward.record_event()
        trace.add(trace.Mark("forward end"))
        events[barrier].wait()
        layout_of([weights])
        if others_wait:
            forward.synchronize()


@triton.jit
def add_one(numbers, at):
    tl.store(numbers + at, tl.load(numbers + at) + 1)


def variants():
    numbers = torch.zeros(32, device="cuda")
    for tensor, at in ((numbers, 2), (numbers, 3), (numbers, 16), (numbers.int(), 3), (numbers[1:], 3)):
        add_one[1,](tensor, at)
    untag(torch.zeros((4, 2), dtype=torch.int64, device="cuda"), cuda(1), 1, cuda(0))


def refusals():
    with pytest.raises(ValueError, match="CPU tensor"):
        add_one[1,](torch.zeros(4), 2)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        add_one[1,](torch.zeros(4, device="cuda"), 4)
    with pytest.raises(TypeError, match="numpy"):
        cuda(1).numpy()
    number = cuda(1)
    with pytest.raises(RuntimeError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        number.item()


OTHERS = {
    "behind the forward": lambda: forwards("end"),
    "beside the forward": lambda: forwards("start"),
    "where others wait too": lambda: forwards("end", others_wait=True),
    "variants": variants,
    "refusals": refusals,
}


def run(name, program, *args):
    trace.add(trace.Mark("program", name))
    program(*args)
    trace.add(trace.Mark("program", "between"))
    torch.cuda.synchronize()


if __name__ == "__main__":
    for name, program in (RACING | ORDERED | OTHERS).items():
        run(name, program)
    for name, program in (WAITING | NOT_WAITING).items():
        run(name, program, cuda(0, 1, 2))
        with torch.inference_mode():
            run(f"{name} in inference mode", program, cuda(0, 1, 2))
