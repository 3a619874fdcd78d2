"""A check's result on its way from the device to the host."""

import numpy as np
import numpy.typing as npt

from kvguard.pages.streams import Readback
from kvguard_kernels.tags import NO_PAGE, Kind

Faults = npt.NDArray[np.int64]
"""One for each request of a step, and 0 for none."""

_SEAL_FAULT = Kind.SEAL.value << 32 | NO_PAGE


class Verdict:
    def __init__(self, report: Readback) -> None:
        """`kvguard_kernels.report` describes a report."""
        self._report = report

    def read(self) -> tuple[Faults, int]:
        """Return the faults and the number of pages checked. Waits for the report's copy alone."""
        report = self._report.read()
        # This runs at every step, so the usual case takes as few calls as it can.
        seals = np.add.reduce(report[:, :, 1], 1)
        pages = sum(report[:, 0, 2].tolist())
        if not (np.count_nonzero(seals) or np.count_nonzero(report[:, :, 0])):
            return seals, pages
        faults = report[:, :, 0].max(axis=1)
        # A bad slot also breaks the seal. Its own fault is more specific, so that one is kept.
        faults[(faults == 0) & (seals != 0)] = _SEAL_FAULT
        return faults, pages
