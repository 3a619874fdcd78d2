"""kvguard's exceptions. No message holds a secret, a key, a salt, a ticket or a prompt."""


class KvguardError(Exception):
    """Base of every error that kvguard raises on purpose."""


class PolicyError(KvguardError):
    """The policy or its secret cannot be used. The message names the file, the setting and the cause."""


class IdentityError(KvguardError):
    """A request has no namespace: its tenant is unknown or suspended, or its user or salt is unusable."""


class TicketError(KvguardError):
    """A ticket is missing, malformed or not ours. All causes look alike."""


class UnguardedError(KvguardError):
    """SGLang is set up in a way that kvguard cannot guard, so it must not start."""
