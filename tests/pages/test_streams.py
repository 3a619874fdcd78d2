"""The ordering of work on a GPU's streams, which no CPU run can show. Needs no SGLang."""

import contextlib

import pytest
import torch

from kvguard.pages import Claim, Ledger, Scrubber, Verdict
from kvguard.pages.streams import Readback
from kvguard_kernels.gate import gate
from kvguard_kernels.tags import Kind, decode_fault

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

LONG = 500_000_000  # cycles: about a third of a second


def cuda(*values):
    return torch.tensor(values, device="cuda")


def check(ledger, *arguments):
    return Verdict(Readback(ledger.check(*arguments)))


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def prefilled():
    """Row 1 holds slots 1 to 4 and row 2 slots 5 to 8. Each has one slot more for a decode step."""
    ledger = Ledger(16, 3, 1, "cuda")
    table = torch.tensor([[0] * 5, [1, 2, 3, 4, 9], [5, 6, 7, 8, 10]], dtype=torch.int32, device="cuda")
    ledger.write_claims({1: Claim(11, 1), 2: Claim(22, 2)})
    verdict = check(ledger, table, cuda(1, 2), cuda(4, 4), cuda(*range(1, 9)), ledger.spans([(0, 4), (0, 4)]))
    assert not verdict.read()[0].any()
    decode = (table, cuda(1, 2), cuda(5, 5), cuda(9, 10))
    assert not check(ledger, *decode).read()[0].any()  # compiles, and repeating a step is harmless
    return ledger, decode


@pytest.mark.parametrize("ordered", [True, False], ids=["on the forward stream", "control"])
def test_a_scrub_waits_for_a_running_reader(ordered):
    pool, forward = torch.ones((4, 1024), device="cuda"), torch.cuda.Stream()
    scrubber, page, seen = (
        Scrubber([pool], forward if ordered else None),
        cuda(2),
        torch.zeros(1024, device="cuda"),
    )
    scrubber.scrub(cuda(3))
    torch.cuda.synchronize()
    with torch.cuda.stream(forward):
        torch.cuda._sleep(LONG)
        seen.copy_(pool[2])
    with torch.cuda.stream(torch.cuda.Stream()):
        scrubber.scrub(page)
    scrubber.wait()
    torch.cuda.synchronize()
    assert bool(seen.all()) == ordered
    assert not pool[2].any() and pool[1].all()


def test_a_scrub_waits_for_its_list_of_pages():
    pool, pages = torch.ones((4, 1024), device="cuda"), cuda(0)
    scrubber = Scrubber([pool], torch.cuda.Stream())
    scrubber.scrub(cuda(3))
    torch.cuda._sleep(LONG)
    pages += 2
    scrubber.scrub(pages)
    scrubber.wait()
    assert pool.any(1).tolist() == [True, True, False, False]


def test_a_verdict_is_ready_while_its_forward_still_runs(prefilled):
    ledger, decode = prefilled
    decode[0][2, 1] = 2
    forward = torch.cuda.Stream()
    with never_waiting():
        verdict = check(ledger, *decode)
    forward.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(forward):
        torch.cuda._sleep(LONG)
    faults, _ = verdict.read()
    assert not forward.query()
    assert faults[0] == 0 and decode_fault(int(faults[1])) == (Kind.OWNER, 2, 1)


def test_verdicts_in_flight_keep_their_own_steps(prefilled):
    ledger, decode = prefilled
    page = cuda(6)
    ledger.release(cuda(15))
    ledger.take_stray()
    torch.cuda._sleep(LONG)
    with never_waiting():
        clean = check(ledger, *decode)
        ledger.release(page)
        ledger.write_claims({1: Claim(11, 1)})
        bad = check(ledger, *decode)
        ledger.release(page)
    assert not ledger.saw_stray
    assert [(verdict.read()[0] != 0).tolist() for verdict in (clean, bad)] == [[False, False], [False, True]]
    torch.cuda.synchronize()
    assert ledger.saw_stray


def test_one_copy_brings_back_the_flags_and_the_next_report(prefilled):
    ledger, decode = prefilled
    ledger.fused, fault = True, Kind.OWNER << 32 | 2
    decode[0][1, 1] = 6
    torch.cuda._sleep(LONG)
    with never_waiting():
        ledger.flags[2:].fill_(fault)
        flags, verdict = ledger.read_flags_and(ledger.check(*decode, None, ledger.new_report(2, 4)))
        ledger.write_claims({2: Claim(33, 3)})
    assert flags.read().tolist() == [0, 0, fault]
    assert (verdict.read()[0] != 0).tolist() == [True, False]
    assert not ledger.flags.any()


def test_a_replayed_graph_checks_the_present_rows_and_tags(prefilled):
    ledger, (table, rows, lens, loc) = prefilled
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        report = gate(ledger.tags, ledger.claims, table, rows, lens, loc, None, 1)
    graph.replay()
    assert not report[:, :, 0].any()
    table[1, 0] = 5
    graph.replay()
    assert report[:, :, 0].any(1).tolist() == [True, False]
    rows[0] = 0  # now padding
    graph.replay()
    assert not report[:, :, 0].any()
