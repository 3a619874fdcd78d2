"""Names on which the front and the scheduler must agree."""

BACKEND = "kvguard"
"""Of both the radix cache backend and the attention backend."""
TICKET = "kvguard_ticket"
"""Its key in a request's `custom_params`."""
VIOLATION = "kv_ownership_violation"
