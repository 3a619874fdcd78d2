"""The pages of an aborted transfer stay with it until its sender can no longer write to them.

No tag can detect a remote write, and no timeout proves that none will come. Only two things prove it: the
sender's acknowledgement of the abort, which SGLang tracks, and the end of the sender's process. A failed
heartbeat does not show that it has ended, since a paused or disconnected process may go on later. A refused
connection does, because a rank's socket lasts as long as its process.
"""

import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from kvguard.sglang.protocols import Req

PROBE_SECONDS = 1.0
REMINDER_SECONDS = 10.0
DRAIN_SECONDS = 5.0
"""How long to wait for the data that a dead process had already handed to the operating system."""

Endpoint = tuple[str, int]
Answer = Literal["accepted", "refused", "none"]


@dataclass(slots=True)
class _Hold:
    decode_req: Any
    since: float
    reminded: float
    dead_since: float | None = None


class Holds:
    def __init__(self) -> None:
        self._holds: dict[int, _Hold] = {}
        self._probes: dict[Endpoint, tuple[float, Future[Answer]]] = {}
        self._prober = ThreadPoolExecutor(4, "kvguard-probe")

    def reqs(self) -> list[Req]:
        return [hold.decode_req.req for hold in self._holds.values()]

    def add(self, decode_req: Any) -> None:
        now = time.monotonic()
        self._holds[decode_req.req.bootstrap_room] = _Hold(decode_req, now, now)

    def remove(self, room: int) -> None:
        del self._holds[room]
        if not self._holds:
            self._probes.clear()

    def sender_is_gone(self, room: int) -> bool:
        """Poll this while an acknowledgement is missing. It never waits for the network."""
        hold, now = self._holds.get(room), time.monotonic()
        if hold is None or now < hold.since + PROBE_SECONDS:
            return False
        if hold.dead_since is not None:
            return now >= hold.dead_since + DRAIN_SECONDS
        receiver = hold.decode_req.kv_receiver
        ranks = [(info["rank_ip"], int(info["rank_port"])) for info in receiver.bootstrap_infos]
        answers = {self._answer(rank, hold.since, now) for rank in ranks}
        if answers == {"refused"}:
            hold.dead_since = now
        elif answers == {"accepted"} and now >= hold.reminded + REMINDER_SECONDS:
            # SGLang sends the abort once, and neither it nor its acknowledgement is sure to arrive.
            hold.reminded = now
            receiver._send_abort_notification(force_arm=True)
        return False

    def _answer(self, rank: Endpoint, since: float, now: float) -> Answer:
        """Return the latest probe's answer.

        One from before `since` may be from an earlier process, and is ignored.
        """
        started, probe = self._probes.get(rank, (float("-inf"), None))
        if probe is not None and not probe.done():
            return "none"
        if now >= started + PROBE_SECONDS:
            self._probes[rank] = now, self._prober.submit(_connect, rank)
        return "none" if probe is None or started < since else probe.result()


def _connect(rank: Endpoint) -> Answer:
    try:
        socket.create_connection(rank, timeout=PROBE_SECONDS).close()
    except ConnectionRefusedError:
        return "refused"
    except OSError:
        return "none"
    return "accepted"
