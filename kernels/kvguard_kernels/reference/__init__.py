"""Every kernel but attention in plain torch: what runs on a CPU, and the kernels' oracle.

Each takes its kernel's arguments, except that the buffers themselves stand in for their layout.
"""

from kvguard_kernels.reference.checksum import check_bytes, page_sums, record_sums
from kvguard_kernels.reference.hybrid import check_states, check_windows
from kvguard_kernels.reference.ledger import gate, scrub, untag

__all__ = [
    "check_bytes",
    "check_states",
    "check_windows",
    "gate",
    "page_sums",
    "record_sums",
    "scrub",
    "untag",
]
