"""Who owns each KV page, on the device. Needs only torch and `kvguard_kernels`."""

from kvguard.pages.ledger import Claim, Ledger
from kvguard.pages.scrubber import Scrubber
from kvguard.pages.verdict import Verdict

__all__ = ["Claim", "Ledger", "Scrubber", "Verdict"]
