"""Names for the NumPy arrays that hold the search on the host, and two ragged-array idioms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]

NONE = -1  # in place of a node, slot, token or other index


def offsets(lengths: Ints | list[int]) -> Ints:
    """[2, 3] -> [0, 2, 5]"""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=bounds[1:], dtype=np.int64)
    return bounds


def expand(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Returns (range number, index) for all indices of all ranges, as two parallel arrays."""
    lengths = stops - starts
    owners = np.arange(len(starts)).repeat(lengths)
    return owners, np.arange(len(owners)) + (starts - offsets(lengths)[:-1])[owners]
