"""Sorting, and search in sorted arrays, for compiled code."""

from ..arrays import Array, Floats, Ints
from .decorators import jit_helper


@jit_helper
def count_below(values: Array, value: int) -> int:
    """Returns how many of the sorted `values` are less than `value`."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@jit_helper
def contains(values: Array, value: int) -> bool:
    """`values` must be sorted."""
    place = count_below(values, value)
    return bool(place < len(values) and values[place] == value)


@jit_helper
def sort_indices(order: Ints, keys: Floats, spare: Ints) -> None:
    """Sorts indices into `keys` by a stable merge sort. numba's own takes seconds to compile."""
    size = 1
    while size < len(order):
        for start in range(0, len(order), 2 * size):
            middle, stop = min(start + size, len(order)), min(start + 2 * size, len(order))
            left, right = start, middle
            for place in range(start, stop):
                if right == stop or (left < middle and keys[order[left]] <= keys[order[right]]):
                    spare[place] = order[left]
                    left += 1
                else:
                    spare[place] = order[right]
                    right += 1
        for place in range(len(order)):
            order[place] = spare[place]
        size *= 2
