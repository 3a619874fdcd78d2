"""SGLang's entry point into kvguard. It runs in every SGLang process, before the server starts."""

import os


def register() -> None:
    """Attach kvguard if `KVGUARD_POLICY` selects it. Otherwise SGLang behaves as it does without us."""
    if not os.environ.get("KVGUARD_POLICY"):
        return
