"""Times the gate and the checksums through the classes that a server calls, and as eagerly as it does."""

import itertools
from collections.abc import Iterator

import torch

from gpu_stages.clock import Clock
from kvguard.pages import Ledger
from kvguard.pages.byte_check import ByteCheck
from kvguard.pages.checksum import Checksums
from kvguard.pages.streams import Readback
from kvguard.pages.verdict import Verdict
from kvguard_kernels.report import split_count
from kvguard_kernels.testing.batches import Batch


def time_gate(clock: Clock, batch: Batch) -> dict:
    """A decode step's check: the report's allocation, the launch, the copy to the host, and its reading."""
    kv, size = batch.kv, len(batch.kv.rows)
    ledger = Ledger(len(kv.guard.tags), size + 1, kv.guard.page_size, "cuda")
    ledger.tags.copy_(kv.guard.tags)
    ledger.claims.copy_(kv.guard.claims)
    lists = kv.indices.view(size, -1)
    table, written = torch.cat([lists[:1] * 0, lists]).int(), lists[:, -1].clone()
    verdicts, read = [], []

    def launch() -> None:
        report = ledger.new_report(size, split_count(size, table.device))
        verdicts.append(Verdict(Readback(ledger.check(table, kv.rows, kv.ends, written, None, report))))

    times = clock.eager(launch, lambda: read.append(verdicts.pop().read()))
    passes = all(not faults.any() and pages == lists.numel() for faults, pages in read)
    table[-1, 0] = table[-1, 1]
    launch()
    return times | {
        "what": "gate",
        "bytes": lists.numel() * (table.element_size() + ledger.tags[0].nbytes),
        "right": passes and verdicts.pop().read()[0].nonzero()[0].tolist() == [size - 1],
    }


class _Adopter:
    row = 0


def time_checksums(
    clock: Clock, layers: int, token_bytes: int, tokens: int, page_size: int
) -> Iterator[dict]:
    """Record one request's pages in all layers, and compare them as its adoption does."""
    count = tokens // page_size
    shape = count + 1, page_size * token_bytes // 4
    buffers = [torch.randint(2**31, shape, dtype=torch.int32, device="cuda") for _ in range(2 * layers)]
    pages = 1 + torch.randperm(count, device="cuda")
    slots = (pages[:, None] * page_size + torch.arange(page_size, device="cuda")).flatten()
    check, request = ByteCheck(Checksums(buffers), slots[None].int(), page_size, None), _Adopter()
    comparisons, found = [], []

    def compare() -> None:
        check.expect(request, 0, tokens)
        comparisons.append(check.compare([request]))

    def read() -> None:
        found.append(bool(comparisons.pop().read()[0].any()))

    times = {
        "record": clock.eager(lambda: check.record(slots), torch.cuda.synchronize),
        "compare": clock.eager(compare, read),
    }
    buffers[-1][-1, -1] ^= 1
    compare()
    read()
    right = found == [*itertools.repeat(False, len(found) - 1), True]
    for what, measured in times.items():
        yield measured | {"what": what, "bytes": 2 * layers * tokens * token_bytes, "right": right}
