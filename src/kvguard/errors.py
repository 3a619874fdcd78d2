"""kvguard's exceptions. No message holds a secret, a key, a salt, a ticket or a prompt."""

import traceback


class KvguardError(Exception):
    """Base of every error that kvguard raises on purpose."""


class PolicyError(KvguardError):
    """The policy or its secret cannot be used. The message names the file, the setting and the cause."""


class IdentityError(KvguardError):
    """A request has no namespace: its tenant is unknown or suspended, or its user or salt is unusable."""


class PlanError(IdentityError):
    """A request names a plan that the policy does not have."""


class TicketError(KvguardError):
    """A ticket is missing, malformed or not ours. All causes look alike."""


class UnguardedError(KvguardError):
    """SGLang is set up in a way that kvguard cannot guard, so it must not start."""


def type_and_place(error: Exception) -> str:
    """All that may be logged of another library's error, whose message may quote a prompt."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {place.filename}:{place.lineno}"
