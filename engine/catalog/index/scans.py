"""Columns in the order of a trie's entries. Each takes a pass over the catalog, so it is cached."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from ... import limits
from ...arrays import NONE, Array, Bools, Floats, Ints
from ...jit.pointers import reference_to
from ..entries.table import EntryTable
from .bitmap import NO_BITMAP, to_bitmap, to_flags
from .peaks import BLOCK, TERM, find_peaks
from .trie import Trie

# For each entry, a bitmap or a set of peaks takes a quarter of a byte, an attribute's numbers
# eight, and its codes four unless it holds lists.
_CACHED_FILTERS, _CACHED_ATTRIBUTES = 64, 4


class Predicate(Hashable, Protocol):
    """A filter on attributes. Equal ones share their cached bitmap."""

    def matches(self, entries: EntryTable, /) -> Bools: ...


Rule = tuple[Predicate | str, float]  # a filter or an attribute's name, and the boost's `by`


@dataclass(frozen=True)
class Terms:
    records: Array  # of `Term`
    columns: list[Array]  # which the records point at


@dataclass(frozen=True)
class Codes:
    """An attribute's values, as in `Columns.codes`."""

    bounds: Ints  # [positions + 1] into `values`; empty if no entry has several values
    values: Ints  # Without `bounds`, each position has one here, or NONE.


@dataclass(frozen=True)
class Census:
    """Counts of an attribute's values, among the entries that pass a filter."""

    distinct: int
    longest: int  # the most that one entry has
    missing: int  # entries that have none


class Scans:
    """One catalog version's cache. It does not refer back to that, so both are freed at once."""

    def __init__(self, entries: EntryTable, trie: Trie) -> None:
        self._size = len(trie.order)
        self.passing = lru_cache(_CACHED_FILTERS)(partial(_passing, entries, trie))
        self._values = lru_cache(_CACHED_ATTRIBUTES)(partial(_values, entries, trie))
        self.codes = lru_cache(limits.CAPS)(partial(_codes, entries, trie))
        self.census = lru_cache(_CACHED_FILTERS)(partial(_census, self.codes, self.passing))
        self._peaks = lru_cache(_CACHED_FILTERS)(_place_for_peaks)

    def terms(self, rules: tuple[Rule, ...]) -> Terms:
        records, columns = np.zeros(len(rules), TERM), []
        for record, (source, by) in zip(records, rules, strict=True):
            is_attribute = isinstance(source, str)
            columns.append(self._values(source) if is_attribute else self.passing(source))
            record["values" if is_attribute else "members"] = reference_to(columns[-1])
            record["by"] = by
        return Terms(records, columns)

    def peaks(self, rules: tuple[Rule, ...], terms: Terms, filter: Predicate | None) -> Floats:
        """Returns the greatest sum of `terms`, which are those of `rules`, in each block."""
        found = self._peaks(rules, filter)
        if not found:
            peaks = np.empty(self._size // BLOCK)
            find_peaks(terms.records, self.passing(filter) if filter else NO_BITMAP, peaks)
            found.append(peaks)
        return found[0]


def _place_for_peaks(rules: tuple[Rule, ...], filter: Predicate | None) -> list[Floats]:
    """Makes a cache slot that the first request fills, so that the key holds no columns."""
    return []


def _passing(entries: EntryTable, trie: Trie, filter: Predicate) -> Array:
    return to_bitmap(filter.matches(entries).take(entries.rows_of(trie.order)))


def _values(entries: EntryTable, trie: Trie, attribute: str) -> Floats:
    by_row = entries.scan(attribute, lambda columns: columns.numbers(attribute), np.float64)
    return by_row.take(entries.rows_of(trie.order))


def _codes(entries: EntryTable, trie: Trie, attribute: str) -> Codes:
    codes = entries.codes(attribute).take(entries.rows_of(trie.order))
    if (lengths := codes.lengths).max() > 1:
        return Codes(codes.bounds, codes.values)
    values = np.full(len(lengths), NONE, np.int32)
    values[lengths > 0] = codes.values
    return Codes(np.empty(0, np.int64), values)


def _census(
    codes_of: Callable[[str], Codes],
    passing: Callable[[Predicate], Array],
    attribute: str,
    filter: Predicate | None,
) -> Census:
    codes = codes_of(attribute)
    lengths = np.diff(codes.bounds) if len(codes.bounds) else codes.values != NONE
    values = codes.values[codes.values != NONE]
    if filter:
        passes = to_flags(passing(filter), len(lengths))
        lengths, values = lengths[passes], values[passes.repeat(lengths)]
    distinct = np.count_nonzero(np.bincount(values))
    return Census(int(distinct), int(lengths.max(initial=0)), int((lengths == 0).sum()))
