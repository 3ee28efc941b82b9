"""Boosts in compiled code: an entry's own, and the greatest among the entries below a node.

Boosts by filter or attribute are *terms*, which may touch every entry. Their sum is never stored,
only its greatest value in each block of positions, so a request's own boosts take little memory.
"""

from typing import NamedTuple

import numpy as np

from ...arrays import Array, Floats, Ints
from ...jit.decorators import compiled_without_gil, jit_helper
from ...jit.pointers import view
from ...jit.records import F64, Record, Ref
from ...jit.sorting import count_below
from .bitmap import WORD, is_member

BLOCK = 32  # positions


class Term(Record):
    by: F64
    members: Ref  # the bitmap of a filter, or else empty
    values: Ref  # by position, of an attribute


TERM = Term.dtype


class Boosts(NamedTuple):
    terms: Array
    peaks: Floats  # by block: the greatest sum of the terms, among entries that pass the filter
    listed: Ints  # sorted positions of the entries that are boosted by name
    amounts: Floats  # of those


NO_BOOSTS = Boosts(np.empty(0, TERM), np.empty(0), np.empty(0, np.int32), np.empty(0))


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
    """`passing` is the bitmap of the request's filter, if it has one."""
    for block in range(len(peaks)):
        peaks[block] = _greatest_sum(terms, passing, block * BLOCK, (block + 1) * BLOCK)


@jit_helper
def boost_of(boosts: Boosts, position: int) -> float:
    total, at = _add_terms(boosts.terms, position), count_below(boosts.listed, position)
    is_listed = at < len(boosts.listed) and boosts.listed[at] == position
    return total + boosts.amounts[at] if is_listed else total


@jit_helper
def greatest_boost(boosts: Boosts, passing: Array, start: int, stop: int) -> float:
    """At least the boost of any entry at these positions that passes the filter."""
    terms, greatest = boosts.terms, -np.inf
    first, last = count_below(boosts.listed, start), count_below(boosts.listed, stop)
    for at in range(first, last):
        greatest = max(greatest, _add_terms(terms, boosts.listed[at]) + boosts.amounts[at])
    if last - first == stop - start:
        return greatest
    if not len(terms):
        return max(greatest, 0.0)
    first, last = (start + BLOCK - 1) // BLOCK, stop // BLOCK  # the blocks that lie within
    if first >= last:
        return max(greatest, _greatest_sum(terms, passing, start, stop))
    for block in range(first, last):
        greatest = max(greatest, boosts.peaks[block])
    head = _greatest_sum(terms, passing, start, first * BLOCK)
    return max(greatest, head, _greatest_sum(terms, passing, last * BLOCK, stop))
