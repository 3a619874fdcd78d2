"""Which of a server's data-parallel replicas gets a request (G13)."""

from collections import Counter

SLACK = 8
"""How many more of one key's sequences may run on a replica than on another, before the next spills over."""


class Placement:
    """A routing key has a home replica, where its cache is. A busy key spills over to the next ones.

    The choice depends on the key and on that key's own running sequences, and on nothing of anyone else's.
    """

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._running: dict[str, Counter[int]] = {}

    def take(self, key: str, sequences: int = 1) -> int:
        running, home = self._running.setdefault(key, Counter()), int(key, 16)
        order = [(home + step) % self._replicas for step in range(self._replicas)]
        full = min(running[replica] for replica in order) + SLACK
        chosen = next(replica for replica in order if running[replica] < full)
        running[chosen] += sequences
        return chosen

    def give_back(self, key: str, replica: int, sequences: int = 1) -> None:
        running = self._running[key]
        running[replica] -= sequences
        if not running.total():
            del self._running[key]
