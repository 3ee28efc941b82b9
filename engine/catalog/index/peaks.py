"""Boosts in compiled code: an entry's own, and the greatest among the entries below a node.

Boosts by filter or attribute are *terms*, which may touch every entry. Their sum is never stored,
only its greatest value in each block of positions, so a request's own boosts take little memory.
"""

import numpy as np

from ...arrays import Array, Floats
from ...jit.decorators import compiled_without_gil, jit_helper
from ...jit.pointers import view
from ...jit.records import F64, Record, Ref
from ...jit.sorting import count_below
from .bitmap import WORD, is_member

BLOCK = 32  # positions


class Term(Record):
    by: F64
    members: Ref  # a filter's bitmap, or else empty
    values: Ref  # an attribute's values, by position


TERM = Term.dtype


class Boosts(Record):
    """All four arrays are empty in a request without boosts."""

    terms: Ref
    peaks: Ref  # float64 by block: the greatest sum of the terms among entries that pass the filter
    listed: Ref  # int32 sorted positions of the entries that are boosted by name
    amounts: Ref  # float64: their boosts


@jit_helper
def _add_terms(terms: Array, position: int) -> float:
    total = 0.0
    for term in terms:
        members = view(term.members, WORD)
        if len(members):
            total += term.by * is_member(members, position)
        else:
            total += term.by * view(term.values, np.float64)[position]
    return total


@jit_helper
def _greatest_sum(terms: Array, passing: Array, start: int, stop: int) -> float:
    greatest = -np.inf
    for position in range(start, stop):
        if not len(passing) or is_member(passing, position):
            greatest = max(greatest, _add_terms(terms, position))
    return greatest


@compiled_without_gil
def find_peaks(terms: Array, passing: Array, peaks: Floats) -> None:
    """Fills in `peaks`. `passing` is the bitmap of the request's filter, if it has one."""
    for block in range(len(peaks)):
        peaks[block] = _greatest_sum(terms, passing, block * BLOCK, (block + 1) * BLOCK)


@jit_helper
def boost_of(boosts: Boosts, position: int) -> float:
    total, listed = _add_terms(view(boosts.terms, TERM), position), view(boosts.listed, np.int32)
    at = count_below(listed, position)
    if at < len(listed) and listed[at] == position:
        total += view(boosts.amounts, np.float64)[at]
    return total


@jit_helper
def greatest_boost(boosts: Boosts, passing: Array, start: int, stop: int) -> float:
    """Returns an upper bound on the boosts of the entries in a range that pass the filter."""
    terms, listed, greatest = view(boosts.terms, TERM), view(boosts.listed, np.int32), -np.inf
    first, last = count_below(listed, start), count_below(listed, stop)
    for at in range(first, last):
        amount = view(boosts.amounts, np.float64)[at]
        greatest = max(greatest, _add_terms(terms, listed[at]) + amount)
    if last - first == stop - start:
        return greatest
    if not len(terms):
        return max(greatest, 0.0)
    first, last = (start + BLOCK - 1) // BLOCK, stop // BLOCK  # the blocks that lie within
    if first >= last:
        return max(greatest, _greatest_sum(terms, passing, start, stop))
    for block in range(first, last):
        greatest = max(greatest, view(boosts.peaks, np.float64)[block])
    head = _greatest_sum(terms, passing, start, first * BLOCK)
    return max(greatest, head, _greatest_sum(terms, passing, last * BLOCK, stop))
