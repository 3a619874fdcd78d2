"""Agreement between tensor-parallel ranks. If they end or evict different things, the server hangs."""

from collections.abc import Callable, Sequence

import torch


class Ranks:
    """All ranks must call these methods at the same points, never depending on what only one has found."""

    def __init__(self, cpu_group: torch.distributed.ProcessGroup | None) -> None:
        self._group = cpu_group
        self.alone = cpu_group is None or cpu_group.size() == 1
        self.rank = 0 if cpu_group is None else cpu_group.rank()

    def highest(self, values: Sequence[int]) -> list[int]:
        """Return, for each place in `values`, the highest that any rank has there. Waits for all ranks."""
        return self.start(values)()

    def start(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """Begin `highest` in the background, and return the function that waits for it."""
        if self.alone or not values:
            return lambda: list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        work = torch.distributed.all_reduce(
            tensor, torch.distributed.ReduceOp.MAX, self._group, async_op=True
        )

        def wait() -> list[int]:
            work.wait()
            return tensor.tolist()

        return wait
