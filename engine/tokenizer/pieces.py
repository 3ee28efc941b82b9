"""The bytes that each token adds to a text. Constraints, stop strings and streams work on these."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise, repeat

import numpy as np

from ..arrays import Array, Ints, offsets


class Pieces:
    """The bytes of each token. A token that is left out of the text has an empty piece."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces

    def __getitem__(self, token: int) -> bytes:
        return self._pieces[token]

    def __len__(self) -> int:
        return len(self._pieces)

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._pieces.__getitem__, tokens))

    def join_all(self, sequences: Iterable[Sequence[int]]) -> Iterable[bytes]:
        return map(b"".join, map(map, repeat(self._pieces.__getitem__), sequences))

    def continuations(self, data: bytes) -> list[int]:
        """Returns the tokens whose bytes are a prefix of `data`, or start with all of `data`."""
        lengths = range(1, min(len(data), self._longest + 1))
        tokens = [token for length in lengths for token in self._ids.get(data[:length], ())]
        index = bisect_left(self._sorted, data)
        while index < len(self._sorted) and self._sorted[index].startswith(data):
            tokens += self._ids[self._sorted[index]]
            index += 1
        return tokens

    def has_pair(self, first: int, second: int) -> bool:
        """Whether some token holds these two bytes in a row."""
        return (first, second) in self._pairs

    def longest_match(self, data: bytes) -> list[int] | None:
        """Tokenizes `data` greedily, longest token first. Returns None where no token fits."""
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                return None
            tokens.append(self._ids[data[start:end]][-1])  # Byte fallbacks have the lower ids.
            start = end
        return tokens

    @cached_property
    def array(self) -> Array:
        return np.array(self._pieces, object)

    @cached_property
    def flat(self) -> tuple[Array, Ints]:
        """All tokens' bytes concatenated, and the offset of each token in them."""
        data = np.frombuffer(b"".join(self._pieces), np.uint8)
        return data, offsets(list(map(len, self._pieces)))

    @cached_property
    def _ids(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self._pieces):
            if piece:
                ids.setdefault(piece, []).append(token)
        return ids

    @cached_property
    def _pairs(self) -> set[tuple[int, int]]:
        return set(chain.from_iterable(map(pairwise, self._pieces)))

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._pieces))
