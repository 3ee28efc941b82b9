"""A set of positions, which counts its members in any range in constant time."""

import numpy as np

from ...arrays import Array, Bools, offsets
from ...jit.decorators import jit_helper
from ...jit.records import I32, Record


class BitmapWord(Record):
    bits: I32  # for 32 positions, the first in the lowest bit
    before: I32  # members in all the earlier words


WORD = BitmapWord.dtype
NO_BITMAP = np.empty(0, WORD)


def to_bitmap(is_member: Bools) -> Array:
    """The bitmap also has a word for the position after the last."""
    words = np.zeros(len(is_member) // 32 + 1, WORD)
    bits, packed = np.zeros(len(words), "<u4"), np.packbits(is_member, bitorder="little")
    bits.view(np.uint8)[: len(packed)] = packed
    words["bits"], words["before"] = bits.view(np.int32), offsets(np.bitwise_count(bits))[:-1]
    return words


def to_flags(bitmap: Array, size: int) -> Bools:
    packed = bitmap["bits"].astype("<i4").view(np.uint8)
    return np.unpackbits(packed, count=size, bitorder="little").view(np.bool_)


@jit_helper
def is_member(bitmap: Array, position: int) -> bool:
    return bool(bitmap[position >> 5].bits >> (position & 31) & 1)


@jit_helper
def members_before(bitmap: Array, position: int) -> int:
    word = bitmap[position >> 5]
    bits = word.bits & ((1 << (position & 31)) - 1)
    # Adds up neighbouring bits, then pairs, then nibbles, and last the four bytes.
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return int(word.before + (bits * 0x01010101 >> 24 & 0xFF))
