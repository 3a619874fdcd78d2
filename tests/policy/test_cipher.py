import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvguard.policy.cipher import OVERHEAD_BYTES, DamagedPageError, PageCipher

KEY = bytes(range(32))
CIPHER = PageCipher(KEY, b"model")
PAGE = bytes(range(1, 65))
STORED = bytes(CIPHER.encrypt("a", PAGE))


def assert_miss(stored: bytes, name: str = "a", cipher: PageCipher = CIPHER) -> None:
    into = bytearray(b"\xff" * len(PAGE))
    with pytest.raises(DamagedPageError, match=r"^a stored page failed authentication$"):
        cipher.decrypt(name, stored, into)
    assert not any(into)


@given(st.binary(), st.text(st.characters()))
def test_a_page_comes_back_after_a_restart(page, name):
    stored, into = CIPHER.encrypt(name, page), bytearray(len(page))
    PageCipher(KEY, b"model").decrypt(name, stored, into)
    assert into == page
    assert len(stored) == len(page) + OVERHEAD_BYTES


def test_buffers_may_have_any_item_size_and_shape():
    page, into = array.array("f", range(24)), array.array("f", [0] * 24)
    CIPHER.decrypt("a", CIPHER.encrypt("a", memoryview(page).cast("B").cast("f", (2, 3, 4))), into)
    assert into == page


def test_stored_bytes_show_neither_the_page_nor_that_two_pages_are_equal():
    assert PAGE[:8] not in STORED
    assert len({bytes(CIPHER.encrypt("a", PAGE)[25:-16]) for _ in range(100)}) == 100


def test_any_flipped_bit_is_a_miss_and_leaves_no_plaintext():
    for bit in range(8 * len(STORED)):
        damaged = bytearray(STORED)
        damaged[bit // 8] ^= 1 << bit % 8
        assert_miss(damaged)


def test_a_truncated_or_extended_page_is_a_miss():
    for length in range(len(STORED)):
        assert_miss(STORED[:length])
    assert_miss(STORED + b"\0")


def test_swapped_pages_are_misses():
    assert_miss(STORED, name="b")
    assert_miss(CIPHER.encrypt("b", PAGE), name="a")


def test_a_page_of_another_model_or_secret_is_a_miss():
    assert_miss(STORED, cipher=PageCipher(KEY, b"model2"))
    assert_miss(STORED, cipher=PageCipher(bytes(32), b"model"))
