"""A check's result on its way from the device to the host."""

import numpy as np
import numpy.typing as npt
import torch

from kvguard_kernels.gate import REPORT_WORDS
from kvguard_kernels.tags import NO_PAGE, Kind

_SEAL_FAULT = Kind.SEAL.value << 32 | NO_PAGE


class Verdict:
    """Copies a gate's report to pinned memory on the current stream. Making one never waits."""

    def __init__(self, report: torch.Tensor) -> None:
        self.copied: torch.cuda.Event | None = None
        if report.is_cuda:
            self._report = torch.empty(report.shape, dtype=report.dtype, pin_memory=True)
            self._report.copy_(report, non_blocking=True)
            self.copied = torch.cuda.current_stream(report.device).record_event()
        else:
            self._report = report

    @classmethod
    def of(cls, faults: torch.Tensor) -> "Verdict":
        """Make a verdict from one fault code for each request, for a check that has no seal."""
        report = faults.new_zeros((len(faults), 1, REPORT_WORDS))
        report[:, 0, 0] = faults
        return cls(report)

    def read(self) -> tuple[npt.NDArray[np.int64], int]:
        """Return each request's fault (0 for none) and the number of pages checked.

        This waits for the report's copy, and not for any forward.
        """
        if self.copied is not None:
            self.copied.synchronize()
        report = self._report.numpy()
        # This runs at every step, so the usual case takes as few calls as it can.
        seals = np.add.reduce(report[:, :, 1], 1)
        pages = sum(report[:, 0, 2].tolist())
        if not (np.count_nonzero(seals) or np.count_nonzero(report[:, :, 0])):
            return seals, pages
        faults = report[:, :, 0].max(axis=1)
        # A bad slot also breaks the seal. Its own fault is more specific, so that one is kept.
        faults[(faults == 0) & (seals != 0)] = _SEAL_FAULT
        return faults, pages
