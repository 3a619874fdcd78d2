"""The layout of tags, claims and faults, and the slot check that every kernel shares.

    tags    int64 [pages, 2]   owner, stamp         stamp = serial << POSITION_BITS | page's position
    claims  int64 [rows, 5]    owner, serial, public length, adopted length, seal
    fault   int64              token's position << 36 | kind << 32 | page; 0 means none

A slot is `page * page_size + offset`. Page 0 and row 0 are padding: page 0 is valid for nobody.
Lengths count tokens and are whole pages, with public length <= adopted length.
"""

import enum

import triton
import triton.language as tl

FREE = 0
PUBLIC = 1
POSITION_BITS = 24
CLAIM_WORDS = 5
NO_PAGE = 0xFFFFFFFF
SEAL_FACTORS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)  # odd, so mixing loses nothing


class Kind(enum.IntEnum):
    """Why a check failed. A slot that is wrong in several ways reports the lowest."""

    RANGE = 1  # outside the pool, or in page 0
    OWNER = 2  # the page is free, or another namespace's
    POSITION = 3  # the page, or the offset in it, belongs elsewhere in the sequence
    SERIAL = 4  # another admission allocated the page
    IN_USE = 5  # the allocator handed out a page that has an owner
    WRITE = 6  # the slot to be written is not the one that the row names
    SEAL = 7  # the adopted pages are not the ones that the tree was given
    STRAY_FREE = 8  # a page was freed that is already free, or by someone who no longer has it
    WINDOW = 9  # the sliding-window page that a slot maps to is not that slot's
    STATE = 10  # a Mamba or compressor state is not the request's, or not the checkpoint that it matched
    BYTES = 11  # a cached page's bytes are not those that it had when it entered the cache


# Triton reads only constexpr globals.
_PUBLIC = tl.constexpr(PUBLIC)
_POSITION_BITS = tl.constexpr(POSITION_BITS)
_POSITION_MASK = tl.constexpr((1 << POSITION_BITS) - 1)
_CLAIM_WORDS = tl.constexpr(CLAIM_WORDS)
_NO_PAGE = tl.constexpr(NO_PAGE)
_RANGE = tl.constexpr(Kind.RANGE.value)
_OWNER = tl.constexpr(Kind.OWNER.value)
_POSITION = tl.constexpr(Kind.POSITION.value)
_SERIAL = tl.constexpr(Kind.SERIAL.value)


def decode_fault(fault: int) -> tuple[Kind, int | None, int]:
    """Return the kind, the page (None outside the pool) and the token's position."""
    page = fault & NO_PAGE
    return Kind(fault >> 32 & 0xF), None if page == NO_PAGE else page, fault >> 36


def seal(serial: int, start: int, end: int) -> int:
    """Return what the tokens from `start` to `end`, all in pages of one serial, add to a seal, modulo 2**64.

    Token p adds mix(serial) * (2p + 1). Owner, serial and position name one page, so a seal needs no page
    numbers, which live on the device. The weights make it sensitive to order, and sum to end**2 - start**2.
    """
    mixed = serial * SEAL_FACTORS[0] % 2**64
    return (mixed ^ mixed >> 32) * SEAL_FACTORS[1] * (end * end - start * start) % 2**64


@triton.jit
def encode_fault(
    kind: tl.tensor, slot: tl.tensor, position: tl.tensor, num_pages: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    page = slot // PAGE_SIZE
    page = tl.where((slot >= 0) & (page < num_pages), page, _NO_PAGE)
    return tl.where(kind != 0, position.to(tl.int64) << 36 | kind.to(tl.int64) << 32 | page, 0)


@triton.jit
def check_slots(
    tags_ptr: tl.tensor,
    claims_ptr: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Check int64 slots against a row's claim. Return each one's kind (0 if sound or not live) and serial."""
    claim_ptr = claims_ptr + row * _CLAIM_WORDS
    page = slot // PAGE_SIZE
    in_pool = (slot >= PAGE_SIZE) & (page < num_pages)
    owner = tl.load(tags_ptr + page * 2, mask=live & in_pool, other=0)
    stamp = tl.load(tags_ptr + page * 2 + 1, mask=live & in_pool, other=0)
    serial = stamp >> _POSITION_BITS

    claimed_owner = tl.where(position < tl.load(claim_ptr + 2), _PUBLIC, tl.load(claim_ptr))
    misplaced = ((stamp & _POSITION_MASK) != position // PAGE_SIZE) | (
        slot % PAGE_SIZE != position % PAGE_SIZE
    )
    kind = tl.where((position >= tl.load(claim_ptr + 3)) & (serial != tl.load(claim_ptr + 1)), _SERIAL, 0)
    kind = tl.where(misplaced, _POSITION, kind)
    kind = tl.where((owner != claimed_owner) | (owner == 0), _OWNER, kind)
    kind = tl.where(in_pool, kind, _RANGE)
    return tl.where(live, kind, 0), serial
