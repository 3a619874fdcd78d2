"""Names on which the HTTP process and the scheduler must agree."""

BACKEND = "kvguard"
"""Of both the radix cache backend and the attention backend."""
TICKET = "kvguard_ticket"
"""Its key in a request's `custom_params`."""
VIOLATION = "kv_ownership_violation"
ALL_SESSIONS = "*"
"""Ends a session id that stands for all of a tenant's sessions. Clients' ids reach the scheduler as hex."""
