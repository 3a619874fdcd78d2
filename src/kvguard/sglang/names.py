"""Names on which the HTTP process and the scheduler must agree."""

BACKEND = "kvguard"
"""The name of kvguard's radix cache backend, and also of its attention backend."""
TICKET = "kvguard_ticket"
"""The key under which a request's `custom_params` holds its ticket."""
PUBLIC_TOKENS = "kvguard_public"
"""The key under which `cached_tokens_details` takes a request's public hits to the HTTP process."""
VIOLATION = "kv_ownership_violation"
ALL_SESSIONS = "*"
"""A session id that ends with this means all of a tenant's sessions.

No client can send one, because clients' ids reach the scheduler as hex digits.
"""
