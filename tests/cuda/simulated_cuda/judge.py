"""Reads a trace: which accesses are unordered, which waits stall the scheduler, and what a step costs."""

import collections
from typing import NamedTuple

import numpy as np

from simulated_cuda.trace import HOST, Access, Free, Lend, Mark, Record, Site, Variant, Wait, Work

_PRODUCTS = {"mm", "addmm", "bmm"}
_ALLOCATOR = Site("torch", "the caching allocator", 0)


class Clocks:
    """A vector clock for each stream: how much of every stream's work is done before its next begins."""

    def __init__(self):
        self._streams = collections.defaultdict(dict)
        self.events = {}

    def tick(self, stream):
        """Count one piece of work, and return the clock at its end. It follows all that the host has seen."""
        clock = self._join(stream, self._streams[HOST])
        clock[stream] = clock.get(stream, 0) + 1
        return clock

    def record(self, entry):
        self.events[entry.event] = dict(self._join(entry.stream, self._streams[HOST]))

    def wait(self, entry):
        self._join(entry.stream, self.events[entry.event])

    def _join(self, stream, other):
        clock = self._streams[stream]
        for theirs, count in other.items():
            if count > clock.get(theirs, 0):
                clock[theirs] = count
        return clock


class Race(NamedTuple):
    """Two accesses to one byte, at least one a write, that a GPU could make in either order."""

    first: str
    second: str


def races(entries, everyones=False):
    """Return the races in memory that kvguard's code touches at any time, or else in all memory.

    The fault injector's accesses are left out: it is there to break the rules.
    """
    watched = {
        access.buffer
        for entry in entries
        if type(entry) is Work and (everyones or entry.site.is_kvguard)
        for access in entry.accesses
    }
    clocks, found = Clocks(), set()
    history = collections.defaultdict(lambda: collections.defaultdict(list))
    lent, freed = collections.defaultdict(set), collections.defaultdict(list)

    def check(work, access, clock, but=()):
        for stream, earlier in history[access.buffer].items():
            for count, other, theirs in reversed(earlier) if stream not in but else ():
                if count <= clock.get(stream, 0):
                    break
                if (access.writes or theirs.writes) and _overlap(access, theirs):
                    found.add(Race(_describe(other, theirs), _describe(work, access)))
                    break

    for entry in entries:
        if type(entry) is Work:
            clock = clocks.tick(entry.stream)
            for buffer in freed.pop(entry.stream, ()):  # this work may be given their memory
                reuse = Work(entry.stream, "operator", "reuse", [], _ALLOCATOR)
                check(reuse, Access(buffer, 0, 2**62, True), clock, but=lent[buffer])
            for access in entry.accesses:
                if access.buffer in watched and not entry.site.is_test_tool:
                    check(entry, access, clock)
                    history[access.buffer][entry.stream].append((clock[entry.stream], entry, access))
        elif type(entry) is Record:
            clocks.record(entry)
        elif type(entry) is Wait:
            clocks.wait(entry)
        elif type(entry) is Lend:
            lent[entry.buffer].add(entry.stream)
        elif type(entry) is Free and entry.buffer in history:
            freed[entry.stream].append(entry.buffer)
    return found


def _overlap(one, other):
    starts, ends = np.atleast_1d(other.starts), np.atleast_1d(other.ends)
    # For each of one's runs: how many of the other's begin before its end, and how many end by its start.
    return bool(np.any(np.searchsorted(starts, one.ends) > np.searchsorted(ends, one.starts, "right")))


def _describe(work, access):
    where = "the host" if work.stream == HOST else f"stream {work.stream}"
    return f"{work.name} {'writes' if access.writes else 'reads'} on {where}, from {work.site}"


class Step:
    """One forward, and what the host does from its start until the start of the next."""

    def __init__(self, mode):
        self.mode = mode
        self.replayed = False
        self.waits = []
        """The waits of the scheduler's thread for this forward's last layer."""
        self.work = []
        """What kvguard asked of the device, apart from what runs inside the forward."""

    @property
    def overlapped(self):
        """Whether SGLang, left alone, would have begun the next forward before this one was done."""
        return all(wait.site.is_kvguard for wait in self.waits)


def steps(entries, since=0):
    """Return the steps that began at entry `since` or later, and that another forward has followed."""
    clocks, found = Clocks(), []
    step, inside, last_product = Step(None), False, None
    for at, entry in enumerate(entries):
        if type(entry) is Work:
            clock = clocks.tick(entry.stream)
            if inside and entry.name in _PRODUCTS:
                last_product = entry.stream, clock[entry.stream]
            elif not inside and entry.site.is_kvguard and entry.stream != HOST:
                step.work.append(entry)
        elif type(entry) is Record:
            clocks.record(entry)
        elif type(entry) is Wait:
            clocks.wait(entry)
            if entry.stream == HOST and entry.main_thread and last_product is not None:
                stream, count = last_product
                if clocks.events[entry.event].get(stream, 0) >= count:
                    step.waits.append(entry)
        elif type(entry) is Mark and entry.name == "forward":
            step, inside, last_product = Step(entry.detail), True, None
            found += [step] * (at >= since)
        elif entry == Mark("forward end"):
            inside = False
        elif entry == Mark("replay"):
            step.replayed = True
    return found[:-1]


def stalls(steps):
    """Return where kvguard made the scheduler wait for a forward that it would otherwise have overlapped."""
    return {f"{wait.name} from {wait.site}" for step in steps if step.overlapped for wait in step.waits}


def variants(entries):
    """Return the launches of kvguard's for which Triton would have compiled."""
    return [entry for entry in entries if type(entry) is Variant and entry.site.is_kvguard]
