"""Ports for test servers, which bind theirs many seconds after it was chosen."""

import collections
import contextlib
import random
import socket

_OFFSETS = (0, 1, 2, 3, 13, *range(233, 240), 246)
"""What a server may bind, counted from its port: one for each replica, and those of attention DP."""
_PORTS = range(2016, 12000, 24)
"""Below the ranges from which the kernel, SGLang and Mooncake choose ports of their own.

No two offsets are equal modulo the step, so no two servers derive the same port.
"""
_reserved: collections.deque[socket.socket] = collections.deque()
_MOST_RESERVED = 16
"""More than a process starts at once. A server that is up holds its port itself."""


def free_port() -> int:
    """Return a loopback port that is free, as are those derived from it.

    No other caller gets it until this process ends, or has chosen `_MOST_RESERVED` more.
    """
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            # An abstract socket's name is unique in its network namespace, as a port is, and ends with us.
            reservation = undo.enter_context(socket.socket(socket.AF_UNIX))
            reservation.bind(f"\0kvguard-port-{port}")
            for offset in _OFFSETS:
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port + offset))
            undo.pop_all()
            _reserved.append(reservation)
            if len(_reserved) > _MOST_RESERVED:
                _reserved.popleft().close()
            return port
    raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop} is free")
