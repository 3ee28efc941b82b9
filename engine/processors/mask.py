"""A bitmask of the legal tokens on each row, in the form that the kernels read."""

import math
from typing import Self

import numpy as np
from torch import Tensor

from ..arrays import Array, Bools, Ints
from ..kernels.reference import unpack_masks
from ..kernels.transfer import upload


class Mask:
    def __init__(self, rows: int, vocab: int, legal: bool = True) -> None:
        self.vocab = vocab
        self.words: Array = np.full((rows, -(-vocab // 32)), 0xFFFFFFFF * legal, np.uint32)

    @classmethod
    def of(cls, tokens: Ints, vocab: int) -> Self:
        """Returns a mask of one row, on which only `tokens` are legal."""
        mask = cls(1, vocab, legal=False)
        mask.allow(np.zeros_like(tokens), tokens)
        return mask

    def rows(self, start: int, stop: int) -> "Mask":
        """A view of some of the rows."""
        mask = Mask(0, self.vocab)
        mask.words = self.words[start:stop]
        return mask

    def empty(self) -> "Mask":
        return Mask(len(self.words), self.vocab, legal=False)

    def allow(self, rows: Ints, tokens: Ints) -> None:
        """Makes each (row, token) pair legal. The two arrays broadcast."""
        np.bitwise_or.at(self.words, (rows, tokens >> 5), _bits(tokens))

    def ban(self, rows: Ints, tokens: Ints) -> None:
        np.bitwise_and.at(self.words, (rows, tokens >> 5), ~_bits(tokens))

    def set_ends(self, tokens: Ints, legal: Bools) -> None:
        """Makes the end `tokens` legal on the rows that may end, and on no others."""
        self.ban(np.flatnonzero(~legal)[:, None], tokens)
        self.allow(np.flatnonzero(legal)[:, None], tokens)

    def keep(self, other: "Mask") -> None:
        self.words &= other.words

    def remove(self, other: "Mask") -> None:
        self.words &= ~other.words

    def apply(self, scores: Tensor) -> Tensor:
        (words,) = upload([self.words.view(np.int32)], scores.device)
        return scores.masked_fill_(~unpack_masks(words, self.vocab), -math.inf)


def _bits(tokens: Ints) -> Array:
    return np.uint32(1) << (tokens & 31).astype(np.uint32)
