"""G11 and G12 as a property: odd requests, sent to a real server beside a neighbour's.

with target(tiny_model()) as server:
    check_requests(server, requests=2000)
"""

from kvguard.testing.fuzz.run import Target, check_requests, target

__all__ = ["Target", "check_requests", "target"]
