"""The checksum kernels give exactly what their references give, and every flipped bit shows."""

import itertools

import pytest
import torch

from kvguard.pages.checksum import Checksums
from kvguard_kernels import checksum, reference
from kvguard_kernels.reference.checksum import weights
from kvguard_kernels.scrub import layout_of
from kvguard_kernels.tags import Kind, decode_fault

# The shape of one token in each buffer. MHA has keys and values apart, here for one layer.
LAYOUTS = {"mha": [(2, 64)] * 2, "mla": [(1, 576)] * 2}
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def random_pool(pages, shapes, dtype=torch.bfloat16, device="cpu"):
    """Return buffers of random bytes, which include NaNs."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(pages, *shape[:-1], shape[-1] * dtype.itemsize) for shape in shapes]
    return [
        torch.randint(256, s, dtype=torch.uint8, generator=generator).to(device).view(dtype) for s in shapes
    ]


def sums(buffers, pages):
    """Return the kernel's sums, having compared them with the reference's."""
    pages = torch.as_tensor(pages, device=buffers[0].device)
    ours = checksum.page_sums(layout_of(buffers), pages, len(buffers[0])).tolist()
    assert ours == reference.page_sums(buffers, pages, len(buffers[0])).tolist()
    return ours


@pytest.fixture
def wide_tiles(monkeypatch, device):
    """The interpreter's cost is per tile, and the sum does not depend on a tile's size."""
    if device == "cpu":
        monkeypatch.setattr(checksum, "_PAGES", 256)
        monkeypatch.setattr(checksum, "_WORDS", 512)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_bit_of_a_page_counts(device, wide_tiles, layout, dtype, page_size):
    """Each further page is a copy of page 0 with one bit flipped."""
    page = random_pool(1, [(page_size, *shape) for shape in LAYOUTS[layout]], DTYPES[dtype], device)
    words = page[0].nbytes // 4
    flips = list(itertools.product(range(len(page)), range(words), range(32)))
    if page_size > 1:
        # All flips would take up to 300,000 pages, so these are a sample. The next test covers the rest.
        flips = flips[:: len(flips) // 256 // 32 * 32 + 1]
        assert {bit for _, _, bit in flips} == set(range(32))
    raw = torch.stack([buffer.view(torch.uint8).flatten() for buffer in page])[:, None].repeat(
        1, len(flips) + 1, 1
    )
    at, word, bit = torch.tensor(flips, device=device).unbind(1)
    raw[at, torch.arange(1, len(flips) + 1, device=device), word * 4 + bit // 8] ^= (1 << bit % 8).byte()
    right, *flipped = sums([buffer.view(DTYPES[dtype]) for buffer in raw], range(len(flips) + 1))
    assert len({right, *flipped}) == len(flips) + 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_sum_of_a_large_page_is_linear_in_its_words_with_distinct_odd_weights(device, layout, dtype):
    """So flipping bit `b` of any word moves it by an odd number times 2**b, which is never 0."""
    pool = random_pool(3, [(16, *shape) for shape in LAYOUTS[layout]], DTYPES[dtype], device)
    for page, found in enumerate(sums(pool, range(3))):
        words = torch.stack([buffer[page].flatten().view(torch.uint32).cpu().long() for buffer in pool], 1)
        factors = weights(torch.arange(words.numel())).tolist()
        assert all(factor % 2 for factor in factors) and len(set(factors)) == len(factors)
        assert found % 2**64 == sum(map(int.__mul__, words.flatten().tolist(), factors)) % 2**64


def test_weights_stay_distinct_in_a_real_models_page():
    # 64 tokens of 32 layers with 8 heads of 128 in BF16.
    found = weights(torch.arange(64 * 32 * 2 * 512))
    assert found.min() > 0 and found.max() < 2**32 and (found & 1).all()
    assert len(found.unique()) == len(found)


def test_the_sum_is_fixed_because_two_servers_compare_it(device):
    pool = [
        torch.arange(at, at + 600, dtype=torch.int32, device=device).view(2, 300) * -77777 for at in (0, 1)
    ]
    assert sums(pool, [0, 1]) == [976180343550057534, -8921901471251228530]


def test_swapped_words_tokens_and_layers_show_and_addresses_do_not(device):
    first, second = random_pool(5, [(4, 2, 64)] * 2, device=device)
    first[1:], second[1:] = first[0].clone(), second[0].clone()
    words = first[2].view(torch.int32).view(-1)
    words[[3, 200]] = words[[200, 3]]
    first[3] = first[3].flip(0)
    first[4], second[4] = second[0], first[0]
    right, elsewhere, *changed = sums([first, second], range(5))
    assert elsewhere == right and len({right, *changed}) == 4


def test_buffers_of_different_widths_are_read_to_their_ends_and_no_further(device):
    whole = random_pool(12, [(3, 2, 24), (3, 2, 130), (2,)], device=device)
    pool, pages = [buffer[1:11] for buffer in whole], [9, -1, 0, 10, 3, 3, 10**9, 5, 7]
    before = sums(pool, pages)
    assert [bool(found) for found in before] == [0 <= page < 10 for page in pages]
    for buffer in whole:
        buffer[[0, 2, 3, 5, 7, 9, 11]] = 0
    assert sums(pool, pages) == before


@pytest.fixture(params=[1, 16])
def cache(request, device):
    """Return a pool with recorded sums, and three rows. The first two share their first two pages."""
    size = request.param
    pool = random_pool(10, [(size, 1, 16)] * 3, device=device)
    pages = torch.tensor([[0] * 4, [4, 7, 2, 9], [4, 7, 5, 1], [3, 6, 8, 0]], device=device)
    table = (pages[:, :, None] * size + torch.arange(size, device=device)).flatten(1).int()
    recorded, expected = (torch.full((10,), 7, device=device) for _ in range(2))
    listed = torch.tensor([4, 7, 2, 5, -1, 3, 4, 10, 6], dtype=torch.int32, device=device)
    checksum.record_sums(layout_of(pool), recorded, listed)
    reference.record_sums(pool, expected, listed)
    assert torch.equal(recorded, expected) and (recorded == 7).nonzero()[:, 0].tolist() == [0, 1, 8, 9]
    return pool, recorded, table, size


def faults(cache, pages):
    pool, recorded, table, size = cache
    arguments = (
        recorded,
        table,
        torch.tensor([1, 2, 3], device=table.device),
        [n * size for n in pages],
        size,
    )
    report = checksum.check_bytes(layout_of(pool), *arguments)
    assert torch.equal(report[:, :, 0].amax(1), reference.check_bytes(pool, *arguments)[:, 0, 0])
    assert not report[:, :, 1:].any()
    return [fault and decode_fault(fault) for fault in report[:, :, 0].amax(1).tolist()]


def test_a_changed_page_fails_exactly_the_requests_that_adopted_it(cache):
    pool, _, _, size = cache
    assert faults(cache, [3, 3, 2]) == [0, 0, 0]
    pool[2].view(torch.uint8)[7, -1, -1, -1] ^= 128
    assert faults(cache, [3, 3, 2]) == [(Kind.BYTES, 7, size)] * 2 + [0]
    assert faults(cache, [1, 3, 0]) == [0, (Kind.BYTES, 7, size), 0]
    assert faults(cache, [0, 0, 0]) == [0, 0, 0]


def test_a_page_that_was_never_recorded_or_has_been_zeroed_fails(cache):
    pool, _, _, size = cache
    for buffer in pool:
        buffer[3] = 0
    assert faults(cache, [4, 3, 2]) == [(Kind.BYTES, 9, 3 * size), 0, (Kind.BYTES, 3, 0)]


def test_entries_that_the_gate_reports_are_skipped(cache):
    _, _, table, size = cache
    table[1, 0], table[1, size], table[2, 2 * size] = 0, -size, 10 * size
    assert faults(cache, [3, 3, 2]) == [0, 0, 0]


def test_a_shared_page_is_read_once(cache, monkeypatch):
    lists, page_sums = [], checksum.page_sums
    monkeypatch.setattr(checksum, "page_sums", lambda *a: lists.append(a[1].tolist()) or page_sums(*a))
    faults(cache, [3, 3, 2])
    assert sorted(page for page in lists[0] if 0 <= page < 10) == [2, 3, 4, 5, 6, 7]


def test_rows_longer_than_a_block_are_compared_to_their_ends(device, wide_tiles):
    pool, recorded = (
        random_pool(301, [(1, 1, 2)], device=device),
        torch.zeros(301, dtype=torch.int64, device=device),
    )
    table = torch.arange(1, 301, dtype=torch.int32, device=device).repeat(4, 1)
    checksum.record_sums(layout_of(pool), recorded, table[0])
    pool[0].view(torch.uint8)[290] ^= 1
    assert faults((pool, recorded, table, 1), [300, 289, 290]) == [
        (Kind.BYTES, 290, 289),
        0,
        (Kind.BYTES, 290, 289),
    ]


@pytest.mark.parametrize("pages", [[5, 0, 0], [-1, 0, 0], [1, 1]])
def test_lengths_that_do_not_fit_the_rows_are_refused(cache, pages):
    with pytest.raises(ValueError, match="length"):
        faults(cache, pages)


def test_checksums_records_and_checks_on_the_pools_device(cache):
    pool, recorded, table, size = cache
    checksums, pages = Checksums(pool), table[1, : 3 * size : size] // size
    checksums.record(pages)
    assert torch.equal(checksums.of(pages), recorded[pages])
    report = checksums.check(table, torch.tensor([1, 2], device=table.device), [3 * size] * 2, size)
    assert report[:, :, 0].any(1).tolist() == [False, True]
