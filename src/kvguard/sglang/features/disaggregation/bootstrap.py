"""Checks of a request's bootstrap host, port and room, all of which the client chooses.

The host and port name the prefill server. The room is the number by which both servers pair up the request.
"""

import contextlib
import ipaddress
from collections.abc import Callable, Iterable

from kvguard.errors import UnguardedError

VARIABLE = "KVGUARD_PREFILL_SERVERS"
REMEMBERED_ROOMS = 65_536

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class PrefillServers:
    """The operator's list: `host:port` or `network/bits:port`, with commas. No name is ever resolved."""

    def __init__(self, listed: str) -> None:
        self._names: set[tuple[str, int]] = set()
        self._networks: list[tuple[_Network, int]] = []
        for entry in listed.replace(",", " ").split():
            host, _, port = entry.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise UnguardedError(f"{VARIABLE}: {entry!r} is not host:port, with the bootstrap port")
            try:
                self._networks.append((ipaddress.ip_network(_bare(host)), int(port)))
            except ValueError as error:
                if "/" in host or ":" in host:
                    raise UnguardedError(f"{VARIABLE}: {error}") from None
                self._names.add((host.lower(), int(port)))
        if not (self._names or self._networks):
            raise UnguardedError(
                f"a prefill or decode server needs {VARIABLE} to list the prefill servers as host:port, "
                "or a tenant could make it connect to any host"
            )

    def has(self, host: object, port: object) -> bool:
        # An IPv6 zone may hold any text, and the host goes into a URL.
        if not isinstance(host, str) or not host.isascii() or "%" in host or type(port) is not int:
            return False
        with contextlib.suppress(ValueError):
            address = ipaddress.ip_address(_bare(host))
            return any(port == listed and address in network for network, listed in self._networks)
        return (host.lower(), port) in self._names


def _bare(host: str) -> str:
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


class Rooms:
    """Remembers the rooms that have been used, so that each serves only one request.

    SGLang files all of a transfer's state under its room, aborts included. A second request in the same room
    could stop the server, or have an abort acknowledged while the first request's pages are still being
    written.
    """

    def __init__(self, in_use: Callable[[], Iterable[int]], remembered: int = REMEMBERED_ROOMS) -> None:
        self._in_use = in_use
        self._remembered = remembered
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def take(self, room: int) -> bool:
        if room in self._recent or room in self._older:
            return False
        if len(self._recent) >= self._remembered:
            self._recent, self._older = set(), self._recent.union(self._in_use())
        self._recent.add(room)
        return True
