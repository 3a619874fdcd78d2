"""SGLang warms up by calling its own HTTP routes. For that it gets a random key, which ends with the warm-up.

The key is in no argument, file or log. Whoever held it would get a namespace that keeps nothing.
"""

import contextlib
from collections.abc import Iterator

from kvguard.policy import generate_key, key_digest
from kvguard.serving.peers import Peers


class WarmupKeys:
    """One worker's warm-up may be answered by another, so each key's digest is shown to all of them."""

    def __init__(self, peers: Peers | None) -> None:
        self._peers = peers
        self._digests: set[str] = set()

    def __contains__(self, key: object) -> bool:
        digest = key_digest(str(key))
        return digest in self._digests or (self._peers is not None and self._peers.marker(digest).exists())

    @contextlib.contextmanager
    def issue(self) -> Iterator[str]:
        key = generate_key()
        digest = key_digest(key)
        with contextlib.ExitStack() as undo:
            self._digests.add(digest)
            undo.callback(self._digests.remove, digest)
            if self._peers is not None:
                self._peers.marker(digest).touch()
                undo.callback(self._peers.marker(digest).unlink)
            yield key
