"""Runs of different lengths in one array: the tokens of many entries, or the bytes of their ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...arrays import Array, Ints, offsets
from ...jit.decorators import compiled_without_gil, jit_helper


@dataclass(frozen=True, eq=False)
class Ragged:
    bounds: Ints  # [runs + 1] into `values`, from 0
    values: Array

    @classmethod
    def of_bytes(cls, runs: Sequence[bytes]) -> Self:
        values = np.frombuffer(bytearray().join(runs), np.uint8)
        return cls(offsets(np.fromiter(map(len, runs), np.int64, len(runs))), values)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        starts = offsets([len(part.values) for part in parts])
        bounds = [part.bounds[:-1] + start for part, start in zip(parts, starts, strict=False)]
        values = np.concatenate([part.values for part in parts])
        return cls(np.concatenate([*bounds, starts[-1:]]), values)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.bounds)

    @property
    def nbytes(self) -> int:
        return self.bounds.nbytes + self.values.nbytes

    def view(self, dtype: type[np.generic]) -> "Ragged":
        """Reads the same bytes as values of another type."""
        values = self.values.view(dtype)
        return Ragged(self.bounds * self.values.itemsize // values.itemsize, values)

    def take(self, runs: Ints) -> "Ragged":
        starts = self.bounds[runs]
        bounds, size = offsets(self.bounds[runs + 1] - starts), self.values.itemsize
        values = np.empty(bounds[-1], self.values.dtype)
        _gather(self.values.view(np.uint8), starts * size, bounds * size, values.view(np.uint8))
        return Ragged(bounds, values)

    def read(self, runs: Ints) -> list[bytes]:
        slices = map(slice, self.bounds[runs].tolist(), self.bounds[runs + 1].tolist())
        return list(map(memoryview.tobytes, map(self.values.data.__getitem__, slices)))

    def lists(self) -> list[list[int]]:
        flat, bounds = self.values.tolist(), self.bounds.tolist()
        return list(map(flat.__getitem__, map(slice, bounds, bounds[1:])))

    def hashes(self) -> Ints:
        """Returns a hash of each run of bytes. It has 32 bits, so expect collisions."""
        hashes = np.empty(len(self), np.int64)
        _hash(self.values, self.bounds, hashes)
        return hashes

    def equals(self, other: "Ragged") -> bool:
        return np.array_equal(self.bounds, other.bounds) and np.array_equal(
            self.values, other.values
        )


@compiled_without_gil
def _gather(source: Array, starts: Ints, bounds: Ints, target: Array) -> None:
    for run in range(len(starts)):
        for place in range(bounds[run + 1] - bounds[run]):
            target[bounds[run] + place] = source[starts[run] + place]


@compiled_without_gil
def _hash(values: Array, bounds: Ints, hashes: Ints) -> None:
    for run in range(len(hashes)):
        hashes[run] = hash_of(values[bounds[run] : bounds[run + 1]])


@jit_helper
def hash_of(data: Array) -> int:
    """Returns the FNV-1a hash of some bytes."""
    state = 0x811C9DC5
    for byte in data:
        state = (state ^ int(byte)) * 0x01000193 & 0xFFFFFFFF
    return state
