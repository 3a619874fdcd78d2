"""The SGLang versions that kvguard is tested with, and all that differs between them."""

import os
from typing import Any

import sglang

from kvguard.errors import UnguardedError

TESTED = ("0.5.23", "1.0.1")
OVERRIDE = "KVGUARD_ALLOW_UNTESTED_SGLANG"
VERSION: str = sglang.__version__
IS_1_0 = not VERSION.startswith("0.")


def check_version(version: str = VERSION) -> None:
    # The override names the version, so that it does not outlive the next upgrade.
    if version not in TESTED and os.environ.get(OVERRIDE) != version:
        raise UnguardedError(
            f"kvguard is tested with SGLang {' and '.join(TESTED)}, not {version}. "
            f"Run its tests against this version, then set {OVERRIDE}={version}"
        )


def check_scheduler(scheduler: Any) -> None:
    if IS_1_0 and scheduler._emits_output_at_grammar_barrier():
        raise UnguardedError("this scheduler sends tokens before kvguard has read their step's verdict")


def set_salt(req: Any, salt: str) -> None:
    """Put a request in a namespace. Embedding requests arrive in none."""
    if not IS_1_0:
        req.cache_salt = salt
    elif req._user_cache_salt != salt:
        # 1.0 derives a media request's salt from the one that it was given.
        req.cache_salt = req._user_cache_salt = salt
        if req.multimodal_inputs is not None:
            req.bind_multimodal_cache_namespace()
