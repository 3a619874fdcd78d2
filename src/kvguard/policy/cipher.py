"""Encryption of KV pages for a storage tier.

Format 1 is a version byte, a random seed of 24 bytes, the AES-256-GCM ciphertext, and its tag of 16 bytes.

GCM allows about 2^32 random nonces under one key, and a fleet writes more pages than that in a key's life.
So each page has a key of its own: an HMAC of the version, the seed and the storage key, under a key that is
derived from the context. A page that is read under another name or context gets another key, and fails.
"""

import os
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvguard.errors import KvguardError
from kvguard.policy.keyring import utf8

if TYPE_CHECKING:
    from typing_extensions import Buffer

_VERSION = b"\x01"
_SEED_BYTES = 24
_HEADER_BYTES = len(_VERSION) + _SEED_BYTES
_TAG_BYTES = 16
_NONCE = bytes(12)  # Safe only because no key encrypts twice.

OVERHEAD_BYTES = _HEADER_BYTES + _TAG_BYTES


class DamagedPageError(KvguardError):
    """A stored page is not one that we wrote under that name and context. All causes look alike."""


class PageCipher:
    """`key` is `Keyring.storage_key()`; `context` names the model and the KV format.

    It has no changing state, so threads and forked processes may share one. Buffers must be contiguous.
    """

    def __init__(self, key: bytes, context: bytes) -> None:
        if len(key) != 32:
            raise ValueError("a storage key has 32 bytes")
        derivation = HKDF(SHA256(), length=32, salt=b"kvguard/v1/page", info=None)
        self._page_keys = HMAC(derivation.derive(key + context), SHA256())

    def encrypt(self, storage_key: str, page: "Buffer") -> bytearray:
        """The result is `OVERHEAD_BYTES` longer than the page."""
        plain = memoryview(page).cast("B")
        stored = bytearray(len(plain) + OVERHEAD_BYTES)
        stored[:_HEADER_BYTES] = header = _VERSION + os.urandom(_SEED_BYTES)
        self._gcm(header, storage_key).encrypt_into(_NONCE, plain, None, memoryview(stored)[_HEADER_BYTES:])
        return stored

    def decrypt(self, storage_key: str, stored: "Buffer", into: "Buffer") -> None:
        """Fills `into`, which has the page's size. On DamagedPageError it is left zeroed."""
        source, plain = memoryview(stored).cast("B"), memoryview(into).cast("B")
        header = bytes(source[:_HEADER_BYTES])
        if len(source) == len(plain) + OVERHEAD_BYTES and header.startswith(_VERSION):
            try:
                self._gcm(header, storage_key).decrypt_into(_NONCE, source[_HEADER_BYTES:], None, plain)
                return
            except InvalidTag:
                pass
        # GCM writes before it verifies.
        plain[:] = bytes(len(plain))
        raise DamagedPageError("a stored page failed authentication")

    def _gcm(self, header: bytes, storage_key: str) -> AESGCM:
        page_key = self._page_keys.copy()
        page_key.update(header + utf8(storage_key))
        return AESGCM(page_key.finalize())
