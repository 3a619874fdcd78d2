"""An identity provider's public keys (a JWKS), from a file or a URL, kept fresh without holding up serving.

One fetch runs at a time, on a thread of its own, and no sooner than a pause after the last. So neither a slow
provider nor a flood of unknown key ids costs more than that. A failed fetch keeps the keys that are known.
"""

import asyncio
import contextlib
import functools
import json
import logging
import math
import ssl
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import jwt

from kvguard.errors import PolicyError
from kvguard.policy import Policy
from kvguard.policy.reading import cause_of, decode, read_bytes
from kvguard.serving.refusals import Refusal

logger = logging.getLogger(__name__)

MAX_BYTES = 2**20
MIN_RSA_BITS = 2048
FETCH_SECONDS = 10.0
WAIT_SECONDS = 3.0
"""How long a request waits for a fetch, if it cannot be judged without."""
TRUST_SECONDS = 24 * 3600.0
"""How long keys stay valid while they cannot be fetched again."""


class Pace(NamedTuple):
    refresh: float
    """The keys are fetched again once they are this old."""
    pause: float
    """The least time from the end of one fetch to the start of the next."""


FILE_PACE, URL_PACE = Pace(2.0, 0.5), Pace(300.0, 10.0)


class Key(NamedTuple):
    id: str | None
    algorithm: str | None
    """None if the key does not say, and so suits each algorithm of its type."""
    public: Any


class KeySet:
    def __init__(self, source: Path | str) -> None:
        self.error: str | None = None
        """Why the last fetch failed."""
        self._source = source
        self._pace = FILE_PACE if isinstance(source, Path) else URL_PACE
        self._keys: Sequence[Key] = ()
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: Future[None] | None = None

    def refresh(self, at_once: bool = False) -> Future[None] | None:
        """Start a fetch if one is due, and return the fetch that is running. Never waits."""
        if self._fetching is not None and not self._fetching.done():
            return self._fetching
        due = at_once or self._age() >= self._pace.refresh
        if not due or time.monotonic() - self._tried_at < self._pace.pause:
            return None
        fetching = self._fetching = Future()
        fetching.set_running_or_notify_cancel()  # from now on no waiting request can cancel it
        threading.Thread(target=self._fetch, args=[fetching], name="kvguard-jwks", daemon=True).start()
        return fetching

    async def find(self, key_id: str | None) -> list[Key]:
        """The keys that a token with this `kid` may be signed with. Raises Refusal if none can be trusted."""
        known = bool(self._matching(key_id))
        fetching = self.refresh(at_once=not known)
        # After a time without requests, a key may have been withdrawn long ago.
        outdated = self._age() > 2 * self._pace.refresh and self.error is None
        if fetching is not None and (outdated or not known):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(fetching), WAIT_SECONDS)
        if self._age() > TRUST_SECONDS:
            raise Refusal("provider_down", "the keys that sign tokens cannot be had at the moment")
        return self._matching(key_id)

    def _age(self) -> float:
        return time.monotonic() - self._fetched_at

    def _matching(self, key_id: str | None) -> list[Key]:
        return [key for key in self._keys if key_id is None or key.id in (key_id, None)]

    def _fetch(self, fetching: Future[None]) -> None:
        source = self._source
        try:
            content = read_bytes(source) if isinstance(source, Path) else asyncio.run(_download(source))
            self._keys, self._fetched_at, self.error = parse(content), time.monotonic(), None
        except Exception as error:
            cause = cause_of(error) if isinstance(error, OSError | ValueError) else ""
            if (cause := cause or type(error).__name__) != self.error:
                logger.error("kvguard: cannot read the keys for [jwt]: %s", cause)
            self.error = cause
        finally:
            self._tried_at = time.monotonic()
            fetching.set_result(None)


def key_set_of(policy: Policy) -> KeySet | None:
    """One for each source in a process, so that a reload neither forgets keys nor fetches them again."""
    if policy.jwt is None:
        return None
    return _shared(policy.jwt.jwks_url or policy.path.parent / str(policy.jwt.jwks_file))


_shared = functools.lru_cache(8)(KeySet)


def check_key_file(policy: Policy) -> None:
    """Raise PolicyError if `jwks_file` is unusable. A URL is not tried: a server starts without it."""
    if policy.jwt is not None and policy.jwt.jwks_file is not None:
        path = policy.path.parent / policy.jwt.jwks_file
        try:
            parse(read_bytes(path))
        except (OSError, ValueError) as error:
            raise PolicyError(f"{policy.path}: jwt.jwks_file: {path}: {cause_of(error)}") from None


def parse(content: bytes) -> list[Key]:
    """Keys that cannot check a signature are skipped, since providers publish keys for encryption too."""
    try:
        entries = json.loads(decode(content))["keys"]
    except (LookupError, RecursionError, TypeError, ValueError):
        entries = None
    if not isinstance(entries, list):
        raise ValueError('not a JWKS, which is JSON of the form {"keys": [...]}')
    keys = [key for entry in entries if (key := _read_key(entry)) is not None]
    if entries and not keys:
        raise ValueError(f"has no public signing key: RSA of {MIN_RSA_BITS} bits or more, EC or EdDSA")
    return keys


def _read_key(entry: Any) -> Key | None:
    if not isinstance(entry, dict) or entry.get("kty") not in ("RSA", "EC", "OKP"):
        return None
    if entry.get("use", "sig") != "sig" or "d" in entry:  # a private key that was published proves nothing
        return None
    try:
        public = jwt.PyJWK(entry).key
    except (jwt.PyJWTError, LookupError, TypeError, ValueError):
        return None
    if entry["kty"] == "RSA" and public.key_size < MIN_RSA_BITS:
        return None
    return Key(entry.get("kid"), entry.get("alg"), public)


async def _download(url: str) -> bytes:
    """No redirect is followed. The environment's proxy is used for https only: http stays on this machine."""
    content, secure = bytearray(), url.lower().startswith("https:")
    async with (
        asyncio.timeout(FETCH_SECONDS),
        httpx.AsyncClient(verify=ssl.create_default_context(), trust_env=secure, timeout=None) as http,
        http.stream("GET", url, headers={"accept-encoding": "identity"}) as response,
    ):
        if response.status_code != httpx.codes.OK:
            raise ValueError(f"the provider answered with HTTP {response.status_code}")
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > MAX_BYTES:
                raise ValueError(f"larger than the limit of {MAX_BYTES:,} bytes")
    return bytes(content)
